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
from trio_util import wait_any

from ..processes import ProcessTree, describe_exit, open_process_tree
from ..scopes import real_time
from .transport import MAX_MESSAGE_BYTES, Inbox, Json, Outbox, Send, Wire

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
        async with self._open_tree(env={**inherited, **self._env}) as tree:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._read_stderr, tree)
                    nursery.start_soon(self._report_loss, tree, lost)
                    if not self.handshake_first:
                        nursery.start_soon(self._nudge, tree)
                    yield partial(self._receive, _Messages(tree.stdout), lost), partial(self._send, tree)
                    nursery.start_soon(_discard, tree.stdout)  # or a server that is writing cannot exit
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

    def diagnostics(self, *, private: bool) -> str:
        tail = self._stderr.decode(errors="replace").strip()
        if not (private and tail):
            return ""
        if len(self._stderr) == _STDERR_TAIL:
            tail = tail.split(maxsplit=1)[-1]  # half of a key could not be masked
        return f"Its stderr ended with:\n{tail}"

    async def _send(self, tree: ProcessTree, item: SessionMessage) -> None:
        try:
            await tree.stdin.send_all(_encode(item))
        except trio.BrokenResourceError:
            self._leaving.set()

    async def _receive(self, messages: _Messages, lost: Callable[[str], None]) -> SessionMessage:
        try:
            item = await messages.receive()
        except OverflowError:
            lost(f"sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB")
            await trio.sleep_forever()
        except trio.EndOfChannel:
            self._stdout_ended.set()
            self._leaving.set()
            await trio.sleep_forever()  # or the SDK would fail the calls before the reason is known
        self._has_spoken = True
        self._has_complied |= isinstance(item.message, types.JSONRPCResponse)
        return item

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

    async def _report_loss(self, tree: ProcessTree, lost: Callable[[str], None]) -> None:
        await wait_any(tree.wait, self._leaving.wait)
        self._leaving.set()
        with real_time():
            with trio.move_on_after(_EXIT_AFTER_HANG_UP):
                await tree.wait()
            with trio.move_on_after(_DRAIN):
                await self._stdout_ended.wait()
                await self._stderr_ended.wait()
        lost("closed its stdin or stdout" if tree.returncode is None else describe_exit(tree.returncode))


async def _discard(stream: trio.abc.ReceiveStream) -> None:
    async for _ in stream:
        pass


@asynccontextmanager
async def open_client_wire(
    stdin: int, stdout: int, outbox: Outbox
) -> AsyncIterator[tuple[Json, Inbox, Send]]:
    """Wait for the client's first request, and give its parameters too."""
    peeked: list[SessionMessage] = []

    async def receive() -> SessionMessage:
        if peeked:
            return peeked.pop()
        await outbox.wait_for_room()  # a client that does not read is not read either
        try:
            return await messages.receive()
        except OverflowError:
            logger.error("The client sent a message that is too large.")
            raise trio.EndOfChannel from None

    async def send(item: SessionMessage) -> None:
        await writing.send_all(_encode(item))

    # The SDK's own streams hop through a thread for each line, and take over the standard descriptors.
    async with _Pipe(os.dup(stdin)) as reading, _Pipe(os.dup(stdout)) as writing:
        messages = _Messages(reading)
        inbox = Inbox(receive)
        opening = {}
        async for item in inbox:
            if isinstance(item.message, types.JSONRPCRequest):
                peeked.append(item)
                opening = item.message.params or {}
                break
        yield opening, inbox, send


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

    async def receive(self) -> SessionMessage:
        """The next message. Raises `trio.EndOfChannel`, or `OverflowError` at a line that is too long."""
        if self._unread:  # so that a burst is taken no faster than it is worked on
            await trio.lowlevel.checkpoint()
        searched = 0
        while True:
            end = self._unread.find(b"\n", searched)
            if end >= 0:
                message = _parse(self._unread[:end])
                del self._unread[: end + 1]
                searched = 0
                if message is not None:
                    return SessionMessage(message)
            elif len(self._unread) > MAX_MESSAGE_BYTES:
                raise OverflowError
            elif chunk := await self._stream.receive_some():
                searched = len(self._unread)
                self._unread += chunk
            else:
                raise trio.EndOfChannel


def _encode(item: SessionMessage) -> bytes:
    try:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
    except ValueError:  # half of a surrogate pair, which a JavaScript peer may send and can read back
        line = json.dumps(item.message.model_dump(by_alias=True, exclude_unset=True))
    return f"{line}\n".encode()


def _parse(line: bytearray) -> types.JSONRPCMessage | None:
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
