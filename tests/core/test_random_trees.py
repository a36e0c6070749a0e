"""Random trees of calls, deadlines, pauses and interrupts, checked against the promise."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count

import pytest
import trio
from trio.testing import MockClock

from trio_tools import Call, Context, Timeouts, ToolError, open_runtime, tool
from trio_tools.testing import assert_no_leaks

GRACE, APPROVAL = 1, 6
ACTS = [
    "sleep",
    "sleep",
    "pause",
    "call",
    "call",
    "start",
    "delegate",
    "task",
    "hang",
    "raise",
    "shield",
    "swallow",
]
NESTING = ("call", "start", "delegate")


@dataclass
class Node:
    number: int
    tool: str
    timeout: float
    approval: float
    acts: list


class World:
    def __init__(self, rng):
        self.rng, self.nodes, self.numbers = rng, {}, count()
        self.events = defaultdict(list)
        self.running, self.ran, self.completed, self.pauses = set(), set(), set(), []

    def grow(self, depth):
        rng = self.rng
        acts = [
            (act, self.grow(depth - 1) if act in NESTING else rng.randrange(9) / 2)
            for act in rng.choices(ACTS, k=rng.randrange(5))
            if depth or act not in NESTING
        ]
        name = rng.choice(["act", "act", "alone", "watched"])
        node = Node(next(self.numbers), name, rng.randrange(1, 20) / 2, rng.choice([0, 0, 0, 2, 9]), acts)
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
        if seconds := self.nodes[call.arguments["number"]].approval:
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
        if act in ("call", "start"):
            call = ctx.start(what.tool, {"number": what.number}, timeout=what.timeout)
            if act == "call":
                await call.wait()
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
                await trio.sleep(float("inf") if act == "hang" else what)

    def listen(self, event):
        if event.kind != "ended":
            self.events[event.call_id].append(event)
        if event.kind == "finished":
            self.events[event.call_id].append(event.call_id in self.running)

    def paused_below(self, call_id):
        return sum(end - start for id, start, end in self.pauses if f"{id}.".startswith(f"{call_id}."))


async def play(seed):
    rng = random.Random(seed)
    world = World(rng)
    roots = [world.grow(3) for _ in range(rng.randint(1, 5))]
    calls = [Call(f"r{node.number}", node.tool, {"number": node.number}, node.timeout) for node in roots]
    ending, cut = rng.choice(["none", "interrupt", "cancel", "close"]), rng.randrange(30) / 2
    tools = [
        world.act,
        tool(world.act, name="alone", sequential=True),
        tool(world.act, name="watched", stall_after=2),
    ]
    timeouts = Timeouts(grace=GRACE, approval=APPROVAL)

    async def end(session, scope):
        await trio.sleep(cut)
        if ending == "close":
            await session.aclose()
        elif ending != "none":
            (scope.cancel if ending == "cancel" else session.interrupt)()

    async with assert_no_leaks(settle=0):
        async with open_runtime(
            tools, timeouts=timeouts, before=world.approve, on_event=world.listen
        ) as runtime:
            session = await runtime.start_session(
                max_concurrency=rng.choice([1, 2, 64]), after=rng.choice([None, world.review])
            )
            async with trio.open_nursery() as nursery:
                with trio.CancelScope() as scope, session.turn() as turn:
                    nursery.start_soon(end, session, scope)
                    await session.run(calls)
                done = trio.current_time()
            snapshot = runtime.statistics()
            assert (snapshot.running, snapshot.queued) == ((), ())
        assert runtime.statistics().lingering == ()
    assert [result.id for result in turn.results] == [call.id for call in calls]
    assert ending == "none" or done <= cut + GRACE
    return world


def check(world, call_id, events):
    *events, was_running = events
    result, finished = events[-1].result, events[-1].time
    node = world.nodes[events[0].arguments["number"]]
    events = [event for event in events if event.kind not in ("paused", "resumed")]
    assert [event.kind for event in events] in (["queued", "finished"], ["queued", "started", "finished"])
    assert result.started == (call_id in world.ran)
    assert result.still_running or not was_running
    assert not result.ok or (call_id in world.completed and result.value == node.number)
    assert all(world.events[nested.id][-2].time <= finished for nested in result.calls)
    if result.started:
        took = finished - events[1].time
        assert took <= node.timeout + GRACE + world.paused_below(call_id)
        assert result.error is None or result.error.kind != "timeout" or took >= node.timeout
    return result.status, result.still_running


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)], ids=str)
def test_every_call_gets_one_truthful_result_on_time(seeds):
    outcomes = Counter()
    for seed in seeds:
        print("seed", seed)
        world = trio.run(play, seed, clock=MockClock(autojump_threshold=0))
        outcomes.update(check(world, call_id, events) for call_id, events in list(world.events.items()))
    assert {status for status, _ in outcomes} == {"ok", "failed", "timeout", "stalled", "interrupted"}
    assert outcomes["timeout", True] and outcomes["ok", True]
