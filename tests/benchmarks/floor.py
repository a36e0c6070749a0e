"""The least that this design could cost.

A call is a task, a nursery and a deadline, with a caller that waits under a deadline of its own. A program
adds a fresh CPython process and JSON, and both sides poll without sleeping. There is no confinement, asyncio,
validation, queue, result or limit here.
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


async def call(tasks, tool, arguments, results):
    async def run():
        with trio.move_on_after(600):
            async with trio.open_nursery():
                results.append(await tool(**arguments))
                ended.set()

    ended = trio.Event()
    tasks.start_soon(run, name="tool")
    with trio.move_on_after(600):
        await ended.wait()


async def serve(channel, source, tool):
    results = []
    send(channel, source)
    async with trio.open_nursery() as tasks:
        while (arguments := receive(channel)) is not None:
            await call(tasks, tool, arguments, results)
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
    async with trio.open_nursery() as tasks:
        for first in range(0, count, 64):
            async with trio.open_nursery() as callers:
                for n in range(first, min(first + 64, count)):
                    callers.start_soon(call, tasks, tool, {"a": n, "b": 1}, results, name="caller")
    assert len(results) == count
    return 1000 * (time.perf_counter() - started)
