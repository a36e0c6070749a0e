"""A host that kills itself at a chosen point: `python -m tests.agent.host FOLDER FORMAT SCENE`."""

import os
import signal
import sys
from pathlib import Path

import trio

import trio_tools.agent
from trio_tools import Call, open_runtime, tool
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

WORK = [
    ["Starting.", Call("c1", "find", {"thing": "a"})],
    [Call("c1", "find", {"thing": "b"}), Call("c2", "append", {}), Call("c3", "append", {})],
]


def die(request=None):
    os.kill(os.getpid(), signal.SIGKILL)


async def find(thing: str) -> str:
    return f"found {thing}"


def open_host(folder, child=None):
    @tool(sequential=True)
    def append() -> None:
        with open(folder / "lines", "a") as file:
            file.write("once\n")
        die()

    agents = Subagents([Agent("helper", child or ScriptedModel([]))])
    return open_runtime([find, append, agents], journal=Journal(folder / "journal.db"))


async def main(folder, format, scene):
    script = WORK if scene == "tool" else [Call("t", "task", {"agent": "helper", "prompt": "Help."})]
    child = ScriptedModel(WORK if scene == "child_tool" else [die])
    async with open_host(Path(folder), child) as runtime, runtime.open_session("main") as session:
        await run_agent(session, ScriptedModel(script, format=getattr(trio_tools.agent, format)), "Go.")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
