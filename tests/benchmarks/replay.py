"""Replaying a parked program beside its live run, and what the tape costs a program that never asks.

CPU is the host's and the worker's together. Each figure is the least of several alternating runs.
"""

import contextlib
import time
from unittest import mock

import trio

from tests.benchmarks.figures import Figure
from trio_tools import CodeMode, Context, open_runtime
from trio_tools.codemode.tape import Tape

ROUNDS = 15
CALLS = "total = 0\nfor n in range(1000):\n    total = await tools.add(a=total, b=n)\n"
WORKER_CPU = "time.process_time() - started"
TIMED = f"import time\nstarted = time.process_time()\n{CALLS}"


async def add(a: int, b: int) -> int:
    return a + b


async def refund() -> None:
    pass


async def approve(call, ctx):
    if call.name == "refund":
        await ctx.ask("May I?")


async def timed(run):
    """Milliseconds of wall time and of CPU. The program's value is its worker's CPU."""
    await trio.sleep(0.02)  # for a spare worker to get ready
    wall, cpu = time.perf_counter(), time.process_time()
    result = await run()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert len(result.calls) >= 1000
    return 1000 * wall, 1000 * (cpu + result.unwrap())


@contextlib.contextmanager
def without_tape():
    with (
        mock.patch.object(Tape, "add_step", lambda *_: None),
        mock.patch.object(Context, "parkable", lambda *_: NOTHING),
    ):
        yield


NOTHING = contextlib.nullcontext()


async def samples():
    """The live runs have no hook and no journal, either of which would flatter the replay."""

    async def live():
        return await plain.call("execute", {"code": TIMED + WORKER_CPU})

    async def resume():
        (result,) = await asking.resume()
        return result

    rounds = []
    async with (
        open_runtime([add, refund, CodeMode()]) as runtime,
        runtime.open_session() as plain,
        runtime.open_session(wait=False, before=approve) as asking,
    ):
        for _ in range(ROUNDS):
            parked = await asking.call("execute", {"code": f"{TIMED}await tools.refund()\n{WORKER_CPU}"})
            await runtime.answer(parked.questions[0].id, True)
            replayed, taped = await timed(resume), await timed(live)
            with without_tape():
                rounds.append((replayed, taped, await timed(live)))
    return rounds


def measure():
    rounds = trio.run(samples)
    for index, kind in enumerate(("wall", "CPU")):
        replayed, taped, bare = (min(each[index] for each in runs) for runs in zip(*rounds, strict=True))
        yield Figure(f"Resuming after 1,000 calls, {kind}", replayed, "ms", "live", taped)
        yield Figure(f"1,000 calls that never ask, {kind}", taped, "ms", "with no tape", bare)
