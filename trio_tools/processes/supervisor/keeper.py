"""A keeper: runs one command at a time, and reaps until the last of its descendants is gone."""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

from . import kernel, wire

assert sys.platform == "linux"

# Not USR1 and USR2, which some programs send to their parent.
GRACE_OVER = signal.SIGRTMIN + 5
_SERVER_DIED = signal.SIGRTMIN + 6


class Keeper:
    def __init__(self, channel: socket.socket, server_pid: int) -> None:
        self._channel = channel
        self._server_pid = server_pid
        self._grace_over = False
        self._hang_up = select.poll()
        self._hang_up.register(channel, select.POLLRDHUP)

    def serve(self) -> None:
        kernel.adopt_orphans()
        signal.signal(GRACE_OVER, self._on_grace_over)
        signal.signal(_SERVER_DIED, self._check_server)
        kernel.signal_on_parent_death(_SERVER_DIED)
        self._check_server()
        while (request := self._receive()) and not self._hang_up.poll(0):
            if command := self._spawn(*request):
                self._reap(command)
        os.nice(19)  # Hundreds of interpreters exiting would otherwise hold up the trees still ending.

    def _receive(self) -> tuple[bytes, list[int]] | None:
        buffer, fds = bytearray(), []
        while (frame := wire.take_frame(buffer)) is None:
            data, attached, _, _ = socket.recv_fds(self._channel, 65536, 3)
            if not data:
                return None
            buffer += data
            fds += attached
        return frame, fds

    def _send(self, *message: object) -> None:
        with suppress(ConnectionError):  # The host is dead, and the tree must still be reaped.
            self._channel.sendall(wire.encode(*message))

    def _spawn(self, frame: bytes, fds: list[int]) -> subprocess.Popen[bytes] | None:
        argv, cwd, env, streams = marshal.loads(frame)
        attached = iter(fds)
        stdin, stdout, stderr = (next(attached) if each == wire.ATTACHED else each for each in streams)
        try:
            command = subprocess.Popen(
                argv, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            self._send(wire.REFUSED, error.errno, error.strerror, error.filename)
            return None
        finally:
            for fd in fds:
                os.close(fd)
        self._send(wire.STARTED, command.pid)
        return command

    def _reap(self, command: subprocess.Popen[bytes]) -> None:
        while command.returncode is None:
            pid, status = self._reap_one()
            if pid == command.pid:
                command.returncode = os.waitstatus_to_exitcode(status)
        alone = self._reap_rest(os.WNOHANG)
        self._send(wire.EXITED, command.returncode, alone)
        if not alone:
            self._reap_rest()
            self._send(wire.EMPTY)

    def _reap_rest(self, flags: int = 0) -> bool:
        """Whether no child is left, and so no descendant."""
        try:
            while self._reap_one(flags)[0]:
                pass
        except ChildProcessError:
            return True
        return False

    def _reap_one(self, flags: int = 0) -> tuple[int, int]:
        dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | flags)
        if dead is None:
            return 0, 0
        if self._grace_over:
            # Catches what forks faster than /proc can be read. The zombie pins its group's id, and
            # the group lies in a session begun by the command or a descendant, so it is all ours.
            with suppress(OSError):
                os.killpg(os.getpgid(dead.si_pid), signal.SIGKILL)
        return os.waitpid(dead.si_pid, 0)

    def _on_grace_over(self, *_: object) -> None:
        self._grace_over = True

    def _check_server(self, *_: object) -> None:
        """With the server gone nobody else could end the tree, so end it now."""
        if os.getppid() == self._server_pid:
            return
        self._grace_over = True
        while not self._reap_rest(os.WNOHANG):
            for process in kernel.Snapshot().descendants(os.getpid()):
                kernel.send(process, signal.SIGKILL)
            time.sleep(0.05)
        self._send(wire.ENDED, [])
        os._exit(0)
