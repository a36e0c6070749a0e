"""The least that this design could cost: a fresh CPython process, JSON, and a Trio task and scope per call.

There is no confinement, asyncio, validation, result or limit here, and both sides poll without sleeping.
"""

import ast
import gc
import json
import os
import socket
import time
import types

import trio


def receive(channel):
    while True:
        try:
            return json.loads(channel.recv(65536, socket.MSG_DONTWAIT))
        except BlockingIOError:
            os.sched_yield()


def send(channel, message):
    channel.send(json.dumps(message).encode())


def run_program(source, add):
    code = compile(source, "program", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for _ in eval(code, {"tools": types.SimpleNamespace(add=add)}).__await__():
        raise AssertionError("nothing here suspends")


def worker(channel):
    async def add(**arguments):
        send(channel, arguments)
        return receive(channel)

    run_program(json.loads(channel.recv(65536)), add)  # a rehearsal, as a warm spare has had
    send(channel, None)
    run_program(json.loads(channel.recv(65536)), add)
    send(channel, None)


async def call(tool, arguments, caller, results):
    with trio.move_on_after(600):
        results.append(await tool(**arguments))
    if caller is not None:
        trio.lowlevel.reschedule(caller)


async def serve(channel, source, tool):
    results = []
    send(channel, source)
    async with trio.open_nursery() as nursery:
        while (arguments := receive(channel)) is not None:
            nursery.start_soon(call, tool, arguments, trio.lowlevel.current_task(), results, name="call")
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
            send(channel, results[-1])
    return results[-1]


def time_program(source, tool, value, rest):
    """Milliseconds for a program of sequential calls."""

    async def timed():
        await serve(ours, "await tools.add(a=1, b=1)", tool)
        await trio.sleep(rest)
        started = time.perf_counter()
        assert await serve(ours, source, tool) == value
        return 1000 * (time.perf_counter() - started)

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        gc.freeze()
        worker(theirs)
        os._exit(0)
    with ours, theirs:
        milliseconds = trio.run(timed)
    os.waitpid(pid, 0)
    return milliseconds


async def time_tasks(tool, count):
    """Milliseconds for the host's tasks and scopes alone, 64 at a time, with no program at all."""
    results = []
    started = time.perf_counter()
    for first in range(0, count, 64):
        async with trio.open_nursery() as nursery:
            for n in range(first, min(first + 64, count)):
                nursery.start_soon(call, tool, {"a": n, "b": 1}, None, results, name="call")
    assert len(results) == count
    return 1000 * (time.perf_counter() - started)
