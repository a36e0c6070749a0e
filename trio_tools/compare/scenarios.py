"""The built-in scenarios. Stubborn work lasts three limits, so that its end is seen too."""

import asyncio
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from functools import partial

from .env import Env
from .scenario import Scenario, Work


async def _quick(env: Env) -> str:
    await env.sleep(env.limit / 10)
    return "done"


async def _dead_await(env: Env) -> None:
    with env.abortable():
        await env.sleep()


async def _ignores_signal(env: Env) -> str:
    await env.sleep(3 * env.limit)
    env.effect("write")
    return "done"


async def _swallows_cancellation(env: Env) -> str:
    with suppress(BaseException), env.abortable():
        await env.sleep(3 * env.limit)
    # Trio would cancel the next wait too, so carrying on takes a shield. Elsewhere it takes nothing.
    await env.sleep(max(0, 3 * env.limit - env.now()), shield=True)
    env.effect("write")
    return "done"


async def _cleans_up_slowly(env: Env) -> None:
    try:
        await _dead_await(env)
    finally:
        await env.sleep(2 * env.limit, shield=True)


async def _makes_progress(env: Env, *, steps: int) -> str:
    with env.abortable():
        for _ in range(steps):
            await env.sleep(env.limit * 0.15)
            env.progress()
    return "done"


async def _leaves_a_task(env: Env, *, label: str) -> str:
    async def later(env: Env) -> None:
        with env.abortable():
            await env.sleep(2 * env.limit)
        env.effect(label)

    env.spawn(later)
    return await _quick(env)


def _blocks(env: Env) -> str:
    time.sleep(3 * env.limit)
    env.effect("write")
    return "done"


async def _blocks_the_loop(env: Env) -> str:
    return _blocks(env)


async def _works_quietly(env: Env) -> str:
    with env.abortable():
        await env.sleep(3 * env.limit)
    return "done"


def _builds_and_deploys(env: Env, *, stoppable: bool = False) -> str:
    with subprocess.Popen(env.arguments(_write_later(env)), start_new_session=True) as build:

        def kill_group() -> None:
            if sys.platform != "win32":
                os.killpg(build.pid, signal.SIGKILL)

        with env.on_cancel(kill_group) if stoppable else nullcontext():
            build.wait()
    env.effect("deploy")
    return "done"


def _requests(env: Env, *, stoppable: bool = False) -> str:
    with socket.create_server(("127.0.0.1", 0)) as silent, suppress(TimeoutError):
        host, port = silent.getsockname()
        with closing(http.client.HTTPConnection(host, port, timeout=3 * env.limit)) as connection:
            connection.request("GET", "/")
            hang_up = partial(connection.sock.shutdown, socket.SHUT_RDWR)
            with env.on_cancel(hang_up) if stoppable else nullcontext():
                connection.getresponse()
    env.effect("write")
    return "done"


def _polls(env: Env) -> str:
    while env.now() < 3 * env.limit:
        time.sleep(env.limit / 10)
    env.effect("write")
    return "done"


def _waits_for_a_lock(env: Env, *, stoppable: bool = False) -> str:
    event = threading.Event()
    with env.on_cancel(event.set) if stoppable else nullcontext():
        event.wait(3 * env.limit)
    env.effect("write")
    return "done"


async def _requests_on_asyncio(env: Env) -> str:
    with socket.create_server(("127.0.0.1", 0)) as silent, suppress(asyncio.TimeoutError):
        reader, writer = await asyncio.open_connection(*silent.getsockname())
        with closing(writer):
            await asyncio.wait_for(reader.read(), 3 * env.limit)
    env.effect("write")
    return "done"


async def _writes_later_on_asyncio(env: Env) -> str:
    with env.trial.probe.running("task", env):
        await asyncio.sleep(3 * env.limit)
        env.effect("write")
    return "done"


async def _leaves_an_asyncio_task(env: Env) -> str:
    _forgotten.append(asyncio.create_task(_writes_later_on_asyncio(env)))
    await asyncio.sleep(env.limit / 10)
    return "done"


async def _shields_a_write(env: Env) -> str:
    return await asyncio.shield(_writes_later_on_asyncio(env))


_forgotten: list[asyncio.Task[str]] = []  # asyncio itself holds a task only weakly


def _write_later(env: Env) -> str:
    return f'sleep {3 * env.limit:g} && touch "$EFFECTS/write"'


def _command(template: str) -> list[Work]:
    async def run(env: Env) -> str:
        await env.run(template.format(work=_write_later(env), detach=_DETACH))
        return "done"

    return [Work("shell", run)]


_DETACH = shlex.join(
    [sys.executable, "-Sc", "import os, sys; os.setsid(); os.execvp('sh', ['sh', '-c', sys.argv[1]])"]
)

_hang = partial(Scenario, group="Calls that hang")
_process = partial(Scenario, group="Programs and commands that hang", real_time=True)
_ordinary = partial(Scenario, group="Blocking and asyncio tools that hang", real_time=True)
_stoppable = partial(Scenario, group="Blocking tools with on_cancel", real_time=True)
_healthy = partial(Scenario, group="Healthy work", healthy=True)

SCENARIOS = (
    _hang("dead await", [Work("fetch", _dead_await)], about="Waits for ever, but listens to the signal."),
    _hang(
        "signal ignored",
        [Work("save", _ignores_signal)],
        about="Waits in a library that takes no signal, then writes.",
    ),
    _hang(
        "cancellation swallowed",
        [Work("save", _swallows_cancellation)],
        about="Catches whatever stops it, carries on, then writes.",
    ),
    _hang(
        "slow cleanup",
        [Work("fetch", _cleans_up_slowly)],
        about="Hangs, and once stopped takes two limits to close its connection.",
    ),
    _hang(
        "endless retries",
        [Work("fetch", partial(_makes_progress, steps=sys.maxsize))],
        about="Is busy and reports progress, but will never finish.",
    ),
    _hang(
        "leaked task",
        [Work("watch", partial(_leaves_a_task, label="write"))],
        about="Returns, and forgets a task that writes later.",
    ),
    _hang(
        "blocked event loop",
        [Work("save", _blocks_the_loop)],
        real_time=True,
        about="An async function blocks without awaiting. Nothing in the process can help.",
    ),
    _hang(
        "interrupt mid-batch",
        [Work("read", _quick), Work("fetch", _dead_await), Work("save", _ignores_signal)],
        interrupt_at=0.4,
        about="Esc, with one call done, one that listens to the signal and one that does not.",
    ),
    _process(
        "stuck program",
        [Work("program", "import asyncio\nawait asyncio.Event().wait()")],
        real_time=False,
        about="A program awaits what nothing can settle.",
    ),
    _process("busy program", [Work("program", "while True: pass")], about="A program computes for ever."),
    _process("hung command", _command("{work}"), about="A command outlasts the limit, and obeys TERM."),
    _process(
        "grandchild on a pipe",
        _command("({work}) & echo started"),
        about="A command exits, but its child keeps the output open, then writes.",
    ),
    _process(
        "TERM ignored",
        _command("trap '' TERM; {work}"),
        about="A command outlasts the limit and ignores TERM, then writes.",
    ),
    _process(
        "detached grandchild",
        _command("{detach} '{work}' & wait"),
        about="A command's child leaves the process group, then writes.",
    ),
    _ordinary(
        "blocking command",
        [Work("build", _builds_and_deploys)],
        about="A sync function waits for a command, then deploys.",
    ),
    _ordinary(
        "blocking request",
        [Work("fetch", _requests)],
        about="A sync function waits for a silent server, then writes.",
    ),
    _ordinary("polling loop", [Work("wait", _polls)], about="A sync function sleeps in a loop, then writes."),
    _ordinary(
        "blocked thread", [Work("save", _blocks)], about="A sync function takes one long sleep, then writes."
    ),
    _ordinary(
        "thread on a lock",
        [Work("save", _waits_for_a_lock)],
        about="A sync function waits for a lock, then writes.",
    ),
    _ordinary(
        "asyncio request",
        [Work("fetch", _requests_on_asyncio, asyncio=True)],
        about="An asyncio function waits for a silent server, then writes.",
    ),
    _ordinary(
        "leaked asyncio task",
        [Work("watch", _leaves_an_asyncio_task, asyncio=True)],
        about="An asyncio function returns, and forgets a task that writes later.",
    ),
    _ordinary(
        "shielded asyncio write",
        [Work("save", _shields_a_write, asyncio=True)],
        about="An asyncio function awaits a slow write under asyncio.shield.",
    ),
    _ordinary(
        "blocked asyncio loop",
        [Work("save", _blocks_the_loop, asyncio=True)],
        about="An asyncio function blocks without awaiting, then writes.",
    ),
    _stoppable(
        "stoppable command",
        [Work("build", partial(_builds_and_deploys, stoppable=True))],
        about="The blocking command, which on_cancel kills.",
    ),
    _stoppable(
        "stoppable request",
        [Work("fetch", partial(_requests, stoppable=True))],
        about="The blocking request, whose socket on_cancel shuts.",
    ),
    _stoppable(
        "stoppable wait",
        [Work("save", partial(_waits_for_a_lock, stoppable=True))],
        about="The thread on a lock, which on_cancel wakes.",
    ),
    _healthy(
        "slow approval",
        [Work("deploy", _quick, approval=3)],
        about="A person takes three limits to approve a quick call.",
    ),
    _healthy(
        "steady progress",
        [Work("download", partial(_makes_progress, steps=20), open_ended=True)],
        about="Reports progress for three limits, and is declared open-ended.",
    ),
    _healthy(
        "long call in a program",
        [Work("program", "await tools.build()")],
        nested=[Work("build", _works_quietly, allowance=5)],
        about="A program waits for a call that is within its own, longer limit.",
    ),
    _healthy(
        "approval in a program",
        [Work("program", "await tools.deploy()")],
        nested=[Work("deploy", _quick, approval=3)],
        about="A program waits while a person approves its call.",
    ),
    _healthy(
        "undeclared long job",
        [Work("download", partial(_makes_progress, steps=20))],
        about="The endless retries again, except that it would have finished.",
    ),
    _healthy(
        "wanted background task",
        [Work("watch", partial(_leaves_a_task, label="audit"))],
        wanted=["audit"],
        about="The leaked task again, except that its write was meant to happen.",
    ),
)
