"""Hosts for tests to kill. `forking.py` runs them."""

import dataclasses
import importlib
import os
import signal
import sqlite3
import sys
from pathlib import Path

import trio

from tests.journal import tickets, workload
from tests.journal.helpers import enter, lines
from tests.support.waiting import until
from trio_tools import Call, Context, open_runtime
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.codemode import CodeMode
from trio_tools.journal import Journal, JournalError, SessionInUseError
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
        await hang(folder, ctx.session.log)

    return [append, append_and_hang]


def say_ready(folder: Path) -> None:
    (folder / f"ready-{os.getpid()}").touch()


async def hang(folder: Path, log) -> None:
    await log.flush()
    say_ready(folder)
    await trio.sleep_forever()


async def converse(folder: Path, place, script, *tools, **options) -> None:
    async with (
        open_runtime([*make_tools(folder), *tools], journal=Journal(place), **options) as runtime,
        runtime.open_session("s") as session,
    ):
        await run_agent(session, ScriptedModel(script), "Go.")


async def in_a_tool(folder: Path, place, **options) -> None:
    calls = [
        Call("done", "append", {"line": "first"}),
        Call("running", "append_and_hang", {"line": "second"}),
        Call("queued", "append", {"line": "third"}),
    ]
    await converse(folder, place, [calls], **options)


async def with_redaction(folder: Path, place) -> None:
    async def redact(result, ctx):
        return dataclasses.replace(result, output="")

    await in_a_tool(folder, place, after=[redact])


async def with_notes(folder: Path, place) -> None:
    async def outer(ctx: Context) -> None:
        ctx.note("Resume with token hunter2.")
        await ctx.call("append", {"line": "done"})
        await ctx.call("inner")

    async def inner(ctx: Context) -> None:
        ctx.note("Its password is hunter2.")
        await hang(folder, ctx.session.log)

    await converse(
        folder, place, [[Call("a", "append", {"line": "done"}), Call("c", "outer", {})]], outer, inner
    )


async def beneath_a_tool(folder: Path, place) -> None:
    async def outer(ctx: Context) -> None:
        await ctx.call("append", {"line": "private"})
        async with ctx.open_session("side"):
            await hang(folder, ctx.session.log)

    await converse(folder, place, [Call("c", "outer", {})], outer)


async def in_a_program(folder: Path, place) -> None:
    code = 'await tools.append(line="one")\nprint("one is written")\nawait tools.append_and_hang(line="two")'
    await converse(folder, place, [Call("c", "execute", {"code": code})], CodeMode())


async def in_a_subagents_tool(folder: Path, place) -> None:
    script = [
        ["I begin with one.", Call("1", "append", {"line": "one"})],
        Call("2", "append_and_hang", {"line": "two"}),
    ]
    await _delegate(folder, place, script)


async def in_a_subagents_request(folder: Path, place) -> None:
    async def think(request) -> None:
        say_ready(folder)
        await trio.sleep_forever()

    await _delegate(folder, place, [think])


async def _delegate(folder: Path, place, script) -> None:
    task = Call("t", "task", {"agent": "helper", "prompt": "Write two lines."})
    await converse(folder, place, [task], Subagents([Agent("helper", ScriptedModel(script))]))


async def at_work(folder: Path, place) -> None:
    say_ready(folder)
    await workload.work(folder, place, rounds=100_000)


async def to_be_frozen(folder: Path, place, lease: float) -> None:
    """Once woken, it tries each way of going on, and logs how that failed."""
    sys.modules["trio_tools.journal.postgres"].LEASE = lease

    def log(line: str) -> None:
        workload.witness(folder / "log", line)

    async def outer(ctx: Context) -> None:
        async with ctx.open_session("child") as child:
            await child.call("append", {"line": "before"})
            say_ready(folder)
            await until((folder / "go").exists)
            log((await child.call("append", {"line": "in the child"})).error.kind)
        log((await ctx.call("append", {"line": "nested"})).error.kind)
        try:
            async with ctx.open_session("another child"):
                log("opened")
        except JournalError as error:
            log(type(error).__name__)

    async with (
        open_runtime([*make_tools(folder), outer], journal=Journal(place)) as runtime,
        runtime.open_session("s") as session,
    ):
        await session.call("outer")
        session.log.add_message({"from": "the frozen host"})
        log((await session.call("append", {"line": "after"})).error.kind)
    log("closed")
    await trio.sleep_forever()


async def on_a_full_disk(folder: Path, place, case: str) -> None:
    await getattr(importlib.import_module("tests.journal.test_full_disk"), case)(Path(place))


async def killed_in_the_upgrade(folder: Path, place, statement: str) -> None:
    def connect(database, connect=sqlite3.connect, **options):
        def trace(sql):
            if sql.startswith(statement) and "mode=rw" in database:
                os.kill(os.getpid(), signal.SIGKILL)

        db = connect(database, **options)
        db.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk
        db.set_trace_callback(trace)
        return db

    sqlite3.connect = connect
    await enter(place)


at_the_tickets = tickets.work


async def advancing(folder: Path, place, id: str) -> None:
    desk = tickets.Desk(folder)
    async with desk.open(place, programs=True) as runtime:
        for result in await desk.advance(runtime, id):
            desk.log(f"result {result.status.value}")


async def racing(folder: Path, place, ids: list[str]) -> None:
    """Try to resume each session at the moment when the other host does."""
    desk = tickets.Desk(folder)
    async with desk.open(place, programs=True) as runtime:
        for id in ids:
            desk.log(f"ready {id}")
            while lines(folder / "log").count(f"ready {id}") < 2:  # noqa: ASYNC110
                await trio.sleep(0.001)
            try:
                await desk.advance(runtime, id)
            except SessionInUseError:
                desk.log(f"refused {id}")
