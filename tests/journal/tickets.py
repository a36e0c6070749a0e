"""Tickets whose refunds need approval, worked by hosts that learn what is left to do from the journal alone.

The file `log` stands witness, with a line for each step. A ticket has two refunds: the one labelled `yes` is
approved, and the one labelled `no` is not.
"""

import itertools
import os
import signal
import threading
from pathlib import Path

import trio

from tests.journal.helpers import lines
from tests.journal.workload import witness
from trio_tools import AnswerError, Call, CodeMode, Context, Denied, open_runtime
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

PROGRAM = """
import random
await tools.notify(label="{id}.before")
luck = random.random()
print(luck)
refunds = [tools.refund(label="{id}.yes"), tools.refund(label="{id}.no")]
await asyncio.gather(*refunds, return_exceptions=True)
await tools.notify(label="{id}.after")
luck
"""


def calls_of(id: str) -> list[Call]:
    if id.startswith("program"):
        return [Call("c", "execute", {"code": PROGRAM.format(id=id)})]
    return [
        Call("a", "notify", {"label": f"{id}.before"}),
        Call("b", "refund", {"label": f"{id}.yes"}),
        Call("c", "refund", {"label": f"{id}.no"}),
    ]


def clerk(request):
    """The prompt is the ticket's id."""
    if len(request.messages) > 1:
        assert not any("[waiting]" in str(message) for message in request.messages)
        return "Done."
    id = request.messages[0]["content"]
    if id.startswith("subagent"):
        return Call("t", "task", {"agent": "clerk", "prompt": id.removeprefix("sub")})
    return calls_of(id)


class Desk:
    """One host's work. Having logged `steps` lines, it is killed `delay` seconds later."""

    def __init__(self, folder: Path, steps: int = 0, delay: float = 0) -> None:
        self._folder = folder
        self._steps = steps
        self._delay = delay

    def log(self, line: str) -> None:
        witness(self._folder / "log", line)
        self._steps -= 1
        if self._steps == 0:
            threading.Timer(self._delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def open(self, place, *, programs: bool):
        async def notify(label: str) -> None:
            self.log(f"effect {label}")

        async def refund(label: str) -> None:
            self.log(f"effect {label}")
            await trio.sleep(0.001)

        async def approve(call: Call, ctx: Context) -> None:
            if call.name == "refund":
                self.log(f"asking {call.arguments['label']}")
                if not await ctx.ask(call.arguments["label"]):
                    raise Denied("No.")

        def listen(event) -> None:
            if event.kind == "asked":
                self.log(f"asked {event.question.content}")

        tools = [notify, refund, Subagents([Agent("clerk", ScriptedModel(clerk))])]
        if programs:
            tools.append(CodeMode())
        return open_runtime(tools, before=approve, on_event=listen, journal=Journal(place))

    async def answer_one(self, runtime) -> None:
        for question in (await runtime.questions())[:1]:
            self.log(f"answering {question.content}")
            try:
                await runtime.answer(question.id, question.content.endswith("yes"))
            except AnswerError:
                return
            self.log(f"answered {question.content}")

    async def keep_answering(self, runtime) -> None:
        while True:
            await trio.sleep(0.005)
            await self.answer_one(runtime)

    async def advance(self, runtime, id: str, *, wait: bool = False) -> list:
        """Begin the ticket, or go on with it."""
        async with runtime.open_session(id, wait=wait) as session:
            if session.log.earlier_calls:
                self.log(f"resuming {id}")
            if "agent" in id:
                run = await run_agent(session, ScriptedModel(clerk), None if session.log.messages else id)
                assert run.status in ("ok", "waiting"), run
                return [run]
            if session.log.earlier_calls:
                return await session.resume()
            return await session.run(calls_of(id))

    async def finish(self, runtime, id: str, *, wait: bool) -> None:
        if wait:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.keep_answering, runtime)
                await self.advance(runtime, id, wait=True)
                nursery.cancel_scope.cancel()
        else:
            while any(result.status == "waiting" for result in await self.advance(runtime, id)):
                await self.answer_one(runtime)
        self.log(f"done {id}")


async def work(folder: Path, place, kind: str, steps: int, delay: float) -> None:
    """Finish one ticket after another until killed; with no `steps`, only the one in hand."""
    desk = Desk(folder, steps, delay)
    witness(folder / "log", f"host {os.getpid()}")
    done = sum(line.startswith("done") for line in lines(folder / "log"))
    async with desk.open(place, programs=kind == "program") as runtime:
        for number in itertools.count(done):
            await desk.finish(runtime, f"{kind}-{number}", wait=number % 2 == 0)
            if not steps:
                return
