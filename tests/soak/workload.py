"""Every kind of tool, healthy and hanging, and a random call of one."""

import sys
import time
from pathlib import Path

import trio

from trio_tools import Call, CodeMode, Context, Shell, tool
from trio_tools.agent import Agent, Subagents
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


def delegate(request):
    if len(request.messages) > 1:
        return "done"
    return [Call("a", "add", {"a": 1, "b": 2}), Call("b", "dead_await", timeout=0.3)]


async def approve(call, ctx):
    if call.name == "shell" and ctx.parent_id is None:
        with ctx.paused():
            await trio.sleep(0.05)


def all_tools():
    server = Path(__file__).parents[1] / "mcp" / "sdk_server.py"
    return [
        *(add, nested, isolated, blocks_thread, dead_await, leaks_task, shields_cleanup),
        Shell(),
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
    (10, ("isolated", {"seconds": 0}), 0),
    (1, ("isolated", {"seconds": 600}), None),
    (40, ("shell", {"command": "echo hi"}), {"output": "hi\n", "exit_code": 0, "job": None}),
    (10, ("shell", {"command": "(trap '' TERM; setsid sleep 600) & wait $!"}), None),
    (5, ("shell", {"command": "sleep 600", "background": True}), ANY),
    (40, program("sum(await asyncio.gather(*(tools.add(n, n) for n in range(5))))"), 20),
    (10, program("await tools.sample.add(1, 2) + (await tools.shell('true'))['exit_code']"), 3),
    (10, program("await asyncio.Event().wait()"), None),
    (10, program("await tools.dead_await()"), None),
    (2, program("while True: pass"), None),
    (40, ("sample.add", {"a": 1, "b": 2}), 3),
    (5, ("sample.wait", {"key": "k"}), None),
    (20, ("task", {"agent": "helper", "prompt": "go"}), "done"),
]


def random_call(rng, id):
    """A call, and the value that it must have if it is `ok`."""
    [(_, (name, arguments), value)] = rng.choices(MENU, [weight for weight, *_ in MENU])
    return Call(id, name, arguments, timeout=rng.choice([0.02, 0.2, 1, 1, 3])), value
