"""The host's end of a pipe to a process, and reading it as text."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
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


class _Relay:
    def __init__(self, pipe: Pipe, write: Callable[[str], object]) -> None:
        self._pipe = pipe
        self._write = write
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_eof = False
        self.scope = trio.CancelScope(shield=True)

    async def run(self) -> None:
        with self.scope, suppress(trio.BrokenResourceError):  # That is how a terminal ends.
            while not self._at_eof:
                self._pass_on(await self._pipe.receive_some())
        if not self._at_eof:
            # What was written is kept, without waiting for writers that go on.
            room = _LARGEST_PIPE
            with suppress(OSError):
                while room and (data := os.read(self._pipe.fileno(), room)):
                    room -= len(data)
                    self._pass_on(data)
            self._pass_on(b"")

    def _pass_on(self, data: bytes) -> None:
        self._at_eof = not data
        if text := self._decoder.decode(data, final=self._at_eof):
            self._write(text)


@asynccontextmanager
async def relay_text(writers: Mapping[Pipe, Callable[[str], object]]) -> AsyncIterator[trio.Nursery]:
    """Pass what each pipe yields to its writer, as valid text, for as long as the block lasts.

    Reading goes on while a cancelled block unwinds. Leaving passes on all that was written before,
    and never waits for the end of a pipe. Tasks started in the nursery are then cancelled.
    """
    relays = [_Relay(pipe, write) for pipe, write in writers.items()]
    async with open_plain_nursery() as nursery:
        for relay in relays:
            nursery.start_soon(relay.run)
        try:
            yield nursery
        finally:
            for relay in relays:
                relay.scope.cancel()
            nursery.cancel_scope.cancel()
