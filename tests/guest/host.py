"""A host that uses every feature, and prints what that changed: python -m tests.guest.host LIBRARY FOLDER"""

import asyncio
import importlib
import importlib.util
import json
import sys
import threading
from pathlib import Path
from typing import Annotated

import pydantic
import trio

from tests.guest import snapshot

HAS_MONTY = importlib.util.find_spec("pydantic_monty") is not None
# What importing these changes is their own doing.
DEPENDENCIES = [
    "trio_util",
    "exceptiongroup",
    "jsonschema_rs",
    "rich.console",
    "mcp",
    "opentelemetry.sdk.trace",
]
FEATURES = ["agent", "aio", "cli", "codemode", "compare", "journal", "mcp", "otel", "shell", "testing"]

changes = {}


class Watch:
    """Compares the process with what it was when this was made."""

    def __init__(self, loop=None):
        self._loop = loop
        self._modules = [name for name in sys.modules if name != "__main__"]
        self._before = self._take()

    def _take(self):
        of_loop = snapshot.of_loop(self._loop) if self._loop else {}
        return {**snapshot.settings(), **of_loop}, snapshot.code(self._modules)

    def look(self, moment):
        settings, code = self._take()
        # A module may gain a name as it is used, but must not have one replaced.
        kept = {name: code.get(name) for name in self._before[1]}
        changes[moment] = snapshot.differences(self._before[0], settings)
        changes[moment] |= snapshot.differences(self._before[1], kept)


async def use_everything(door, folder, watch):
    from tests.guest.isolated import double
    from trio_tools import Agent, Call, CodeMode, Context, Shell, Subagents, tool
    from trio_tools.aio import on_asyncio
    from trio_tools.journal import Journal
    from trio_tools.mcp import McpServer
    from trio_tools.otel import Metrics, Tracing
    from trio_tools.testing import ScriptedModel

    def check(numbers):
        watch.look("validating")
        return numbers

    def rows(ctx: Context, numbers: Annotated[list[int], pydantic.AfterValidator(check)]) -> dict:
        def read():
            watch.look("reading a value")
            yield from numbers

        trio.from_thread.run(ctx.run_process, ["true"])
        watch.look("in a sync tool")
        return {"rows": read()}

    def blocks(ctx: Context) -> None:
        stop = threading.Event()
        with ctx.on_cancel(stop.set):
            ctx.session.interrupt()
            stop.wait()

    @on_asyncio
    async def hangs(ctx: Context) -> None:
        task = asyncio.create_task(asyncio.sleep(0))
        watch.look("in an asyncio tool")
        await task
        ctx.session.interrupt()
        await asyncio.Event().wait()

    async def approve(call, ctx):
        if call.name == "double":
            assert await ctx.ask("May I?")

    tools = [
        rows,
        blocks,
        hangs,
        Shell(cwd=folder / "work"),
        CodeMode(hide=False, workspace=True),
        McpServer.stdio("time", sys.executable, ["-m", "mcp_server_time"]),
        Subagents([Agent("helper", ScriptedModel(["Done."]))]),
    ]
    calls = [
        Call("c1", "rows", json.dumps({"numbers": list(range(50_000))})),
        Call("c2", "shell", {"command": "echo hello"}),
        Call("c3", "execute", {"code": "await tools.time.get_current_time(timezone='UTC')"}),
        Call("c4", "task", {"agent": "helper", "prompt": "Go."}),
    ]
    statuses = set()

    def record(event):
        if event.kind == "finished":
            statuses.add(
                event.result.error.message if event.result.status == "failed" else event.result.status
            )

    options = {"journal": Journal(folder / "journal.db"), "on_event": [Tracing(), Metrics(), record]}
    async with door.open_runtime(tools, **options) as runtime, runtime.open_session() as session:
        (await door.run_agent(session, ScriptedModel([calls, "Done."]), "Go.")).unwrap()
        for name in ("blocks", "hangs"):
            assert (await session.call(name)).status == "interrupted"
        watch.look("open")

    # Apart from the shell, which could write this journal and so answer for the model.
    tools = [tool(double, isolation="process"), CodeMode()]
    async with (
        door.open_runtime(tools, before=approve, **options) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        result = await session.call("execute", {"code": "await tools.double(2)"})
        while result.questions:
            watch.look("parked")
            await runtime.answer(result.questions[0].id, True)
            [result] = await session.resume()
        assert result.unwrap() == 4

    assert statuses == {"ok", "interrupted"}, statuses


async def use_monty(door):
    from trio_tools import CodeMode

    if HAS_MONTY:
        async with (
            door.open_runtime([CodeMode(engine="monty")]) as runtime,
            runtime.open_session() as session,
        ):
            (await session.call("execute", {"code": "1"})).unwrap()


async def main(door, folder):
    watch = Watch(None if trio.lowlevel.in_trio_task() else asyncio.get_running_loop())
    await use_monty(door)  # Monty's library starts a Tokio runtime at first use, and keeps its descriptors
    held = snapshot.holdings()
    await use_everything(door, folder, watch)
    await use_monty(door)
    watch.look("closed")
    changes["closed"] |= snapshot.differences(held, snapshot.holdings())


if __name__ == "__main__":
    library, folder = sys.argv[1], Path(sys.argv[2])
    (folder / "work").mkdir()
    for name in DEPENDENCIES:
        importlib.import_module(name)
    importing = Watch()
    for name in FEATURES:
        importlib.import_module(f"trio_tools.{name}")
    importing.look("imported")
    if library == "trio":
        trio.run(main, sys.modules["trio_tools"], folder)
    else:
        importlib.import_module(library).run(main(sys.modules["trio_tools.aio"], folder))
    print(json.dumps(changes))
