"""Runs the workload in rounds on one runtime, and takes stock whenever no session is open."""

import gc
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from unittest.mock import patch

import psutil
import trio

from tests.soak.workload import ANY, MENU, all_tools, approve, random_call
from trio_tools import Call, Timeouts, open_runtime
from trio_tools.journal import Journal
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
        self.unfinished = {}
        self.limits = {}
        self.faults = []
        self.outcomes = Counter()
        self.seen_processes = set()
        self.kills = 0
        self.worst_lateness = 0.0

    def listen(self, event):
        if event.kind == "queued":
            self.unfinished[event.key] = None
        elif event.kind == "started":
            self.unfinished[event.key] = event.time
        elif event.kind == "finished":
            if event.key not in self.unfinished:
                self.faults.append(f"a second result: {event}")
            started = self.unfinished.pop(event.key, None)
            self.outcomes[event.result.status.value] += 1
            if started is not None and event.parent_id is None:
                limit = self.limits[event.session_id, event.call_id] + GRACE
                self.worst_lateness = max(self.worst_lateness, event.time - started - limit)

    async def try_each(self, runtime):
        """Given time and peace, all that can end well does. Else the soak would only be testing errors."""
        async with runtime.open_session() as session:
            for _, (name, arguments), value in MENU:
                if value is not None:
                    self.limits[session.id, "trial"] = 60
                    [result] = await session.run([Call("trial", name, arguments, timeout=60)])
                    assert result.ok and value in (ANY, result.value), result.text

    async def user(self, runtime, until):
        while trio.current_time() < until:
            async with runtime.open_session() as session:
                for _ in range(self.rng.randint(1, 6)):
                    await trio.sleep_until(min(until, trio.current_time() + self.rng.uniform(0, 5)))
                    if trio.current_time() < until:
                        await self.turn(session)

    async def turn(self, session):
        calls, values = zip(
            *(random_call(self.rng, str(n)) for n in range(self.rng.randint(1, 4))), strict=True
        )
        self.limits.update({(session.id, call.id): call.timeout for call in calls})
        async with trio.open_nursery() as nursery:
            if self.rng.random() < 0.2:
                nursery.start_soon(self.interrupt, session)
            with session.turn() as turn:
                await session.run(calls)
            nursery.cancel_scope.cancel()
        for call, value, result in zip(calls, values, turn.results, strict=True):
            del self.limits[session.id, call.id]
            if result.id != call.id or (result.ok and (value is None or value not in (ANY, result.value))):
                self.faults.append(f"an untrue result for {call}: {result}")

    async def interrupt(self, session):
        await trio.sleep(self.rng.uniform(0, 1))
        session.interrupt()

    async def kill_workers(self, until):
        """Kills only descendants of this process: sandboxes, workers, servers, helpers and commands."""
        while trio.current_time() + 2 < until:
            await trio.sleep(1)
            family = await trio.to_thread.run_sync(psutil.Process().children, True)
            self.seen_processes = await trio.to_thread.run_sync(alive, self.seen_processes | set(family))
            with suppress(psutil.NoSuchProcess, IndexError):
                self.rng.choice(family).kill()
                self.kills += 1


def alive(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.add(process)
    return found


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
async def temporary_files_in(folder):
    with patch.object(tempfile, "tempdir", str(folder)):
        yield
    assert not (left := list(folder.rglob("*"))), left


async def soak(folder, seconds, sessions, rounds, seed=0):
    """Raises unless each call had one true result and nothing is left; returns the stock after each round."""
    run, pauses, stocks = Soak(seed), Pauses(), []
    options = {"timeouts": Timeouts(grace=GRACE), "before": approve, "on_event": run.listen}
    (temporary := folder / "tmp").mkdir()
    async with (
        temporary_files_in(temporary),
        assert_no_leaks(),
        open_runtime(all_tools(), journal=Journal(folder / "soak.db"), **options) as runtime,
    ):
        await run.try_each(runtime)
        trio.lowlevel.add_instrument(pauses)
        for _ in range(rounds):
            until = trio.current_time() + seconds / rounds
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run.kill_workers, until)
                for _ in range(sessions):
                    nursery.start_soon(run.user, runtime, until)
            while runtime.statistics().lingering:  # noqa: ASYNC110
                await trio.sleep(0.1)
            stocks.append(take_stock())
            pauses.since = None  # taking stock is no part of the work
            print(stocks[-1], flush=True)
        trio.lowlevel.remove_instrument(pauses)
    print(f"{run.outcomes.total():,} calls: {dict(run.outcomes)}; {run.kills} processes killed")
    print(f"worst pause of the event loop {pauses.worst * 1000:.0f} ms")
    print(f"latest result {run.worst_lateness * 1000:.0f} ms after deadline plus grace")
    assert not run.faults, run.faults[:5]
    assert not run.unfinished, f"{len(run.unfinished)} calls got no result"
    assert not (left := alive(run.seen_processes)), [(each, each.cmdline()) for each in left]
    return stocks, run.outcomes
