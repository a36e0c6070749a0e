"""The host's side of one worker process."""

from __future__ import annotations

import pickle
import socket
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from . import worker
from .environment import INTERPRETER_VARIABLES, inherit
from .launch import Launcher
from .pipes import relay_text
from .tree import ProcessTree, open_process_tree

_CHUNK = 256 * 1024
_HOST_STDERR = 2


class Answer(NamedTuple):
    outcome: str  # returned, raised, unloadable or unpicklable
    body: bytes  # the value or error, for `unpack_reply`
    traceback: str
    left_running: bool
    reusable: bool


class Worker:
    """A Python process that answers requests made by `pack_call`."""

    def __init__(self, tree: ProcessTree, channel: trio.SocketStream) -> None:
        self.tree = tree
        self._channel = channel

    async def ask(self, request: bytes, write: Callable[[str], object]) -> Answer | None:
        """Send a request, passing prints to `write`. None if the worker died. Cancelling kills it."""
        answer = None
        async with relay_text({self.tree.stdout: write}) as nursery:
            nursery.start_soon(self._hang_up_on_exit)
            try:
                with suppress(trio.BrokenResourceError):
                    await self._channel.send_all(worker.frame(request))
                    size = int.from_bytes(await self._receive(worker.LENGTH_SIZE), "big")
                    answer = Answer(*pickle.loads(await self._receive(size)))
                if answer is None:
                    await self.tree.wait()  # Its own exit code says more than our signal would.
            finally:
                if answer is None:
                    await self.tree.end()
        return answer

    async def retire(self, patience: float) -> None:
        """Let it exit by itself, flushing its files, then end what is left. Cannot be cancelled."""
        self._hang_up()
        with trio.move_on_after(patience, shield=True):
            await self.tree.wait()
        await self.tree.end()

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := await self._channel.receive_some(min(size - len(data), _CHUNK))):
                raise trio.BrokenResourceError
            data += chunk
        return data

    async def _hang_up_on_exit(self) -> None:
        await self.tree.wait()
        self._hang_up()  # A fork of the worker may hold the other end open.

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)


@asynccontextmanager
async def open_worker(*, launcher: Launcher, grace: float, env: Mapping[str, str]) -> AsyncIterator[Worker]:
    """Start a worker. Leaving the block ends it, as `open_process_tree` does."""
    ours, theirs = socket.socketpair()
    with trio.socket.from_stdlib_socket(ours) as channel, theirs:
        async with open_process_tree(
            [sys.executable, "-u", worker.__file__],
            env={**inherit(INTERPRETER_VARIABLES), "PYTHONIOENCODING": "utf-8:backslashreplace", **env},
            stdin=theirs.fileno(),
            stderr=_HOST_STDERR,
            grace=grace,
            launcher=launcher,
        ) as tree:
            theirs.close()
            yield Worker(tree, trio.SocketStream(channel))
