"""Sessions that learn what is left to do from the journal alone, so that a lost record repeats an effect.

Two plain files stand witness: `effects` has a line for each thing done, `delivered` one for each result
that reached a caller.
"""

import json
import os
import random
import re
import secrets
from pathlib import Path

import trio

from trio_tools import Call, Context, open_runtime
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import Journal
from trio_tools.testing.scripted import ScriptedModel

SESSIONS = ("direct", "agent-a", "agent-b")
NEVER_STARTED = "The call never started"


def witness(file: Path, line: str) -> None:
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


async def work(folder: Path, place, rounds: int) -> None:
    async def effect(label: str) -> str:
        await trio.sleep(random.random() / 500)
        witness(folder / "effects", label)
        await trio.sleep(random.random() / 500)
        return f"{label} {secrets.token_hex(4)}"

    async def both(label: str, ctx: Context) -> None:
        for half in "xy":
            result = await ctx.call("effect", {"label": f"{label}.{half}"})
            witness(folder / "delivered", result.unwrap())

    def plan(request):
        """Ask again for what never started, and go on to new work."""
        texts = [message["content"] for message in request.messages if message["role"] == "tool"]
        asked = [call["function"] for message in request.messages for call in message.get("tool_calls", ())]
        last = list(zip(asked, texts, strict=True))[-3:]
        for call, text in last:
            if call["name"] == "effect" and re.fullmatch(r"\S+ [0-9a-f]{8}", text):
                witness(folder / "delivered", text)
        label = f"{request.messages[0]['content']}.{len(asked)}"
        again = [(call["name"], call["arguments"]) for call, text in last if NEVER_STARTED in text]
        fresh = [
            ("effect", {"label": f"{label}e"}),
            ("both", {"label": f"{label}b"}),
            ("task", json.dumps({"agent": "helper", "prompt": f"{label}t"})),
        ]
        # The same ids in every step, as some providers give them.
        return [Call(f"c{n}", *call) for n, call in enumerate([*again, *fresh][:3])]

    def assist(request):
        if len(request.messages) > 1:
            return "Done."
        return Call("c0", "both", {"label": request.messages[0]["content"]})

    async def direct(session) -> None:
        done = sum(result.started for result in session.log.recovered)
        for number in range(done, done + rounds):
            result = await session.call("effect", {"label": f"direct.{number}"})
            witness(folder / "delivered", result.unwrap())

    async def agent(session) -> None:
        prompt = None if session.log.messages else session.id
        run = await run_agent(session, ScriptedModel(plan), prompt, max_steps=rounds)
        assert run.status == "step_limit", run

    async def serve(id: str) -> None:
        async with runtime.open_session(id) as session:
            await (direct if id == "direct" else agent)(session)

    tools = [effect, both, Subagents([Agent("helper", ScriptedModel(assist))])]
    async with (
        open_runtime(tools, journal=Journal(place)) as runtime,
        trio.open_nursery() as nursery,
    ):
        for id in SESSIONS:
            nursery.start_soon(serve, id)
