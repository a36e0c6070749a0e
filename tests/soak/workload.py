"""Every kind of tool, healthy and hanging, and a random call of one."""

import asyncio
import http.client
import socket
import sys
import threading
import time
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import trio

from tests.support.processes import CAN_CONFINE
from trio_tools import Call, CodeMode, Context, Denied, Shell, tool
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

FAULTS = []
TICKETS = {}  # What has been done for each call that is under way, by its id.


async def add(a: int, b: int) -> int:
    return a + b


async def nested(ctx: Context, name: str):
    return (await ctx.call(name, timeout=0.5)).status


@tool(isolation="process")
def isolated(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def builds(ctx: Context, command: str) -> str:
    return trio.from_thread.run(ctx.run_process, ["sh", "-c", command]).stdout


def fetches(ctx: Context) -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        closing(http.client.HTTPConnection(*silent.getsockname())) as connection,
    ):
        connection.request("GET", "/")
        with ctx.on_cancel(partial(connection.sock.shutdown, socket.SHUT_RDWR)), suppress(ConnectionError):
            connection.getresponse()


def races(ctx: Context, seconds: float) -> str:
    """Leaves its block at about its deadline."""
    stopped, left = threading.Event(), threading.Event()

    def stop():
        if stopped.is_set() or left.is_set():
            FAULTS.append("a callback of on_cancel ran twice, or after its block")
        stopped.set()

    with ctx.on_cancel(stop):
        stopped.wait(seconds)
    left.set()
    return "stopped" if stopped.is_set() else "done"


def polls() -> None:
    while True:
        trio.from_thread.check_cancelled()
        time.sleep(0.1)


def waits_then_polls() -> None:
    time.sleep(2)
    polls()


async def notify(ticket: str) -> None:
    take_step(ticket, "notified")


async def refund(ticket: str) -> str:
    if "approved" not in TICKETS.get(ticket, ()):
        FAULTS.append(f"{ticket} was refunded without approval")
    take_step(ticket, "refunded")
    return "refunded"


def take_step(ticket, step):
    if ticket not in TICKETS or step in TICKETS[ticket]:
        FAULTS.append(f"{ticket} was {step} twice, or after its result")
    TICKETS.get(ticket, set()).add(step)


@tool(shield=True)
def commits() -> str:
    time.sleep(0.5)
    return "done"


@on_asyncio
async def asyncio_sleeps(seconds: float) -> float:
    await asyncio.gather(asyncio.sleep(seconds), asyncio.sleep(0))
    return seconds


@on_asyncio
async def asyncio_shields() -> str:
    return await asyncio.shield(asyncio.sleep(1.5, "done"))


@on_asyncio
async def asyncio_builds(ctx: Context) -> None:
    await ctx.run_process(["sleep", "600"])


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
    if call.name == "refund" and not await ctx.ask(call.arguments):
        raise Denied("No.")


def all_tools():
    server = Path(__file__).parents[1] / "mcp" / "sdk_server.py"
    return [
        *(add, nested, isolated, blocks_thread, dead_await, leaks_task, shields_cleanup),
        *(builds, fetches, polls, waits_then_polls, commits, asyncio_sleeps, asyncio_shields, asyncio_builds),
        *([analysis()] if CAN_CONFINE else []),
        *(converses, races, notify, refund),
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
    (20, ("races", {"seconds": 0.02}), "done"),
    (20, ("races", {"seconds": 0.2}), "done"),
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
    # A question needs a journal that the shell cannot write.
    MENU += [
        (30, ("refund", {"ticket": "TICKET"}), "refunded"),
        (20, program("await tools.notify('TICKET')\nawait tools.refund('TICKET')"), "refunded"),
        (
            10,
            program("(await asyncio.gather(tools.notify('TICKET'), tools.refund('TICKET')))[1]"),
            "refunded",
        ),
        (10, ("analyse", {"code": SAVES + "int(numpy.load(name).sum())"}), 10),
        (3, ("analyse", {"code": SAVES + "await asyncio.sleep(600)"}), None),
    ]


def random_call(rng, id):
    """A call, and the value that it must have if it is `ok`."""
    [(_, (name, arguments), value)] = rng.choices(MENU, [weight for weight, *_ in MENU])
    return new_call(id, name, arguments, rng.choice([0.02, 0.2, 1, 1, 3])), value


def new_call(id, name, arguments, timeout):
    if "TICKET" in str(arguments):
        arguments = {key: text.replace("TICKET", id) for key, text in arguments.items()}
        TICKETS[id] = set()
    return Call(id, name, arguments, timeout=timeout)
