"""Sync tools on real processes and real clients, cancelled at their waits or left alone."""

import ctypes
import logging.handlers
import os
import select
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
import requests
import trio
import trustme

from tests.threads.servers import half_a_reply, over_tls, serving, silent
from trio_tools import Timeouts, open_runtime, tool
from trio_tools.threads import ThreadCancelled, ToolThread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a thread waits on")

# Every process of a test sleeps for this long, which tells it from any other.
NAP = f"600.{os.getpid()}"


def napping():
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", NAP]]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    authority, path = trustme.CA(), str(tmp_path_factory.mktemp("tls") / "ca.pem")
    authority.cert_pem.write_to_path(path)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    with (
        serving(silent) as plain,
        serving(half_a_reply) as half,
        serving(over_tls(server, silent)) as tls,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(
            address=("127.0.0.1", plain),
            tls_address=("127.0.0.1", tls),
            http=f"http://127.0.0.1:{plain}",
            half=f"http://127.0.0.1:{half}",
            https=f"https://127.0.0.1:{tls}",
            no_handshake=f"https://127.0.0.1:{plain}",
            ca=path,
            context=ssl.create_default_context(cafile=path),
        )


def shell(command, **options):
    return lambda net: subprocess.run(command.replace("nap", f"sleep {NAP}"), shell=True, **options)


def polls(net):
    while True:
        time.sleep(0.02)


def retries(net):
    while True:
        try:
            requests.get(net.http)
        except Exception:
            time.sleep(0.02)


def polls_a_child(net):
    with subprocess.Popen(["sleep", NAP]) as child:
        while child.poll() is None:
            time.sleep(0.02)


def sleeps_beside_a_child(net):
    import time

    child = subprocess.Popen(["sleep", NAP])
    time.sleep(600)
    child.wait()


def reads_a_tls_socket(net):
    with net.context.wrap_socket(socket.create_connection(net.tls_address), server_hostname="127.0.0.1") as s:
        s.recv(1)


def selects(net):
    with socket.create_connection(net.address) as connection:
        select.select([connection], [], [])


def reads_a_terminal(net):
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        with open(theirs, "wb") as output:
            child = subprocess.Popen(["sleep", NAP], stdout=output)
        with child:
            terminal.read(1)


def connects(net):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.socket() as first:
        first.connect(full.getsockname())
        with socket.socket() as second:
            second.connect(full.getsockname())


WAITS = {
    "run": shell("nap; nap"),
    "run, a pipeline": shell("nap | cat", capture_output=True),
    "run, one pipe": shell("nap & nap", stdout=subprocess.PIPE),
    "run, with a timeout": shell("nap & nap", timeout=600),
    "run, with input": shell("nap", input=bytes(1_000_000)),
    "run, TERM ignored": shell("trap '' TERM; nap; nap"),
    "run, an orphan on the pipe": shell("(setsid nap &)", capture_output=True),
    "run, an orphan in the group": shell("(nap &); nap", start_new_session=True),
    "os.system": lambda net: os.system(f"sleep {NAP}; sleep {NAP}"),
    "a child, polled": polls_a_child,
    "a child on a terminal": reads_a_terminal,
    "a polling loop": polls,
    "a retry loop": retries,
    "requests": lambda net: requests.get(net.http),
    "requests, with a timeout": lambda net: requests.get(net.http, timeout=600),
    "requests, half a reply": lambda net: requests.get(net.half),
    "requests, TLS": lambda net: requests.get(net.https, verify=net.ca),
    "requests, no handshake": lambda net: requests.get(net.no_handshake, verify=net.ca),
    "httpx": lambda net: httpx.get(net.http, timeout=None, verify=net.context),
    "httpx, TLS": lambda net: httpx.get(net.https, timeout=600, verify=net.context),
    "urllib": lambda net: urllib.request.urlopen(net.http),
    "urllib, TLS": lambda net: urllib.request.urlopen(net.https, context=net.context),
    "a TLS socket": reads_a_tls_socket,
    "select": selects,
    "connect": connects,
}
if sys.version_info >= (3, 11):
    WAITS["a long sleep"] = lambda net: time.sleep(600)
    WAITS["a long sleep, by another name"] = lambda net, pause=time.sleep: pause(2 * max(300, 1))
    WAITS["a long sleep, beside a child"] = sleeps_beside_a_child


@pytest.mark.filterwarnings("ignore:unclosed <ssl.SSLSocket")  # older Pythons drop it if a handshake is cut
@pytest.mark.filterwarnings("ignore:subprocess .* is still running")  # the tool drops its `Popen`
@pytest.mark.parametrize("status", ["timeout", "interrupted"])
@pytest.mark.parametrize("wait", WAITS)
async def test_a_tool_is_stopped_at_its_wait(net, wait, status):
    steps = []

    def build():
        try:
            if status == "interrupted":
                session.interrupt()
            WAITS[wait](net)
            steps.append("deploy")
        finally:
            steps.append("finally")

    async with (
        open_runtime([build], timeouts=Timeouts(grace=2)) as runtime,
        runtime.open_session() as session,
    ):
        result = await session.call("build", timeout=0.2 if status == "timeout" else 600)
    assert (result.status, result.still_running, steps) == (status, False, ["finally"])
    assert not napping()


async def test_a_shielded_tool_runs_to_its_end(tmp_path):
    done = threading.Event()

    @tool(shield=True)
    def commit():
        session.interrupt()
        subprocess.run(["sh", "-c", "sleep 0.5; touch late"], cwd=tmp_path)
        done.set()

    async with (
        open_runtime([commit], timeouts=Timeouts(grace=0.1)) as runtime,
        runtime.open_session() as session,
    ):
        assert (await session.call("commit")).still_running
    assert await trio.to_thread.run_sync(done.wait, 30)
    assert (tmp_path / "late").exists()


async def cancelled(work, grace=0.3):
    """The thread of `work`, which was cancelled as it began."""

    def cancel_and_work():
        trio.from_thread.run_sync(scope.cancel)
        return work()

    thread = ToolThread(cancel_and_work, name="tool", grace=grace, shield=False)
    with trio.CancelScope() as scope:
        await thread.run()
    assert scope.cancelled_caught
    return thread


async def stopped(work):
    with trio.fail_after(30):
        ending = await (await cancelled(work)).wait()
    assert isinstance(ending.error, ThreadCancelled)


async def test_clean_up_runs_whole_after_a_wait_that_ends_in_an_error():
    steps = []

    @contextmanager
    def transaction():
        try:
            yield
        except BaseException as error:
            time.sleep(0.2)  # a wait in clean-up is left to finish
            steps.append(type(error))
            raise

    def sends():
        ours, theirs = socket.socketpair()
        with ours, theirs, transaction():
            return ours.sendall(bytes(10_000_000))

    await stopped(sends)
    assert steps == [ThreadCancelled]


async def test_a_loop_over_a_childs_output_is_stopped_inside_its_block():
    steps = []

    def reads():
        with subprocess.Popen(["sleep", NAP], stdout=subprocess.PIPE, text=True) as child:
            try:
                for line in child.stdout:
                    steps.append(line)
            finally:
                steps.append("finally")
        steps.append("deploy")

    await stopped(reads)
    assert (steps, napping()) == (["finally"], [])


async def test_a_killed_child_does_not_seem_to_have_succeeded():
    codes = []

    def waits():
        child = subprocess.Popen(["sleep", NAP])
        try:
            child.wait()
        finally:
            codes.append(child.wait())

    await stopped(waits)
    assert codes == [-15]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_child_that_the_unwinding_drops_is_ended():
    def pipes():
        first = subprocess.Popen(["sleep", NAP], stdout=subprocess.PIPE)
        with first.stdout:
            subprocess.run(["cat"], stdin=first.stdout)

    await stopped(pipes)
    assert not napping()


async def test_a_tool_that_swallows_the_exception_is_stopped_again_and_has_no_value():
    def stubborn():
        for _ in range(3):
            with suppress(BaseException):
                subprocess.run(["sleep", NAP])
        return "built"

    await stopped(stubborn)


async def test_a_lingering_thread_is_stopped_at_its_next_wait():
    release = threading.Event()
    thread = await cancelled(lambda: release.wait(30) and subprocess.run(["sleep", NAP]))
    assert thread.running
    release.set()
    assert isinstance((await thread.wait()).error, ThreadCancelled)


async def test_a_host_that_handles_sigurg_gets_none_and_the_sleep_is_stopped_when_it_wakes():
    steps = []

    def handler(*_):
        steps.append("signal")

    previous = signal.signal(signal.SIGURG, handler)
    try:
        await stopped(lambda: [time.sleep(2), steps.append("deploy")])
        signal.raise_signal(signal.SIGURG)
    finally:
        signal.signal(signal.SIGURG, previous)
    assert steps == ["signal"]


async def test_the_memory_of_a_sleep_in_c_is_not_written():
    until = (ctypes.c_long * 2)(seconds := int(time.monotonic()) + 4, 0)
    c = SimpleNamespace(sleep=ctypes.CDLL(None).clock_nanosleep)
    await stopped(lambda: c.sleep(time.CLOCK_MONOTONIC, 1, until, None))
    assert until[0] == seconds <= time.monotonic()


async def test_only_the_cancelled_sleeps_are_cut_short():
    slept = []

    def sleeps():
        start = time.monotonic()
        time.sleep(3)
        slept.append(time.monotonic() - start)

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(ToolThread(sleeps, name="healthy", grace=1, shield=False).run)
            nursery.start_soon(stopped, sleeps)
    assert len(slept) == 10 and min(slept) >= 3


def test_a_lingering_thread_is_stopped_after_the_event_loop_has_gone():
    release, unwound = threading.Event(), threading.Event()

    def work():
        try:
            release.wait(30)
            subprocess.run(["sleep", NAP])
        except ThreadCancelled:
            unwound.set()
            raise

    trio.run(cancelled, work)
    release.set()
    assert unwound.wait(30)


def test_a_ctrl_c_during_the_cancellation_does_not_spare_the_thread(monkeypatch):
    start_thread_soon, unwound = trio.lowlevel.start_thread_soon, threading.Event()

    def ctrl_c_first(*args):
        signal.raise_signal(signal.SIGINT)
        start_thread_soon(*args)

    def work():
        try:
            polls(None)
        finally:
            unwound.set()

    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", ctrl_c_first)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(cancelled, work)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert unwound.wait(10)


async def left_alone(work, release):
    thread = await cancelled(work)
    assert thread.running
    release()
    return (await thread.wait()).unwrap()


async def test_computing_and_writing_are_left_alone(tmp_path):
    stop = threading.Event()

    def writes():
        with open(tmp_path / "file", "wb", buffering=0) as file:
            while not stop.is_set():
                file.write(b"%d\n" % sum(range(10_000)))
                os.fsync(file.fileno())
        return "whole"

    assert await left_alone(writes, stop.set) == "whole"


async def test_a_wait_for_a_databases_lock_is_left_alone(tmp_path):
    def writes():
        with closing(sqlite3.connect(tmp_path / "db", timeout=30)) as database:
            database.execute("create table mine (a)")
        return "written"

    with closing(sqlite3.connect(tmp_path / "db")) as holder:
        holder.execute("begin exclusive")
        assert await left_alone(writes, holder.rollback) == "written"


@pytest.mark.parametrize("starter", ["the host", "an earlier call"])
async def test_somebody_elses_child_is_left_alone(starter):
    def start():
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    earlier = ToolThread(start, name="earlier", grace=1, shield=False)  # Trio uses its thread again
    with start() if starter == "the host" else await earlier.run() as server:
        assert await left_alone(server.stdout.readline, lambda: server.stdin.write(b"hi\n")) == b"hi\n"
        assert await left_alone(server.wait, server.stdin.close) == 0


FORK_SERVER = """
import multiprocessing, threading, time, trio
from trio_tools.threads import ToolThread

def start():
    worker = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[2])
    worker.start()
    return worker

def first():
    worker = start()
    others.append(trio.from_thread.run_sync(start))
    trio.from_thread.run_sync(scope.cancel)
    worker.join()

async def main():
    with scope:
        await ToolThread(first, name="first", grace=0.5, shield=False).run()

scope, others = trio.CancelScope(), []
trio.run(main)
others[0].join()
print(others[0].exitcode)
"""


def test_the_fork_server_that_a_call_happened_to_start_is_left_alone():
    assert subprocess.check_output([sys.executable, "-c", FORK_SERVER], timeout=100) == b"0\n"


async def test_nothing_is_stopped_where_the_platform_cannot_tell(monkeypatch):
    monkeypatch.setattr("trio_tools.threads.waits._KINDS", {})
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert await left_alone(lambda: ours.recv(1), lambda: theirs.send(b"x")) == b"x"


async def test_a_listening_socket_is_left_alone():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        await left_alone(lambda: listener.accept()[0].close(), lambda: client.connect(listener.getsockname()))


async def test_a_connection_that_another_thread_waits_on_is_left_alone():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, ours.recv, 1)
            await trio.sleep(0.2)
            assert await left_alone(lambda: ours.recv(1), lambda: theirs.send(b"xx")) == b"x"


async def test_a_logs_socket_is_left_alone():
    ours, theirs = socket.socketpair()
    with theirs, closing(logging.handlers.SocketHandler("unused", None)) as handler:
        handler.sock = ours
        record = logging.makeLogRecord({"msg": "x" * 1_000_000})
        reader = threading.Thread(target=silent, args=[theirs])
        await left_alone(lambda: handler.handle(record), reader.start)
        assert handler.sock is ours
        ours.shutdown(socket.SHUT_WR)
        reader.join()


async def test_a_debuggers_trace_function_is_put_back():
    seen = []

    def work():
        try:
            polls(None)
        finally:
            seen.append(sys.gettrace())

    def trace(*event):
        return None

    thread = ToolThread(work, name="tool", grace=5, shield=False)
    await trio.to_thread.run_sync(sys.settrace, trace)  # Trio uses this thread again
    try:
        with trio.move_on_after(0.5):
            await thread.run()
    finally:
        await trio.to_thread.run_sync(sys.settrace, None)
    assert seen == [trace]
