"""One JSON message a line: to a local server's process tree, and to the gateway's client.

The SDK's own stdio transport does not notice a server's death while a child holds its
stdout, and leaves the server running if the host is killed.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from mcp import types
from mcp.shared.message import SessionMessage

from ..processes import ProcessTree, describe_exit, open_process_tree
from ..scopes import real_time
from .transport import MAX_MESSAGE_BYTES, Json, Outbox, Wire

logger = logging.getLogger("trio_tools.mcp")

_STDERR_TAIL = 2000
_DRAIN = 0.25  # seconds to read what a dead server wrote, when a child keeps its pipes open
_EXIT_AFTER_HANG_UP = 1.0
_NUDGE_INTERVAL = 1.0
_NUDGE = b'{"jsonrpc":"2.0","method":"notifications/trio_tools/waiting"}\n'


class StdioTransport:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str | None],
        cwd: str | os.PathLike[str] | None,
        handshake_first: bool,
    ) -> None:
        self.handshake_first = handshake_first
        self._has_spoken = self._has_complied = False
        self._name = name
        self._env = env
        self._open_tree = partial(open_process_tree, command, cwd=cwd, stdin=subprocess.PIPE)
        self.secrets = [*command[1:], *filter(None, env.values())]
        self._stderr = b""
        self._leaving = trio.Event()
        self._stdout_ended = trio.Event()
        self._stderr_ended = trio.Event()

    @asynccontextmanager
    async def open(self, lost: Callable[[str], None], inherited: Mapping[str, str]) -> AsyncIterator[Wire]:
        self.secrets += [value for value in inherited.values() if not os.path.isabs(value)]
        inbox, incoming = trio.open_memory_channel[SessionMessage](0)
        async with self._open_tree(env={**inherited, **self._env}) as tree:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._read_stdout, tree, inbox, lost)
                    nursery.start_soon(self._read_stderr, tree)
                    nursery.start_soon(self._notice_exit, tree)
                    nursery.start_soon(self._report_loss, tree, lost)
                    if not self.handshake_first:
                        nursery.start_soon(self._nudge, tree)
                    yield Wire(incoming, partial(self._send, tree))
                    # The protocol's way to ask a server to exit. The connection bounds the wait.
                    tree.stdin.close()
                    await tree.wait()
                    nursery.cancel_scope.cancel()
            finally:
                await tree.end()
                for survivor in tree.survivors:
                    logger.warning("MCP server %r left %s running", self._name, survivor)

    @property
    def may_be_older(self) -> bool:
        # Some exit on any request before `initialize`, as those on version 1.6 of the Python SDK do.
        return self._leaving.is_set() and not self._has_complied

    def clues(self, *, private: bool) -> str:
        tail = self._stderr.decode(errors="replace").strip() if private else ""
        if len(self._stderr) == _STDERR_TAIL:
            tail = tail.split(maxsplit=1)[-1] if tail else ""  # half of a key could not be masked
        return tail and f"Its stderr ended with:\n{tail}"

    async def _send(self, tree: ProcessTree, item: SessionMessage) -> None:
        try:
            await tree.stdin.send_all(encode(item))
        except trio.BrokenResourceError:
            self._leaving.set()

    async def _read_stdout(
        self, tree: ProcessTree, inbox: trio.MemorySendChannel[SessionMessage], lost: Callable[[str], None]
    ) -> None:
        messages = _Messages(tree.stdout)
        try:
            while True:
                message = await messages.receive()
                self._has_spoken = True
                self._has_complied |= isinstance(message, types.JSONRPCResponse)
                # Read on after the session has closed, or a server that is still writing cannot exit.
                with suppress(trio.BrokenResourceError):
                    await inbox.send(SessionMessage(message))
        except trio.EndOfChannel:
            self._stdout_ended.set()
            self._leaving.set()
        except OverflowError:
            lost(f"sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB")

    async def _nudge(self, tree: ProcessTree) -> None:
        """A Python server that the version probe has crashed cannot exit until it has read one more line."""
        await trio.sleep(_NUDGE_INTERVAL)
        with suppress(OSError):
            while not self._has_spoken:
                os.write(tree.stdin.fileno(), _NUDGE)  # so short that it never lands inside a message
                await trio.sleep(_NUDGE_INTERVAL)

    async def _read_stderr(self, tree: ProcessTree) -> None:
        async for chunk in tree.stderr:
            self._stderr = (self._stderr + chunk)[-_STDERR_TAIL:]
            logger.debug("MCP server %r: %s", self._name, chunk.decode(errors="replace").rstrip())
        self._stderr_ended.set()

    async def _notice_exit(self, tree: ProcessTree) -> None:
        await tree.wait()
        self._leaving.set()

    async def _report_loss(self, tree: ProcessTree, lost: Callable[[str], None]) -> None:
        await self._leaving.wait()
        with real_time():
            with trio.move_on_after(_EXIT_AFTER_HANG_UP):
                await tree.wait()
            with trio.move_on_after(_DRAIN):
                await self._stdout_ended.wait()
                await self._stderr_ended.wait()
        lost("closed its stdin or stdout" if tree.returncode is None else describe_exit(tree.returncode))


@asynccontextmanager
async def open_client_wire(stdin: int, stdout: int, outbox: Outbox) -> AsyncIterator[tuple[Json, Wire]]:
    """Wait for the client's first request, and give its parameters too."""

    async def send(item: SessionMessage) -> None:
        await writing.send_all(encode(item))

    # The SDK's own streams hop through a thread for each line, and take over the standard descriptors.
    async with _Pipe(os.dup(stdin)) as reading, _Pipe(os.dup(stdout)) as writing:
        messages = _ClientMessages(reading, outbox)
        yield await messages.peek_opening(), Wire(messages, send)


class _ClientMessages(trio.abc.ReceiveChannel[SessionMessage]):
    def __init__(self, stream: trio.abc.ReceiveStream, outbox: Outbox) -> None:
        self._messages = _Messages(stream)
        self._outbox = outbox
        self._opening: SessionMessage | None = None

    async def peek_opening(self) -> Json:
        async for item in self:
            if isinstance(item.message, types.JSONRPCRequest):
                self._opening = item
                return item.message.params or {}
        return {}

    async def receive(self) -> SessionMessage:
        if self._opening is not None:
            opening = self._opening
            self._opening = None
            return opening
        await self._outbox.wait_for_room()  # a client that does not read is not read either
        try:
            return SessionMessage(await self._messages.receive())
        except OverflowError:
            logger.error("The client sent a message that is too large.")
            raise trio.EndOfChannel from None

    async def aclose(self) -> None:
        pass


if sys.platform == "win32":

    class _Pipe(trio.abc.Stream):
        """Windows cannot wait on a pipe that it was handed, except in a thread."""

        def __init__(self, descriptor: int) -> None:
            self._file = open(descriptor, "rb+", buffering=0)  # noqa: SIM115

        async def receive_some(self, max_bytes: int | None = None) -> bytes:
            return await trio.to_thread.run_sync(self._file.read, max_bytes or 2**16, abandon_on_cancel=True)

        async def send_all(self, data: bytes | bytearray | memoryview) -> None:
            try:
                await trio.to_thread.run_sync(self._file.write, data, abandon_on_cancel=True)
            except OSError as error:
                raise trio.BrokenResourceError from error

        async def wait_send_all_might_not_block(self) -> None:
            await trio.lowlevel.checkpoint()

        async def aclose(self) -> None:
            await trio.lowlevel.checkpoint()  # closing would wait for a thread that still reads
else:
    _Pipe = trio.lowlevel.FdStream


class _Messages:
    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream = stream
        self._unread = bytearray()

    async def receive(self) -> types.JSONRPCMessage:
        """The next message. Raises `trio.EndOfChannel`, or `OverflowError` at a line that is too long."""
        if self._unread:  # so that a burst is taken no faster than it is worked on
            await trio.lowlevel.checkpoint()
        searched = 0
        while True:
            end = self._unread.find(b"\n", searched)
            if end >= 0:
                message = parse(self._unread[:end])
                del self._unread[: end + 1]
                searched = 0
                if message is not None:
                    return message
            elif len(self._unread) > MAX_MESSAGE_BYTES:
                raise OverflowError
            elif chunk := await self._stream.receive_some():
                searched = len(self._unread)
                self._unread += chunk
            else:
                raise trio.EndOfChannel


def encode(item: SessionMessage) -> bytes:
    try:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
    except ValueError:  # half of a surrogate pair, which a JavaScript peer may send and can read back
        line = json.dumps(item.message.model_dump(by_alias=True, exclude_unset=True))
    return f"{line}\n".encode()


def parse(line: bytearray) -> types.JSONRPCMessage | None:
    """The message in a line, if any. Servers print banners and logs to stdout, though they must not."""
    try:
        fields = json.loads(line[line.index(b"{") :].decode(errors="replace"))
    except (ValueError, RecursionError):
        fields = {}
    if "jsonrpc" not in fields:
        logger.debug("not an MCP message: %r", bytes(line[:200]))
        return None
    try:
        return types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
    except ValueError:
        if type(fields.get("id")) not in (int, str):
            return None
        # Somebody waits for an answer with this id, and should get an error.
        if "method" in fields:
            return types.JSONRPCRequest(jsonrpc="2.0", id=fields["id"], method="malformed request")
        error = types.ErrorData(code=types.PARSE_ERROR, message="The server's reply is not valid JSON-RPC")
        return types.JSONRPCError(jsonrpc="2.0", id=fields["id"], error=error)
