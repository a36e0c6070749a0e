"""Cancellations that land just before or after a sync tool returns, beside healthy calls."""

import faulthandler
import logging
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import pytest
import trio
import urllib3

from tests.threads.servers import serving
from trio_tools import Context, Timeouts, open_runtime
from trio_tools.threads import ThreadCancelled

CANCELLATIONS, USERS, CONNECTIONS = 10_000, 4, 5


def echo_after_a_delay(connection):
    while request := connection.recv(65536):
        _, delay, token = request.split()[1].split(b"/")
        time.sleep(float(delay))
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(token), token))


class Shared:
    """What the calls of one host share, and what became of each."""

    def __init__(self, pool, file, log):
        self.pool, self.file, self.log = pool, file, log
        self.lock = threading.Lock()
        self.begun, self.endings = set(), {}

    def record(self, token):
        with self.lock:
            self.file.write(f"{token} ".encode())
            self.file.write(f"{token}\n".encode())
        self.log.warning("%s %s", token, token)

    @contextmanager
    def watching(self, token):
        self.begun.add(token)
        steps = []
        try:
            yield steps
        except BaseException as error:
            steps.append(type(error).__name__)
            raise
        finally:
            self.record(token)
            self.endings[token] = " ".join(steps)

    def work(self, ctx: Context, token: str, wait: str, delay: float, doomed: bool) -> str:
        with self.watching(token) as steps:
            self.record(token)
            if doomed:
                ctx.session.interrupt()
            steps.append("waiting")
            if wait == "socket":
                assert self.pool.request("GET", f"/{delay}/{token}").data.decode() == token
            elif wait == "child":
                assert subprocess.run(["sleep", f"{delay:f}"]).returncode == 0
            else:
                time.sleep(delay)
            steps.append("done")
        return token


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a thread waits on")
async def test_ten_thousand_cancellations_near_a_return(tmp_path):
    # On a busy machine this outlasts pytest's limit for one test, so each call has a limit instead.
    faulthandler.cancel_dump_traceback_later()
    rng, cancelled, healthy = random.Random(12), [], {}

    async def call(session, token, doomed):
        [wait] = rng.choices(["socket", "sleep", "child"], [50, 48, 2])
        # The thread is stopped a millisecond or two after the interrupt.
        # A few wait for longer, so that some are stopped however busy the machine is.
        delay = 0.5 if doomed and wait == "socket" and rng.random() < 0.04 else rng.uniform(0, 0.004)
        arguments = {"token": token, "wait": wait, "delay": delay, "doomed": doomed}
        return await session.call("work", arguments)

    async def impatient_user():
        while len(cancelled) < CANCELLATIONS:
            cancelled.append(token := f"doomed-{len(cancelled)}")
            async with runtime.open_session() as session:
                result = await call(session, token, doomed=True)
            if not result.still_running:
                assert shared.endings[token] == "waiting done" or result.status == "interrupted"
            with trio.fail_after(60):
                while token not in shared.endings:  # noqa: ASYNC110
                    await trio.sleep(0.002)

    async def patient_user():
        async with runtime.open_session() as session:
            while len(cancelled) < CANCELLATIONS:
                token = f"healthy-{len(healthy)}"
                healthy[token] = await call(session, token, doomed=False)

    log = logging.Logger("shared")
    log.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    with (
        serving(echo_after_a_delay) as port,
        urllib3.HTTPConnectionPool("127.0.0.1", port, maxsize=CONNECTIONS, block=True, retries=False) as pool,
        open(tmp_path / "file", "wb", buffering=0) as file,  # noqa: ASYNC230
    ):
        shared = Shared(pool, file, log)
        async with open_runtime([shared.work], timeouts=Timeouts(tool=60, grace=0.005)) as runtime:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(patient_user)
                for _ in range(USERS):
                    nursery.start_soon(impatient_user)
            with trio.fail_after(60):
                while runtime.statistics().lingering:  # noqa: ASYNC110
                    await trio.sleep(0.01)
        assert pool.pool.qsize() == CONNECTIONS
    handler.close()

    endings = Counter(shared.endings[token] for token in cancelled)
    print(dict(endings), f"beside {len(healthy)} healthy calls")
    assert endings.keys() == {"waiting done", f"waiting {ThreadCancelled.__name__}"}
    assert min(endings.values()) > 100
    assert all(result.value == token for token, result in healthy.items())
    assert shared.endings.keys() == shared.begun and not shared.lock.locked()
    for name in ("file", "log"):
        lines = Counter((tmp_path / name).read_text().splitlines())
        assert lines == {f"{token} {token}": 2 for token in shared.begun}
