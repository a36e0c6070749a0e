"""Random trees of calls, deadlines, pauses, shields, programs and interrupts, checked against the promise."""

import math
import random
import sqlite3
import sys
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass
from itertools import count

import pytest
import trio
from trio.testing import MockClock

from trio_tools import Call, CodeMode, Context, Timeouts, ToolError, open_runtime, tool
from trio_tools.journal import Journal, read_journal
from trio_tools.testing import assert_no_leaks

GRACE, APPROVAL, ONE_COMMIT = 1, 6, 0.25
NESTING = ["call", "call", "start", "delegate", "spare", "roll back"]
ACTS = ["sleep", "sleep", "pause", "task", "hang", "hang", "raise", "shield", "swallow", *NESTING]
UNSTORED = "This result could not be written to the journal."


@dataclass
class Node:
    number: int
    tool: str
    timeout: float
    approval: float
    acts: list


class World:
    """`unit` is the length of a second, so that a run in real time can be short."""

    def __init__(self, seed, *, programs=False, unit=1):
        self.rng, self.nodes, self.numbers, self.unit = random.Random(seed), {}, count(), unit
        self.acts = [*ACTS, *["program"] * 4 * programs]
        self.toolsets = [CodeMode(max_workers=self.rng.choice([1, 2, 64]))] if programs else []
        self.events, self.ended, self.was_running = defaultdict(list), Counter(), {}
        self.running, self.ran, self.completed, self.pauses = set(), set(), set(), []

    def grow(self, depth):
        rng, nesting = self.rng, [*NESTING, "program"]
        acts = [
            (act, self.grow(depth - 1) if act in nesting else rng.randrange(9) / 2 * self.unit)
            for act in rng.choices(self.acts, k=rng.randrange(5))
            if depth or act not in nesting
        ]
        name, timeout = rng.choice(["act", "act", "alone", "watched"]), rng.randrange(1, 20) / 2
        approval = rng.choice([0, 0, 0, 2, 9])
        node = Node(next(self.numbers), name, timeout * self.unit, approval * self.unit, acts)
        self.nodes[node.number] = node
        return node

    async def pause(self, ctx, seconds):
        start = trio.current_time()
        try:
            with ctx.paused():
                await trio.sleep(seconds)
        finally:
            self.pauses.append((ctx.call_id, start, trio.current_time()))

    async def approve(self, call, ctx):
        if call.name != "execute" and (seconds := self.nodes[call.arguments["number"]].approval):
            await self.pause(ctx, seconds)

    async def review(self, result, ctx):
        await trio.lowlevel.checkpoint()

    async def act(self, ctx: Context, number: int):
        self.ran.add(ctx.call_id)
        self.running.add(ctx.call_id)
        try:
            for act, what in self.nodes[number].acts:
                await self.do(ctx, act, what)
            self.completed.add(ctx.call_id)
            return number
        finally:
            self.running.remove(ctx.call_id)

    async def do(self, ctx, act, what):
        if act in ("call", "spare"):
            with trio.CancelScope(shield=act == "spare"):
                await ctx.call(what.tool, {"number": what.number}, timeout=what.timeout)
        elif act == "start":
            ctx.start(what.tool, {"number": what.number}, timeout=what.timeout)
        elif act == "roll back":
            try:
                await trio.sleep(2 * self.unit)
            finally:
                await self.do(ctx, "spare", what)
        elif act == "program":
            code = f"await asyncio.sleep(0.5); await tools.{what.tool}(number={what.number})"
            await ctx.call("execute", {"code": code}, timeout=what.timeout)
        elif act == "delegate":
            async with ctx.open_session() as child:
                id = f"{ctx.call_id}.child{what.number}"
                await child.call(what.tool, {"number": what.number}, timeout=what.timeout, id=id)
        elif act == "pause":
            await self.pause(ctx, what * 2)
        elif act == "task":
            ctx.nursery.start_soon(self.do, ctx, "shield", what)
        elif act == "raise":
            raise ToolError("as planned")
        elif act == "swallow":
            try:
                await trio.sleep(what)
            except trio.Cancelled:
                await self.do(ctx, "shield", what)
        else:
            with trio.CancelScope(shield=act == "shield"):
                await trio.sleep(math.inf if act == "hang" else what)

    def listen(self, event):
        if event.kind == "ended":
            self.ended[event.call_id] += 1
        elif event.kind not in ("paused", "resumed"):
            self.events[event.call_id].append(event)
            self.was_running[event.call_id] = event.call_id in self.running

    def paused_below(self, call_id):
        return sum(end - start for id, start, end in self.pauses if f"{id}.".startswith(f"{call_id}."))

    async def play(self, journal=None, during=nullcontext):
        """Run one batch, which something may cut short. Returns how long after that cut it ended."""
        rng, unit = self.rng, self.unit
        roots = [self.grow(3) for _ in range(rng.randint(1, 5))]
        calls = [Call(f"r{node.number}", node.tool, {"number": node.number}, node.timeout) for node in roots]
        ending, cut = rng.choice(["none", "interrupt", "cancel", "close"]), rng.randrange(30) / 2 * unit
        tools = [
            self.act,
            tool(self.act, name="alone", sequential=True),
            tool(self.act, name="watched", stall_after=2 * unit),
            *self.toolsets,
        ]
        timeouts = Timeouts(grace=GRACE * unit, approval=APPROVAL * unit)

        async def end(session, scope):
            await trio.sleep(cut)
            if ending == "close":
                await session.aclose()
            elif ending != "none":
                (scope.cancel if ending == "cancel" else session.interrupt)()

        options = {"timeouts": timeouts, "before": self.approve, "on_event": self.listen, "journal": journal}
        async with assert_no_leaks(), open_runtime(tools, **options) as runtime:
            session = await runtime.start_session(
                "s", max_concurrency=rng.choice([1, 2, 64]), after=rng.choice([None, self.review])
            )
            async with trio.open_nursery() as nursery, during():
                with trio.CancelScope() as scope, session.turn() as turn:
                    nursery.start_soon(end, session, scope)
                    await session.run(calls)
                done = trio.current_time()
            snapshot = runtime.statistics()
            assert (snapshot.running, snapshot.queued) == ((), ())
        assert runtime.statistics().lingering == ()
        assert [result.id for result in turn.results] == [call.id for call in calls]
        self.results = turn.results
        return 0 if ending == "none" else done - cut

    def check(self, allowance=0):
        """Every call's result, once that is seen to be single, true and, within `allowance`, on time."""
        for call_id, events in list(self.events.items()):
            result, finished = events[-1].result, events[-1].time
            assert [each.kind for each in events] in (
                ["queued", "finished"],
                ["queued", "started", "finished"],
            )
            assert all(self.events[nested.id][-1].time <= finished for nested in result.calls)
            assert self.ended[call_id] <= result.still_running
            yield result
            if result.name == "execute":
                assert not result.ok or all(nested.ok for nested in result.calls)
                continue
            node = self.nodes[events[0].arguments["number"]]
            assert result.started == (call_id in self.ran)
            assert (result.still_running and self.ended[call_id]) or not self.was_running[call_id]
            assert not result.ok or (call_id in self.completed and result.value == node.number)
            by_program = self.events.get(events[0].parent_id, events)[0].name == "execute"
            if result.started and allowance < math.inf:
                took, timeout = finished - events[1].time, 600 if by_program else node.timeout
                assert took <= timeout + GRACE + self.paused_below(call_id) + allowance
                if not allowance:  # a wait for the journal comes before `started`, and is part of the timeout
                    assert result.error is None or result.error.kind != "timeout" or took >= timeout


def virtually(main, *args):
    return trio.run(main, *args, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)], ids=str)
def test_every_call_gets_one_truthful_result_on_time(seeds):
    outcomes = set()
    for seed in seeds:
        print("seed", seed)
        world = World(seed)
        assert virtually(world.play) <= GRACE
        outcomes |= {(result.status, result.still_running) for result in world.check()}
    assert {status for status, _ in outcomes} == {"ok", "failed", "timeout", "stalled", "interrupted"}
    assert {("timeout", True), ("ok", True)} <= outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sandbox")
def test_so_do_programs_that_compete_for_sandboxes():
    outcomes = set()
    for seed in range(20):
        print("seed", seed)
        world = World(seed, programs=True)
        assert virtually(world.play) <= GRACE
        outcomes |= {result.status for result in world.check() if result.name == "execute"}
    assert {"ok", "timeout", "interrupted"} <= outcomes


class StallingJournal(nullcontext):
    """Stores nothing, and takes no commit between two virtual times."""

    parked = refused = ()

    def __init__(self, start, end):
        super().__init__()
        self.start, self.end = start, end

    def open_session(self, id, **details):
        return nullcontext(self)

    def record(self, event):
        pass

    async def review_recovered(self, review):
        pass

    async def flush(self):
        await trio.sleep_until(self.end if self.start <= trio.current_time() else 0)


@pytest.mark.slow
def test_a_stalled_journal_delays_a_result_by_one_commit_at_most():
    warned = set()
    for seed in range(150):
        print("seed", seed)
        world = World(seed)
        start = world.rng.randrange(10) / 2
        journal = StallingJournal(start, start + world.rng.choice([0.5, 3, 1000]))
        assert virtually(world.play, journal) <= GRACE + ONE_COMMIT
        warned |= {result.status for result in world.check(ONE_COMMIT) if UNSTORED in result.warnings}
    assert {"ok", "timeout", "interrupted"} <= warned


@pytest.mark.parametrize("seed", range(8))
def test_results_come_while_another_process_locks_the_journal_and_are_stored_later(seed, tmp_path):
    path, world = tmp_path / "journal.db", World(seed, unit=0.02)
    world.acts = [act for act in world.acts if act != "delegate"]  # opening a session waits for the lock

    @asynccontextmanager
    async def locked():
        async def lock():
            await trio.sleep(world.rng.random() * 0.05)
            other.execute("BEGIN IMMEDIATE")

        with closing(sqlite3.connect(path, timeout=60)) as other:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(lock)
                yield

    trio.run(world.play, Journal(path), locked)
    assert list(world.check(math.inf))
    with read_journal(path) as view:
        stored = [call.result for call in view.calls("s")]
    assert [(each.id, each.status, each.started) for each in stored] == [
        (each.id, each.status, each.started) for each in world.results
    ]
