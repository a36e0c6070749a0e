"""A keeper runs one command at a time, and reaps until the last of its descendants is gone.

A keeper that is told to confine itself becomes a forker, and from then on only forks other keepers.
"""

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

from . import kernel, landlock, limits, wire

assert sys.platform == "linux"

# Not USR1 and USR2, which some programs send to their parent.
GRACE_OVER = signal.SIGRTMIN + 5
_SERVER_DIED = signal.SIGRTMIN + 6
ADOPTED = signal.SIGCONT  # It also wakes a keeper that a command has stopped.
_ADOPTION_TIMEOUT = 60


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
            frame, fds = request
            verb, *details = marshal.loads(frame)
            if verb == wire.CONFINE:
                self._serve_as_forker(details[0], *fds)
                return
            command = self._spawn(fds, *details)
            if command is not None:
                self._reap(command)

    def _serve_as_forker(self, seccomp_filter: bytes, ruleset: int, server: int) -> None:
        kernel.adopt_orphans(False)  # The keepers must fall to the server.
        kernel.hide_memory()  # The host and the server trust what a keeper says.
        refusal = None
        try:
            landlock.restrict(ruleset)
            if seccomp_filter:
                kernel.filter_system_calls(seccomp_filter)
        except OSError as error:
            refusal = error
        os.close(ruleset)
        while request := self._receive():
            frame, (fd,) = request
            try:
                if refusal is not None:
                    raise OSError(refusal.errno, f"the kernel would not confine it: {refusal.strerror}")
                forked = _fork_orphan()
            except OSError as error:
                forked = False
                with suppress(OSError):
                    os.write(fd, wire.encode(wire.REFUSED, error.errno, error.strerror, None))
            if forked:
                self._become_keeper(fd, server, grace=marshal.loads(frame)[1])
                return
            os.close(fd)

    def _become_keeper(self, channel: int, server: int, grace: float) -> None:
        os.dup2(channel, self._channel.fileno())
        os.close(channel)
        signal.pthread_sigmask(signal.SIG_BLOCK, [ADOPTED])
        with socket.socket(fileno=server) as control:
            control.settimeout(_ADOPTION_TIMEOUT)
            order = wire.encode(wire.ADOPT, grace, os.getpid())
            socket.send_fds(control, [order], [self._channel.fileno()])
        # Until the server knows of us, it would take our command for part of a dead keeper's tree.
        while not signal.sigtimedwait([ADOPTED], 0.1):
            self._check_server()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [ADOPTED])
        self.serve()

    def _receive(self) -> tuple[bytes, list[int]] | None:
        buffer = bytearray()
        fds = []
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

    def _spawn(
        self,
        fds: list[int],
        argv: list[bytes],
        cwd: bytes,
        env: dict[bytes, bytes],
        inherited: limits.Limits | None,
        streams: list[int],
    ) -> subprocess.Popen[bytes] | None:
        attached = iter(fds)
        streams = [next(attached) if each == wire.ATTACHED else each for each in streams]
        try:
            limits.apply(inherited)
            self._send(wire.STARTING, os.getpid())
            command = wire.spawn(argv, cwd, env, streams)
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


def _fork_orphan() -> bool:
    """Fork a process that falls to the nearest subreaper. True in that process, once it has."""
    intermediate = os.fork()
    if intermediate:
        _, status = os.waitpid(intermediate, 0)
        number = os.waitstatus_to_exitcode(status)
        if number:
            raise OSError(number, os.strerror(number))
        return False
    intermediate = os.getpid()
    try:
        if os.fork():
            os._exit(0)
    except OSError as error:
        os._exit(error.errno or 1)
    while os.getppid() == intermediate:
        time.sleep(0.0001)
    return True
