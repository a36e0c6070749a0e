"""The host's ends of one worker's channel and output pipe."""

import array
import codecs
import contextlib
import os
import select
import socket
import sys
from collections.abc import Callable

import trio

from .frames import FrameReader
from .polling import Polling
from .worker import wire

assert sys.platform == "linux"

_READ_SIZE = 2**16
_PIPE_CAPACITY = 2**20


class Connection:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        try:
            self._output, their_output = os.pipe()
        except OSError:
            self._socket.close()
            theirs.close()
            raise
        self.worker_ends = theirs.detach(), their_output
        self._socket.setblocking(False)
        os.set_blocking(self._output, False)
        self._channel = self._socket.fileno()
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)
        self._poller.register(self._output, select.POLLIN)
        self._polling = Polling()
        self._frames = FrameReader()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.write: Callable[[str], None] | None = None
        """Where the worker's prints go."""

    @property
    def hung_up(self) -> bool:
        return any(events & select.POLLHUP for _, events in self._poller.poll(0))

    async def wait_for_news(self) -> None:
        if self._output >= 0:
            await trio.lowlevel.wait_readable(self._channel)
        # Trio does not tell a task that it has already woken of a close.
        if self._output < 0:
            raise trio.ClosedResourceError

    def send_folder(self, fd: int) -> None:
        """A worker that is to have files confines itself, and greets, only once it has its folder."""
        with contextlib.suppress(ConnectionError):
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd])
            self._socket.sendmsg([wire.ENTER], [rights], socket.MSG_NOSIGNAL)

    async def send(self, kind: bytes, payload: bytes) -> None:
        """If the worker is gone, the next `receive` says so."""
        unsent = memoryview(wire.HEADER.pack(kind, len(payload)) + payload)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._channel)
            except ConnectionError:
                return

    def expect_answer(self) -> None:
        """Poll for a moment, unless other tasks have work to do."""
        if not trio.lowlevel.current_statistics().tasks_runnable:
            self._polling.wait_briefly(lambda: self._poller.poll(0))

    async def receive(self) -> tuple[bytes, bytearray]:
        """Return the next frame, having passed on all that was printed before it; or raise `EOFError`."""
        while (frame := self._frames.next_frame()) is None:
            try:
                data = self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                await self.wait_for_news()
                continue
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._frames.feed(data)
        if self._poller.poll(0):
            self.pass_on_output()
        return frame

    async def pump_output(self) -> None:
        """Pass on prints as they come, until the worker or this connection is closed."""
        with contextlib.suppress(trio.ClosedResourceError):
            while self.pass_on_output():
                await trio.lowlevel.wait_readable(self._output)

    def pass_on_output(self) -> bool:
        """Empty the pipe. Return whether more may come."""
        if self._output < 0:
            return False
        try:
            data = os.read(self._output, _PIPE_CAPACITY)
        except BlockingIOError:
            return True
        text = self._decoder.decode(data, final=not data)
        if text and self.write is not None:
            self.write(text)
        return bool(data)

    def close(self) -> None:
        if self._output >= 0:
            for descriptor in (self._channel, self._output):
                trio.lowlevel.notify_closing(descriptor)
            self._socket.close()
            os.close(self._output)
            self._output = -1
