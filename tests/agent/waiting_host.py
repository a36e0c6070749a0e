"""One run of a conversation that needs approvals: `python -m tests.agent.waiting_host FOLDER SCENE [PROMPT]`.

It prints the run's status and what each model was last sent. In the scene "killed" it waits in place, and
kills itself once it has asked.
"""

import json
import os
import signal
import sys
from pathlib import Path

import trio
import trio.testing

from trio_tools import Call, CodeMode, Denied, open_runtime
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

WORK = [Call("c1", "look", {}), Call("c2", "refund", {"amount": 5}), Call("c3", "refund", {"amount": 7})]
PROGRAM = "await tools.look()\n[await tools.refund(amount=n) for n in (5, 7)]"
SCENES = {
    "direct": WORK,
    "killed": WORK,
    "task": Call("t", "task", {"agent": "clerk", "prompt": "Refund both."}),
    "program": Call("p", "execute", {"code": PROGRAM}),
}


async def approve(call, ctx):
    if call.name == "refund" and not await ctx.ask(call.arguments["amount"]):
        raise Denied("The manager said no.")


def acting_once(step, **options):
    """A model with no memory of its own, as after a restart."""
    return ScriptedModel(lambda request: step if len(request.messages) == 1 else "Done.", **options)


async def main(folder, scene, prompt=None):
    def record(effect):
        with open(Path(folder, "effects"), "a") as file:
            print(effect, file=file)
        return effect

    async def look() -> str:
        return record("looked")

    async def refund(amount: int) -> str:
        return record(f"refunded {amount}")

    async def die_when_waiting():
        while len(await runtime.questions()) < 2:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await trio.testing.wait_all_tasks_blocked(0.1)
        await session.log.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    model, clerk = acting_once(SCENES[scene]), acting_once(WORK)
    tools = [look, refund, Subagents([Agent("clerk", clerk)]), *[CodeMode()] * (scene == "program")]
    async with (
        open_runtime(tools, before=approve, journal=Journal(Path(folder, "journal.db"))) as runtime,
        runtime.open_session("main", wait=scene == "killed") as session,
        trio.open_nursery() as nursery,
    ):
        if scene == "killed":
            nursery.start_soon(die_when_waiting)
        result = await run_agent(session, model, prompt)
    sent = [each.requests[-1].messages if each.requests else None for each in (model, clerk)]
    print(json.dumps({"status": result.status, "sent": sent}))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
