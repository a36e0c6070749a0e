"""Hosts for tests to kill: `python -m tests.journal.hosts SCENARIO FOLDER`."""

import dataclasses
import sys
from pathlib import Path

import trio

from tests.journal import workload
from trio_tools import Call, Context, open_runtime
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.codemode import CodeMode
from trio_tools.journal import Journal
from trio_tools.testing.scripted import ScriptedModel
from trio_tools.tools import tool


def make_tools(folder: Path):
    async def append(line: str) -> str:
        with open(folder / "effects", "a") as file:  # noqa: ASYNC230
            print(line, file=file)
        return f"wrote {line}"

    @tool(sequential=True)
    async def append_and_hang(line: str, ctx: Context) -> None:
        await append(line)
        ctx.write("half way\n")
        await hang(ctx.session.log)

    return [append, append_and_hang]


async def hang(log) -> None:
    await log.flush()
    print("ready", flush=True)
    await trio.sleep_forever()


async def converse(folder: Path, script, *tools, **options) -> None:
    async with (
        open_runtime(
            [*make_tools(folder), *tools], journal=Journal(folder / "journal.db"), **options
        ) as runtime,
        runtime.open_session("s") as session,
    ):
        await run_agent(session, ScriptedModel(script), "Go.")


async def in_a_tool(folder: Path, **options) -> None:
    calls = [
        Call("done", "append", {"line": "first"}),
        Call("running", "append_and_hang", {"line": "second"}),
        Call("queued", "append", {"line": "third"}),
    ]
    await converse(folder, [calls], **options)


async def with_redaction(folder: Path) -> None:
    async def redact(result, ctx):
        return dataclasses.replace(result, output="")

    await in_a_tool(folder, after=[redact])


async def with_notes(folder: Path) -> None:
    async def outer(ctx: Context) -> None:
        ctx.note("Resume with token hunter2.")
        await ctx.call("append", {"line": "done"})
        await ctx.call("inner")

    async def inner(ctx: Context) -> None:
        ctx.note("Its password is hunter2.")
        await hang(ctx.session.log)

    await converse(folder, [[Call("a", "append", {"line": "done"}), Call("c", "outer", {})]], outer, inner)


async def beneath_a_tool(folder: Path) -> None:
    async def outer(ctx: Context) -> None:
        await ctx.call("append", {"line": "private"})
        async with ctx.open_session("side"):
            await hang(ctx.session.log)

    await converse(folder, [Call("c", "outer", {})], outer)


async def in_a_program(folder: Path) -> None:
    code = 'await tools.append(line="one")\nprint("one is written")\nawait tools.append_and_hang(line="two")'
    await converse(folder, [Call("c", "execute", {"code": code})], CodeMode())


async def in_a_subagents_tool(folder: Path) -> None:
    script = [
        ["I begin with one.", Call("1", "append", {"line": "one"})],
        Call("2", "append_and_hang", {"line": "two"}),
    ]
    await _delegate(folder, script)


async def in_a_subagents_request(folder: Path) -> None:
    async def think(request) -> None:
        print("ready", flush=True)
        await trio.sleep_forever()

    await _delegate(folder, [think])


async def _delegate(folder: Path, script) -> None:
    task = Call("t", "task", {"agent": "helper", "prompt": "Write two lines."})
    await converse(folder, [task], Subagents([Agent("helper", ScriptedModel(script))]))


async def at_work(folder: Path) -> None:
    print("ready", flush=True)
    await workload.work(folder, rounds=100_000)


if __name__ == "__main__":
    trio.run(globals()[sys.argv[1]], Path(sys.argv[2]))
