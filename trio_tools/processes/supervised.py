"""Linux: the host's side of the helper processes in `supervisor`."""

from __future__ import annotations

import array
import errno
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

from .environment import INTERPRETER_VARIABLES, inherit
from .launch import Ending, Launch, ProcessInfo
from .supervisor import wire

assert sys.platform == "linux" or not TYPE_CHECKING

_BOOT = "import sys; sys.path[0] = sys.argv[1]; from supervisor.server import main; main(int(sys.argv[2]))"
_MAX_IDLE = 8
_MAX_LAUNCHING = 32  # Each launch holds extra descriptors, here and in flight.
_PATIENCE = 10.0  # Beyond the grace. Reached only if the server itself is stuck.


class _Channel:
    """A socket to a helper. A plain socket, because it is also read and hung up without a checkpoint."""

    def __init__(self, kind: int = socket.SOCK_STREAM) -> None:
        self._socket, self.far_end = socket.socketpair(socket.AF_UNIX, kind)
        self._socket.setblocking(False)
        self._buffer = bytearray()
        self.spent = False

    async def send(self, data: bytes, fds: Sequence[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        while data:
            try:
                data = data[self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]
                rights = []
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)

    async def wait_readable(self) -> None:
        await trio.lowlevel.wait_readable(self._socket)

    def receive_nowait(self) -> list[Any]:
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.spent |= not data
        self._buffer += data
        return [marshal.loads(frame) for frame in iter(lambda: wire.take_frame(self._buffer), None)]

    def is_quiet(self) -> bool:
        return not self.receive_nowait() and not self.spent

    def is_heard(self) -> bool:
        """False from when the server finds a keeper dead, which is some time before it says so."""
        try:
            self._socket.send(b"", socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False
        return True

    def hang_up(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()


class _Server:
    def __init__(self) -> None:
        if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":  # Its pids would be other processes'.
            raise OSError(errno.ENOTSUP, "process trees need a /proc mounted for this PID namespace")
        self.control = _Channel(socket.SOCK_SEQPACKET)
        try:
            # Not trio.lowlevel.open_process, which waits for the default thread limiter.
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", _BOOT, os.path.dirname(__file__), str(os.getpid())],
                stdin=self.control.far_end.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=inherit(INTERPRETER_VARIABLES),
                start_new_session=True,
            )
        except BaseException:
            self.control.close()
            raise
        finally:
            self.control.far_end.close()

    async def fork_keeper(self, grace: float) -> _Channel:
        keeper = _Channel()
        try:
            await self.control.send(repr(grace).encode(), [keeper.far_end.fileno()])
        except BaseException:
            keeper.close()
            raise
        finally:
            keeper.far_end.close()
        return keeper

    def reap(self) -> None:
        self.control.close()
        self._process.kill()
        self._process.wait()


class SupervisedLauncher:
    def __init__(self) -> None:
        self._server: _Server | None = None
        self._idle: dict[float, list[_Channel]] = {}  # A keeper's grace is fixed when it is forked.
        self._launching = trio.Semaphore(_MAX_LAUNCHING)
        self._forking = trio.Lock()
        self._longest_grace = 0.0
        self._closed = False

    async def start(self, launch: Launch) -> _SupervisedTree:
        async with self._launching:
            keeper = self._take_idle(launch.grace) or await self._fork_keeper(launch.grace)
            tree = _SupervisedTree(self, keeper, launch)
            try:
                await tree.start()
            except BaseException:
                with trio.CancelScope(shield=True):
                    await tree.end()
                raise
            return tree

    def _take_idle(self, grace: float) -> _Channel | None:
        idle = self._idle.get(grace)
        while idle:
            keeper = idle.pop()
            if keeper.is_heard():
                return keeper
            keeper.close()
        return None

    async def _fork_keeper(self, grace: float) -> _Channel:
        async with self._forking:
            if self._closed:
                raise trio.ClosedResourceError("the launcher is closed")
            if self._server is not None and not self._server.control.is_quiet():
                self._server.reap()
                self._server = None
            if self._server is None:
                self._server = _Server()
            self._longest_grace = max(self._longest_grace, grace)
            return await self._server.fork_keeper(grace)

    def recycle(self, keeper: _Channel, grace: float) -> None:
        if self._closed or sum(map(len, self._idle.values())) >= _MAX_IDLE:
            keeper.close()
        else:
            self._idle.setdefault(grace, []).append(keeper)

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            for keeper in self._idle.popitem()[1]:
                keeper.close()
        if self._server is not None:
            self._server.control.hang_up()
            with trio.move_on_after(self._longest_grace + _PATIENCE):
                await self._server.control.wait_readable()  # It never writes, so this is its exit.
            self._server.reap()


class _SupervisedTree:
    def __init__(self, launcher: SupervisedLauncher, keeper: _Channel, launch: Launch) -> None:
        self.pid = 0
        self._launcher = launcher
        self._keeper = keeper
        self._launch = launch
        self._reading = False
        self._watchers = trio.lowlevel.ParkingLot()
        self._returncode: int | None = None
        self._refusal: OSError | None = None
        self._stopped: tuple[ProcessInfo, ...] = ()
        self._survivors: tuple[ProcessInfo, ...] = ()
        self._over = False  # Nothing is left, or nothing more can be done.

    async def start(self) -> None:
        launch = self._launch
        streams = [min(stream, wire.ATTACHED) for stream in launch.streams]
        request = wire.encode(launch.argv, launch.cwd, launch.env, streams)
        with suppress(ConnectionError):  # The reason is waiting to be read.
            await self._keeper.send(request, [stream for stream in launch.streams if stream >= 0])
        await self._read_until(lambda: bool(self.pid) or self._over)
        if not self.pid:
            raise self._refusal or OSError(errno.ECHILD, "the supervisor died while the command was starting")

    def poll(self) -> int | None:
        if self._returncode is None and not self._over and not self._reading:
            self._read()
        return self._returncode

    async def wait(self) -> int:
        await self._read_until(lambda: self._returncode is not None)
        assert self._returncode is not None
        return self._returncode

    async def wait_empty(self) -> None:
        await self._read_until(lambda: self._over)

    async def end(self) -> Ending:
        self.poll()
        if self._over and not self._keeper.spent:
            self._launcher.recycle(self._keeper, self._launch.grace)
            return Ending()
        try:
            self._keeper.hang_up()
            with trio.move_on_after(self._launch.grace + _PATIENCE):
                await self.wait_empty()
            if not self._over:
                self._lose()
        finally:
            self._keeper.close()
        return Ending(self._stopped, self._survivors)

    async def _read_until(self, condition: Callable[[], bool]) -> None:
        """Any number of tasks may wait: one reads, and the others watch for what it finds."""
        if condition():
            await trio.lowlevel.checkpoint()
        while not condition():
            if self._reading:
                await self._watchers.park()
                continue
            self._reading = True
            try:
                with suppress(trio.ClosedResourceError):  # `end` has given up, and has said so.
                    await self._keeper.wait_readable()
                    self._read()
            finally:
                self._reading = False
                self._watchers.unpark_all()

    def _read(self) -> None:
        for message in self._keeper.receive_nowait():
            match message:
                case (wire.STARTED, pid):
                    self.pid = pid
                case (wire.REFUSED, number, reason, filename):
                    self._refusal = OSError(number, reason, filename and os.fsdecode(filename))
                    self._over = True
                case (wire.EXITED, returncode, alone):
                    self._returncode, self._over = returncode, alone
                case (wire.EMPTY,):
                    self._over = True
                case (wire.STOPPING, processes):
                    self._stopped = tuple(map(ProcessInfo._make, processes))
                case (wire.ENDED, survivors):
                    self._end_without_keeper(*map(ProcessInfo._make, survivors))
        if self._keeper.spent and not self._over:
            self._lose()

    def _lose(self) -> None:
        """With both helpers gone nothing is known, so the command counts as a survivor."""
        argv = [os.fsdecode(argument) for argument in self._launch.argv]
        self._end_without_keeper(ProcessInfo(self.pid, os.path.basename(argv[0]), " ".join(argv)))

    def _end_without_keeper(self, *survivors: ProcessInfo) -> None:
        self._survivors = survivors
        self._over = self._keeper.spent = True
        if self._returncode is None:
            self._returncode = -signal.SIGKILL
