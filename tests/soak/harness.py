"""Runs the workload in rounds on one runtime, and takes stock whenever no session is open."""

import gc
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil
import trio

from tests.soak.workload import ANY, FAULTS, MENU, TICKETS, all_tools, approve, new_call, random_call
from tests.support import waiting
from tests.support.processes import is_alive
from trio_tools import AnswerError, Timeouts, open_runtime
from trio_tools.journal import Journal
from trio_tools.processes import open_scratch_folder
from trio_tools.testing import assert_no_leaks

GRACE = 1


class Stock(NamedTuple):
    megabytes: int
    blocks: int
    objects: int
    descriptors: int
    threads: int
    processes: int
    tasks: int


class Pauses(trio.abc.Instrument):
    """The longest that the event loop went without looking at its clock and sockets."""

    worst = 0.0
    since = None

    def before_io_wait(self, timeout):
        if self.since is not None:
            self.worst = max(self.worst, time.perf_counter() - self.since)

    def after_io_wait(self, timeout):
        self.since = time.perf_counter()


class Soak:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.ids = (f"call-{number}" for number in itertools.count())
        self.unfinished = {}
        self.limits = {}
        self.outcomes = Counter()
        self.counts = Counter()
        self.spared = set(psutil.Process().children())  # such as the database server
        self.seen_processes = set()
        self.worst_lateness = 0.0

    def listen(self, event):
        if event.kind == "queued":
            self.unfinished[event.key] = None
        elif event.kind == "started":
            self.unfinished[event.key] = event.time
        elif event.kind == "asked":
            self.counts["questions"] += 1
        elif event.kind in ("finished", "parked"):
            if event.key not in self.unfinished:
                FAULTS.append(f"a second result: {event}")
            started = self.unfinished.pop(event.key, None)
            if event.kind == "parked":
                self.counts["parkings"] += 1
                return
            self.outcomes[event.result.status.value] += 1
            # A question stops its call's clock.
            if started is not None and event.parent_id is None and event.call_id not in TICKETS:
                limit = self.limits[event.call_id] + GRACE
                self.worst_lateness = max(self.worst_lateness, event.time - started - limit)

    async def try_each(self, runtime):
        """Given time and peace, all that can end well does. Else the soak would only be testing errors."""
        async with runtime.open_session() as session, trio.open_nursery() as nursery:
            nursery.start_soon(self.answer_questions, runtime, [True])
            for _, (name, arguments), value in MENU:
                if value is not None:
                    call = new_call(next(self.ids), name, arguments, 60)
                    self.limits[call.id] = call.timeout
                    [result] = await session.run([call])
                    assert result.ok and value in (ANY, result.value), result.text
            nursery.cancel_scope.cancel()

    async def answer_questions(self, runtime, answers):
        """Each question gets one of `answers`. With `None` it is left, and some of those expire."""
        while True:
            await trio.sleep(0.5)
            for question in await runtime.questions():
                answer = self.rng.choice(answers)
                if answer is None:
                    continue
                if answer:
                    TICKETS.get(question.content["ticket"], set()).add("approved")
                with suppress(AnswerError):  # It has just expired, or been withdrawn.
                    await runtime.answer(question.id, answer)

    async def user(self, runtime, until):
        while trio.current_time() < until:
            expected = {}
            async with runtime.open_session(wait=self.rng.random() < 0.5) as session:
                for _ in range(self.rng.randint(1, 6)):
                    await trio.sleep_until(min(until, trio.current_time() + self.rng.uniform(0, 5)))
                    if trio.current_time() >= until:
                        break
                    await self.turn(session, expected)
                    while expected and self.rng.random() < 0.5:
                        await self.resume(session, expected)
                    if expected:
                        break
            while expected:
                self.counts["reopenings"] += 1
                async with runtime.open_session(session.id, wait=False) as session:
                    withdrawn = [result for result in session.log.recovered if result.id in expected]
                    assert all(result.status == "interrupted" for result in withdrawn), withdrawn
                    self.check(withdrawn, expected)
                    await self.resume(session, expected)

    async def turn(self, session, expected):
        calls = []
        for _ in range(self.rng.randint(1, 4)):
            call, value = random_call(self.rng, next(self.ids))
            calls.append(call)
            expected[call.id] = value
            self.limits[call.id] = call.timeout
        async with trio.open_nursery() as nursery:
            if self.rng.random() < 0.2:
                nursery.start_soon(self.interrupt, session)
            with session.turn() as turn:
                await session.run(calls)
            nursery.cancel_scope.cancel()
        assert [result.id for result in turn.results] == [call.id for call in calls]
        self.check(turn.results, expected)

    async def resume(self, session, expected):
        await trio.sleep(self.rng.uniform(0, 1))
        results = await session.resume()
        assert sorted(result.id for result in results) == sorted(expected), (results, expected)
        self.check(results, expected)

    def check(self, results, expected):
        """Leaves in `expected` the calls that are parked."""
        for result in results:
            if result.status == "waiting":
                continue
            value = expected.pop(result.id)
            del self.limits[result.id]
            steps = TICKETS.pop(result.id, None)
            if result.ok and (value is None or value not in (ANY, result.value)):
                FAULTS.append(f"an untrue result, in place of {value!r}: {result}")
            if result.ok and steps is not None:
                self.counts["refunds"] += 1
                assert "refunded" in steps, result

    async def interrupt(self, session):
        await trio.sleep(self.rng.uniform(0, 1))
        session.interrupt()

    async def kill_workers(self, until):
        """Kills only what the runtime started: sandboxes, workers, servers, helpers and commands."""
        while trio.current_time() + 2 < until:
            await trio.sleep(1)
            family = await trio.to_thread.run_sync(self.find_family)
            with suppress(psutil.NoSuchProcess, IndexError):
                self.rng.choice(family).kill()
                self.counts["processes killed"] += 1

    def find_family(self):
        family = []
        for child in set(psutil.Process().children()) - self.spared:
            with suppress(psutil.NoSuchProcess):
                family += [child, *child.children(recursive=True)]
        self.seen_processes = set(filter(is_alive, {*self.seen_processes, *family}))
        return family


def take_stock():
    gc.collect()
    host = psutil.Process()
    return Stock(
        round(host.memory_info().rss / 1e6),
        sys.getallocatedblocks(),  # strings and numbers too, which the collector does not track
        len(gc.get_objects()),
        host.num_fds(),
        threading.active_count(),
        len(host.children(recursive=True)),
        trio.lowlevel.current_statistics().tasks_living,
    )


@asynccontextmanager
async def private_folder():
    """A folder that commands cannot write. The runtime's temporary files go in it, and must not be left."""
    async with open_scratch_folder() as path:
        folder = Path(path)
        for name in ("tmp", "trio-tools"):
            (folder / name).mkdir()
        with patch.object(tempfile, "tempdir", f"{path}/tmp"), patch.dict(os.environ, XDG_STATE_HOME=path):
            yield folder
        left = os.listdir(folder / "tmp") + os.listdir(folder / "trio-tools")
        assert not left, left


async def soak(seconds, sessions, rounds, seed=0, url=None):
    """Raises unless each call had one true result and nothing is left. Without `url`, the journal is SQLite.

    Returns the stock after each round, and counts of the outcomes and of other events.
    """
    run, pauses, stocks = Soak(seed), Pauses(), []
    FAULTS.clear()
    TICKETS.clear()
    options = {"timeouts": Timeouts(grace=GRACE, approval=5), "before": approve, "on_event": run.listen}
    async with (
        private_folder() as folder,
        assert_no_leaks(),
        open_runtime(all_tools(), journal=Journal(url or folder / "soak.db"), **options) as runtime,
    ):
        await run.try_each(runtime)
        trio.lowlevel.add_instrument(pauses)
        for _ in range(rounds):
            until = trio.current_time() + seconds / rounds
            async with trio.open_nursery() as background:
                background.start_soon(run.answer_questions, runtime, [True, True, False, *[None] * 9])
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(run.kill_workers, until)
                    for _ in range(sessions):
                        nursery.start_soon(run.user, runtime, until)
                background.cancel_scope.cancel()
            await waiting.until(lambda: not runtime.statistics().lingering)
            assert await runtime.questions() == []
            stocks.append(take_stock())
            pauses.since = None  # taking stock is no part of the work
            print(stocks[-1], flush=True)
        trio.lowlevel.remove_instrument(pauses)
    print(f"{run.outcomes.total():,} calls: {dict(run.outcomes)}; {dict(run.counts)}")
    print(f"worst pause of the event loop {pauses.worst * 1000:.0f} ms")
    print(f"latest result {run.worst_lateness * 1000:.0f} ms after deadline plus grace")
    assert not FAULTS, FAULTS[:5]
    assert not run.unfinished, f"{len(run.unfinished)} calls got no result"
    left = list(filter(is_alive, run.seen_processes))
    assert not left, [(each, each.cmdline()) for each in left]
    return stocks, run.outcomes + run.counts
