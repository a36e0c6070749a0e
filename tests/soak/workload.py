"""Every kind of tool, healthy and hanging, and a random call of one."""

import asyncio
import http.client
import socket
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import trio

from tests.support.processes import CAN_CONFINE
from trio_tools import Call, CodeMode, Context, Shell, tool
from trio_tools.agent import Agent, Subagents
from trio_tools.aio import on_asyncio
from trio_tools.mcp import McpServer
from trio_tools.testing import (
    ScriptedModel,
    blocks_thread,
    dead_await,
    leaks_task,
    shields_cleanup,
)


async def add(a: int, b: int) -> int:
    return a + b


async def nested(ctx: Context, name: str):
    return (await ctx.call(name, timeout=0.5)).status


@tool(isolation="process")
def isolated(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def builds(command: str) -> str:
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


def fetches() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        closing(http.client.HTTPConnection(*silent.getsockname())) as connection,
    ):
        connection.request("GET", "/")
        connection.getresponse()


def polls() -> None:
    while True:
        time.sleep(0.1)


def waits_then_polls() -> None:
    threading.Event().wait(2)
    polls()


@tool(shield=True)
def commits() -> str:
    time.sleep(0.5)
    return "done"


@on_asyncio
async def asyncio_sleeps(seconds: float) -> float:
    forgotten = asyncio.create_task(asyncio.sleep(600))  # noqa: F841, RUF006
    return await asyncio.sleep(seconds, seconds)


@on_asyncio
async def asyncio_shields() -> str:
    return await asyncio.shield(asyncio.sleep(1.5, "done"))


@on_asyncio
async def asyncio_builds() -> None:
    child = await asyncio.create_subprocess_exec("sleep", "600")
    raise OSError(await child.wait())


async def converses(ctx: Context) -> bool:
    job = (
        await ctx.call("shell", {"command": "read n; echo $((n * 6))", "background": True, "tty": True})
    ).unwrap()
    reply = await ctx.call("shell_job", {"job": job["job"], "action": "send", "input": "7", "until": "42"})
    assert "42" in reply.unwrap()["output"]
    return True


@asynccontextmanager
async def analysis():
    """A second code mode, under another name."""
    async with CodeMode([], packages=["numpy"], workspace=True) as tools:
        yield [each.replace(name="analyse") for each in tools]


def delegate(request):
    if len(request.messages) > 1:
        return "done"
    return [Call("a", "add", {"a": 1, "b": 2}), Call("b", "nested", {"name": "dead_await"})]


async def approve(call, ctx):
    if call.name == "shell" and ctx.parent_id is None:
        with ctx.paused():
            await trio.sleep(0.05)


def all_tools():
    server = Path(__file__).parents[1] / "mcp" / "sdk_server.py"
    return [
        *(add, nested, isolated, blocks_thread, dead_await, leaks_task, shields_cleanup),
        *(builds, fetches, polls, waits_then_polls, commits, asyncio_sleeps, asyncio_shields, asyncio_builds),
        *([analysis()] if CAN_CONFINE else []),
        converses,
        Shell(confine=CAN_CONFINE),
        CodeMode(compute_time=0.2),
        McpServer.stdio("sample", sys.executable, [server, "stdio"]),
        Subagents([Agent("helper", ForgetfulModel(delegate))]),
    ]


class ForgetfulModel(ScriptedModel):
    async def respond(self, request):
        self.requests.clear()
        return await super().respond(request)


def program(code):
    return "execute", {"code": code}


ANY = object()
# Weight, tool and arguments, and the value that an `ok` result must have. Those with none never end well.
MENU = [
    (300, ("add", {"a": 1, "b": 2}), 3),
    (20, ("add", '{"a":'), None),
    (40, ("dead_await", None), None),
    (20, ("shields_cleanup", {"seconds": 2}), None),
    (20, ("leaks_task", None), "done"),
    (20, ("nested", {"name": "dead_await"}), "timeout"),
    (30, ("blocks_thread", {"seconds": 0.5}), "done"),
    (10, ("builds", {"command": "echo hi"}), "hi\n"),
    (10, ("builds", {"command": "sleep 600 | cat && false"}), None),
    (10, ("fetches", None), None),
    (10, ("polls", None), None),
    (5, ("waits_then_polls", None), None),
    (5, ("commits", None), "done"),
    (40, ("asyncio_sleeps", {"seconds": 0}), 0),
    (20, ("asyncio_sleeps", {"seconds": 600}), None),
    (5, ("asyncio_shields", None), "done"),
    (5, ("asyncio_builds", None), None),
    (10, ("isolated", {"seconds": 0}), 0),
    (1, ("isolated", {"seconds": 600}), None),
    (40, ("shell", {"command": "echo hi"}), {"output": "hi\n", "exit_code": 0, "job": None}),
    (10, ("shell", {"command": "(trap '' TERM; setsid sleep 600) & wait $!"}), None),
    (5, ("shell", {"command": "sleep 600", "background": True}), ANY),
    (5, ("shell", {"command": "cat", "background": True, "tty": True}), ANY),
    (10, ("converses", None), True),
    (40, program("sum(await asyncio.gather(*(tools.add(n, n) for n in range(5))))"), 20),
    (10, program("await tools.sample.add(1, 2) + (await tools.shell('true'))['exit_code']"), 3),
    (10, program("await asyncio.Event().wait()"), None),
    (10, program("await tools.dead_await()"), None),
    (2, program("while True: pass"), None),
    (40, ("sample.add", {"a": 1, "b": 2}), 3),
    (5, ("sample.wait", {"key": "k"}), None),
    (20, ("task", {"agent": "helper", "prompt": "go"}), "done"),
]
if CAN_CONFINE:
    SAVES = "import numpy, os\nname = f'{os.urandom(8).hex()}.npy'\nnumpy.save(name, numpy.arange(5))\n"
    MENU += [
        (10, ("analyse", {"code": SAVES + "int(numpy.load(name).sum())"}), 10),
        (3, ("analyse", {"code": SAVES + "await asyncio.sleep(600)"}), None),
    ]


def random_call(rng, id):
    """A call, and the value that it must have if it is `ok`."""
    [(_, (name, arguments), value)] = rng.choices(MENU, [weight for weight, *_ in MENU])
    return Call(id, name, arguments, timeout=rng.choice([0.02, 0.2, 1, 1, 3])), value
