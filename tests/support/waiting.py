"""Waiting for what another process or thread does, which sets no event of ours.

Each wait is in real time, and its limit only keeps a failing test from hanging.
"""

import asyncio
import time

import trio

from trio_tools.scopes import real_time

TIMEOUT = 60
INTERVAL = 0.01


def _pauses(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        yield INTERVAL


async def until(condition):
    """Poll on Trio, under a virtual clock too, or on asyncio."""
    if trio.lowlevel.in_trio_task():
        with real_time():
            for pause in _pauses(condition):
                await trio.sleep(pause)
    else:
        for pause in _pauses(condition):
            await asyncio.sleep(pause)


def block_until(condition):
    for pause in _pauses(condition):
        time.sleep(pause)


async def read_until(stream, ending):
    data = b""
    with trio.fail_after(TIMEOUT):
        while not data.endswith(ending):
            chunk = await stream.receive_some()
            assert chunk, f"the stream ended after {data!r}"
            data += chunk
    return data
