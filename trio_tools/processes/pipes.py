"""The host's end of a pipe to a process, and reading it as text."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeAlias

import trio

from ..scopes import open_plain_nursery

if sys.platform == "win32":
    Pipe: TypeAlias = Any  # `open_launcher` refuses first.
else:
    Pipe: TypeAlias = trio.lowlevel.FdStream

_LARGEST_PIPE = 1024 * 1024


def open_pipe(*, sending: bool) -> tuple[Pipe, int]:
    """Make a pipe: our end, and the descriptor for the child."""
    reader, writer = os.pipe()
    return (Pipe(writer), reader) if sending else (Pipe(reader), writer)


async def feed(pipe: Pipe, data: bytes) -> None:
    """Send `data`, then close the pipe. Cancelling leaves it open."""
    with suppress(trio.BrokenResourceError):  # A command need not read all of its input.
        await pipe.send_all(data)
    pipe.close()


async def _relay(pipe: Pipe, write: Callable[[str], object], scope: trio.CancelScope) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(data: bytes | bytearray) -> None:
        if text := decoder.decode(data, final=not data):
            write(text)

    with scope, suppress(trio.BrokenResourceError):  # That is how a terminal ends.
        async for data in pipe:
            pass_on(data)
    # What was written is kept, without waiting for writers that go on.
    room = _LARGEST_PIPE
    with suppress(OSError):
        while room and (data := os.read(pipe.fileno(), room)):
            room -= len(data)
            pass_on(data)
    pass_on(b"")


@asynccontextmanager
async def relay_text(writers: Mapping[Pipe, Callable[[str], object]]) -> AsyncIterator[trio.Nursery]:
    """Pass what each pipe yields to its writer, as valid text, for as long as the block lasts.

    Reading goes on while a cancelled block unwinds. Leaving passes on all that was written before,
    and never waits for the end of a pipe. Tasks started in the nursery are then cancelled.
    """
    async with open_plain_nursery() as nursery:
        with ExitStack() as cancels:
            cancels.callback(nursery.cancel_scope.cancel)
            for pipe, write in writers.items():
                scope = trio.CancelScope(shield=True)
                cancels.callback(scope.cancel)
                nursery.start_soon(_relay, pipe, write, scope)
            yield nursery
