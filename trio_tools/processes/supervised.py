"""Linux: the host's side of the helper processes in `supervisor`."""

from __future__ import annotations

import errno
import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

from .fork_server import ForkServer, HelperSocket
from .launch import Confinement, Launch, ProcessInfo, ProcessTree
from .supervisor import limits, wire

assert sys.platform == "linux" or not TYPE_CHECKING

_MAX_IDLE = 8
_MAX_LAUNCHING = 32  # Each launch holds extra descriptors, here and in flight.
_SERVER_TIMEOUT = 10.0  # Beyond the grace. Reached only if the server itself is stuck.


class _KeeperSocket(HelperSocket):
    """A keeper's grace is fixed when it is forked, and it has its parent's confinement."""

    def __init__(self, parent: HelperSocket, grace: float, kind: int) -> None:
        super().__init__(kind)
        self.parent = parent
        self.grace = grace
        self.at_eof = False
        self._buffer = bytearray()

    def receive_nowait(self) -> list[Any]:
        try:
            data = self.socket.recv(65536)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.at_eof |= not data
        self._buffer += data
        return [marshal.loads(frame) for frame in iter(lambda: wire.take_frame(self._buffer), None)]

    def is_connected(self) -> bool:
        """False from when the server finds a keeper dead, which is some time before it says so."""
        try:
            self.socket.send(b"", socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False
        return True


async def _fork_keeper(parent: HelperSocket, grace: float, kind: int = socket.SOCK_STREAM) -> _KeeperSocket:
    keeper = _KeeperSocket(parent, grace, kind)
    try:
        await parent.send(wire.encode(wire.FORK, grace), [keeper.far_end.fileno()])
    except BaseException:
        keeper.close()
        raise
    finally:
        keeper.far_end.close()
    return keeper


class SupervisedLauncher:
    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._user: object = None  # The host's at its first command, which every helper then has.
        self._idle: list[_KeeperSocket] = []  # The longest idle comes first.
        self._launching = trio.Semaphore(_MAX_LAUNCHING)
        self._forking = trio.Lock()
        self._longest_grace = 0.0
        self._closed = False

    async def start(self, launch: Launch, confined: ConfinedLauncher | None = None) -> _SupervisedTree:
        user = os.getresuid(), os.getresgid(), os.getgroups()
        self._user = self._user or user
        if user != self._user:
            reason = "the host's user or groups have changed since its first command; open a new runtime"
            raise PermissionError(errno.EPERM, reason)
        async with self._launching:
            tree = _SupervisedTree(launch, await self._get_keeper(launch.grace, confined), self)
            try:
                await tree.start()
            except BaseException:
                await tree.end()
                raise
            return tree

    async def _get_keeper(self, grace: float, confined: ConfinedLauncher | None) -> _KeeperSocket:
        async with self._forking:
            if self._closed:
                raise trio.ClosedResourceError("the launcher is closed")
            if self._server is not None and not self._server.is_alive():
                self._server.close()
                self._server = None
            if self._server is None:
                if os.readlink("/proc/self") != str(os.getpid()):  # Its pids would be other processes'.
                    raise OSError(errno.ENOTSUP, "process trees need a /proc mounted for this PID namespace")
                self._server = ForkServer(os.path.dirname(wire.__file__), str(os.getpid()), own_session=True)
            self._longest_grace = max(self._longest_grace, grace)
            parent = self._server if confined is None else await confined.forker(self._server, grace)
            for keeper in self._idle[::-1]:
                if keeper.parent is parent and keeper.grace == grace:
                    self._idle.remove(keeper)
                    if keeper.is_connected():
                        return keeper
                    keeper.close()
            return await _fork_keeper(parent, grace)

    def recycle(self, keeper: _KeeperSocket) -> None:
        self._idle.append(keeper)
        self.trim_idle_keepers()

    def trim_idle_keepers(self) -> None:
        for keeper in list(self._idle):
            if self._closed or len(self._idle) > _MAX_IDLE or keeper.parent.is_closed():
                self._idle.remove(keeper)
                keeper.close()

    async def aclose(self) -> None:
        self._closed = True
        self.trim_idle_keepers()
        if self._server is not None:
            self._server.hang_up()
            with trio.move_on_after(self._longest_grace + _SERVER_TIMEOUT):
                await self._server.wait()
            self._server.close()


class ConfinedLauncher:
    """Starts trees from the keepers of one forker, which the server of `launcher` looks after."""

    def __init__(self, launcher: SupervisedLauncher, rules: Confinement) -> None:
        self._launcher = launcher
        self._rules = rules
        self._forker: _KeeperSocket | None = None
        self._inodes: object = None  # Those of the forker's rules.
        self._closed = False

    async def start(self, launch: Launch) -> _SupervisedTree:
        return await self._launcher.start(launch, self)

    async def forker(self, server: ForkServer, grace: float) -> HelperSocket:
        if self._closed:
            raise trio.ClosedResourceError("the launcher is closed")
        inodes = self._rules.inodes()
        forker = self._forker
        if forker is not None and inodes == self._inodes and not (forker.receive_nowait() or forker.at_eof):
            return forker
        self._close_forker()
        self._inodes = inodes
        ruleset = self._rules.create_ruleset()
        try:
            self._forker = forker = await _fork_keeper(server, grace, socket.SOCK_SEQPACKET)
            order = wire.encode(wire.CONFINE, self._rules.seccomp_filter)
            await forker.send(order, [ruleset, server.socket.fileno()])
        except BaseException:
            self._close_forker()
            raise
        finally:
            os.close(ruleset)
        return forker

    def _close_forker(self) -> None:
        if self._forker is not None:
            self._forker.close()
            self._forker = None
            self._launcher.trim_idle_keepers()

    async def aclose(self) -> None:
        """Start no more trees. Those that run go on."""
        self._closed = True
        self._close_forker()


class _SupervisedTree(ProcessTree):
    def __init__(self, launch: Launch, keeper: _KeeperSocket, launcher: SupervisedLauncher) -> None:
        super().__init__(launch)
        self._keeper = keeper
        self._launcher = launcher
        self._keeper_pid = 0  # Known from when the command may have run.
        self._reading = False
        self._watchers = trio.lowlevel.ParkingLot()
        self._returncode: int | None = None
        self._refusal: OSError | None = None
        self._finished = False  # Nothing is left, or nothing more can be done.

    async def start(self) -> None:
        launch = self._launch
        streams = [min(stream, wire.ATTACHED) for stream in launch.streams]
        request = wire.encode(wire.RUN, launch.argv, launch.cwd, launch.env, limits.read(), streams)
        with suppress(ConnectionError):  # The reason is waiting to be read.
            await self._keeper.send(request, [stream for stream in launch.streams if stream >= 0])
        await self._read_until(lambda: bool(self.pid) or self._finished)
        if self._refusal is not None:
            raise self._refusal
        if not self._keeper_pid:
            raise OSError(errno.ECHILD, "the supervisor died before it could start the command")
        self.pid = self.pid or self._keeper_pid

    @property
    def returncode(self) -> int | None:
        self._poll()
        return self._returncode

    def _poll(self) -> None:
        if self._returncode is None and not self._finished and not self._reading:
            self._read()

    async def wait(self) -> int:
        await self._read_until(lambda: self._returncode is not None)
        assert self._returncode is not None
        return self._returncode

    async def wait_empty(self) -> None:
        await self._read_until(lambda: self._finished)

    async def _end(self) -> None:
        self._poll()
        if self._finished and not self._keeper.at_eof:
            self._launcher.recycle(self._keeper)
            return
        try:
            self._keeper.hang_up()
            with trio.move_on_after(self._launch.grace + _SERVER_TIMEOUT):
                await self.wait_empty()
            if not self._finished:
                self._report_lost()
        finally:
            self._keeper.close()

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
                    await trio.lowlevel.wait_readable(self._keeper.socket)
                    self._read()
            finally:
                self._reading = False
                self._watchers.unpark_all()

    def _read(self) -> None:
        for message in self._keeper.receive_nowait():
            match message:
                case (wire.STARTING, pid):
                    self._keeper_pid = pid
                case (wire.STARTED, pid):
                    self.pid = pid
                case (wire.REFUSED, number, reason, filename):
                    self._refusal = OSError(number, reason, filename and os.fsdecode(filename))
                    self._finished = True
                case (wire.EXITED, returncode, alone):
                    self._returncode = returncode
                    self._finished = alone
                case (wire.EMPTY,):
                    self._finished = True
                case (wire.STOPPING, processes):
                    self._signalled = tuple(map(ProcessInfo._make, processes))
                case (wire.ENDED, survivors):
                    self._end_without_keeper(*map(ProcessInfo._make, survivors))
        if self._keeper.at_eof and not self._finished:
            self._report_lost()

    def _report_lost(self) -> None:
        """With both helpers gone nothing is known, so the command counts as a survivor."""
        argv = [os.fsdecode(argument) for argument in self._launch.argv]
        pid = self.pid or self._keeper_pid
        self._end_without_keeper(ProcessInfo(pid, os.path.basename(argv[0]), " ".join(argv)))

    def _end_without_keeper(self, *survivors: ProcessInfo) -> None:
        self.survivors = survivors
        self._finished = True
        self._keeper.at_eof = True
        if self._returncode is None:
            self._returncode = -signal.SIGKILL
