"""A sync tool that times out is never interrupted, so nothing that it shares is harmed."""

import http.client
import smtplib
import socket
import subprocess
import sys
import threading
import time

import pytest
import tenacity
import trio

from tests.support.processes import ROOT
from tests.support.waiting import until
from tests.threads.servers import serving
from trio_tools import Call, Timeouts
from trio_tools.testing import open_test_session


async def outlive(fn, reached, release):
    """Time `fn` out once it has set `reached`. Then call `release`, and return how it ended."""
    timeouts = Timeouts(grace=0.05)
    clock = trio.lowlevel.current_clock()
    async with open_test_session(fn, timeouts=timeouts) as session, session.turn() as turn:
        call = turn.start(Call("c", fn.__name__, timeout=1000))
        await until(reached)
        clock.jump(1000)
        result = await call.wait()
        assert (result.status, result.still_running) == ("timeout", True)
        assert f"{__file__}:" in result.text
        release()
        late = []
        await until(lambda: late.extend(session.take_late_results()) or late)
    return late[0]


class Gate:
    """Where a server or a tool stands still until the test lets it go on."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()
        self.reached, self.open = self._reached.is_set, self._open.set

    def wait(self):
        self._reached.set()
        assert self._open.wait(60)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def slow_http(gate):
    """A keep-alive server that answers with the path once the gate is open, and a list of the paths."""

    def handle(connection):
        while request := connection.recv(65536):
            paths.append(path := request.split()[1])
            gate.wait()
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(path), path))

    def fetch(path):
        client.request("GET", path)
        return client.getresponse().read().decode()

    paths = []
    with serving(handle) as port:
        client = http.client.HTTPConnection("127.0.0.1", port)
        fetch.paths = paths
        yield fetch
        client.close()


async def test_each_caller_gets_its_own_reply(mock_clock, gate):
    def echo(connection):
        while request := connection.recv(100):
            connection.sendall(request)

    def exchange(text):
        with lock:
            client.sendall(text.encode())
            while not gate._open.is_set():
                gate._reached.set()
                time.sleep(0.01)
            return client.recv(100).decode()

    def first():
        return exchange("first")

    lock = threading.Lock()
    with serving(echo) as port, socket.create_connection(("127.0.0.1", port)) as client:
        assert (await outlive(first, gate.reached, gate.open)).value == "first"
        assert exchange("second") == "second"


async def test_a_transaction_is_whole(mock_clock, postgres_url, gate, slow_http):
    import psycopg

    def transfer():
        try:
            db.execute("update accounts set balance = balance - 10 where name = 'a'")
            slow_http("/fraud-check")
            db.execute("update accounts set balance = balance + 10 where name = 'b'")
            db.commit()
        except Exception:
            db.rollback()

    with psycopg.connect(postgres_url) as db:
        db.execute("create table accounts as select * from (values ('a', 50), ('b', 50)) t(name, balance)")
        db.commit()
        assert (await outlive(transfer, gate.reached, gate.open)).ok
        db.commit()
        assert db.execute("select balance from accounts order by name").fetchall() == [(40,), (60,)]


async def test_clean_up_and_a_write_finish(mock_clock, tmp_path, gate, slow_http):
    def save():
        try:
            pass
        finally:
            with open(tmp_path / "page", "w") as file:
                file.write(slow_http("/page"))

    assert (await outlive(save, gate.reached, gate.open)).ok
    assert (tmp_path / "page").read_text() == "/page"
    assert slow_http("/next") == "/next"


async def test_a_shared_smtp_connection_is_unharmed(mock_clock, gate):
    def handle(connection):
        connection.sendall(b"220 ready\r\n")
        while connection.recv(100).startswith(b"noop"):
            gate.wait()
            connection.sendall(b"250 ok\r\n")
        connection.sendall(b"221 bye\r\n")

    def ping():
        return mail.noop()[0]

    with serving(handle) as port, smtplib.SMTP("127.0.0.1", port, local_hostname="localhost") as mail:
        assert (await outlive(ping, gate.reached, gate.open)).value == 250
        assert ping() == 250


async def test_an_insert_lingers_and_keeps_its_connection_and_lock(mock_clock, postgres_url):
    import psycopg

    def insert():
        db.execute("insert into t select 1 from pg_advisory_xact_lock(2)")

    def is_blocked():
        return other.execute("select count(*) from pg_locks where not granted").fetchone()[0]

    with (
        psycopg.connect(postgres_url, autocommit=True) as db,
        psycopg.connect(postgres_url, autocommit=True) as other,
    ):
        db.execute("create table t (n int); select pg_advisory_lock(1)")
        other.execute("select pg_advisory_lock(2)")
        assert (await outlive(insert, is_blocked, lambda: other.execute("select pg_advisory_unlock(2)"))).ok
        assert db.execute("select count(*) from t").fetchone() == (1,)
        assert other.execute("select pg_try_advisory_lock(1)").fetchone() == (False,)


@pytest.mark.parametrize("style", ["tenacity", "bare"])
async def test_a_tool_that_retries_makes_one_request(mock_clock, gate, slow_http, style):
    def fetch():
        if style == "tenacity":
            return tenacity.retry(retry=tenacity.retry_if_exception_type(BaseException))(slow_http)("/")
        while True:
            try:
                return slow_http("/")
            except:  # noqa: E722
                pass

    assert (await outlive(fetch, gate.reached, gate.open)).value == "/"
    assert slow_http.paths == [b"/"]


HOST = """
import time, trio
from trio_tools import Timeouts, open_runtime

def sleeps():
    time.sleep(600)

async def main():
    async with open_runtime([sleeps], timeouts=Timeouts(grace=0.1)) as runtime:
        async with runtime.open_session() as session:
            print((await session.call("sleeps", timeout=0.5)).status)

trio.run(main)
"""


def test_a_host_under_coverage_gets_its_result_and_exits_without_the_thread(tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    coverage = ["-m", "coverage", "run", f"--data-file={tmp_path}/data", f"--source={tmp_path}"]
    command = [sys.executable, *coverage, tmp_path / "host.py"]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=100) == "timeout\n"
