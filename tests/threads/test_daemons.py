"""A cancelled sync tool's daemons are named, and nobody's is signalled."""

import shutil
import subprocess
import sys
import threading
import time

import psutil
import pytest
import trio

from tests.processes.watching import ROOT, is_alive, linux_only
from tests.threads.test_waits import cancelled
from trio_tools import Call, Context, Timeouts
from trio_tools.testing import open_test_session

pytestmark = linux_only

# It forks twice, leaves its session, and keeps no stream and no variable.
DAEMON = "env -i setsid -f sh -c 'sleep 60 >/dev/null & echo $!' </dev/null 2>/dev/null"


@pytest.fixture
def start_daemon():
    daemons = []

    def start():
        daemons.append(psutil.Process(int(subprocess.check_output(DAEMON, shell=True))))
        return daemons[-1].pid

    yield start
    for daemon in daemons:
        assert is_alive(daemon.pid)
        daemon.kill()


async def test_the_result_names_the_calls_daemon_and_no_earlier_one(start_daemon):
    pids = []

    def serve() -> int:
        return start_daemon()

    def build(ctx: Context):
        pids.append(start_daemon())
        ctx.session.interrupt()
        subprocess.run(["sleep", "60"])

    async with open_test_session(serve, build, timeouts=Timeouts(grace=3)) as session:
        earlier = await session.call("serve")
        result = await session.call("build")
    assert earlier.ok and not earlier.still_running
    assert (result.status, result.still_running) == ("interrupted", True)
    assert f"`sleep` (pid {pids[0]})" in result.text and f"pid {earlier.value}" not in result.text


async def test_another_calls_daemon_is_not_blamed_on_a_call_that_ran_no_command(start_daemon):
    napping = threading.Event()

    def nap():
        napping.set()
        while True:
            time.sleep(0.01)

    def serve(ctx: Context):
        napping.wait(60)
        start_daemon()
        ctx.session.interrupt()

    async with open_test_session(nap, serve, timeouts=Timeouts(grace=3)) as session:
        result, _ = await session.run([Call("c1", "nap"), Call("c2", "serve")])
    assert (result.status, result.still_running) == ("interrupted", False)


async def test_a_daemon_of_a_process_that_was_already_running_is_not_named():
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:  # noqa: ASYNC220
        await trio.sleep(0.01)
        daemons = []

        def work():
            daemons.append(psutil.Process(int(other.communicate(DAEMON)[0])))
            time.sleep(2)

        thread = await cancelled(work, grace=3)
    await thread.wait()
    daemons[0].kill()
    assert not thread.left_running


FIRST_PROCESS = f"""
import subprocess, trio
from tests.threads.test_waits import cancelled

def work():
    hosts.append(trio.from_thread.run_sync(lambda: subprocess.Popen(["sleep", "60"])))
    print(int(subprocess.check_output({DAEMON!r}, shell=True)))
    subprocess.run(["sleep", "60"])

hosts = []
print(*trio.run(cancelled, work, 5).left_running, sep="\\n")
"""


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare")
def test_a_containers_first_process_tells_a_daemon_from_its_own_child():
    container = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs a PID namespace")
    output = subprocess.check_output([*container, sys.executable, "-c", FIRST_PROCESS], cwd=ROOT, text=True)
    pid, named = output.splitlines()
    assert f"(pid {pid})" in named
