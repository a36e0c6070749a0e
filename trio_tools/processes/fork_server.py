"""The host's side of a fork server: a small interpreter that forks processes when the host asks."""

from __future__ import annotations

import array
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

import trio

from .environment import INTERPRETER_VARIABLES, inherit

# A group of its own is out of reach of Ctrl-C.
_BOOTSTRAP = """
import os, sys
if os.getpgrp() != os.getpid():
    os.setpgid(0, 0)
folder, package = os.path.split(sys.argv.pop())
sys.path[:] = folder, *filter(None, sys.path)
__import__(package + ".server").server.main()
"""


class HelperSocket:
    """A Unix socket to a helper process. A plain socket, because it is also used without a checkpoint.

    Attributes:
        far_end: The helper's end, to be passed on and then closed.
    """

    def __init__(self, kind: int = socket.SOCK_STREAM) -> None:
        self.socket, self.far_end = socket.socketpair(type=kind)
        self.socket.setblocking(False)

    async def send(self, data: bytes, fds: Sequence[int] = ()) -> None:
        """Send `data` with copies of `fds`. Raises `ConnectionError` if the helper is gone."""
        if sys.platform != "linux":
            raise NotImplementedError("this needs Linux")
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        while data:
            try:
                data = data[self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]
                rights = []
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self.socket)

    def hang_up(self) -> None:
        """Say that nothing more will be sent."""
        self.socket.shutdown(socket.SHUT_WR)

    def is_closed(self) -> bool:
        """Whether our end is closed."""
        return self.socket.fileno() == -1

    def close(self) -> None:
        """Close our end, waking any task that waits on it. May be repeated."""
        if not self.is_closed():
            trio.lowlevel.notify_closing(self.socket)
            self.hang_up()  # A fork of the host may hold our end open.
            self.socket.close()


class ForkServer(HelperSocket):
    """Starts `main()` of a package's `server` module, in an interpreter without site-packages. Linux only.

    The server reads what `send` sends from its standard input, one whole message at a time. It never
    answers there, and it exits when the host hangs up or dies. The socket may not show a death, since a
    fork of the host keeps it open.

    Args:
        package: The package's folder. It is imported under that folder's name alone.
        argument: Its `sys.argv[1]`.
        env: Added to the variables that Python needs to start.
        options: For the interpreter.
        own_session: Leave the host's terminal too. Linux then schedules the server apart from the host, so
            neither can yield a shared core to the other.

    Raises:
        OSError: The interpreter could not be started.
    """

    def __init__(
        self,
        package: str | os.PathLike[str],
        argument: str,
        *,
        env: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
        own_session: bool = False,
    ) -> None:
        super().__init__(socket.SOCK_SEQPACKET)
        try:
            # Not trio.lowlevel.open_process, which waits for the default thread limiter.
            self._process = subprocess.Popen(
                [sys.executable, "-S", *options, "-c", _BOOTSTRAP, argument, package],
                stdin=self.far_end.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={**inherit(INTERPRETER_VARIABLES), **(env or {})},
                start_new_session=own_session,
            )
        except BaseException:
            super().close()
            raise
        finally:
            self.far_end.close()

    def is_alive(self) -> bool:
        """Whether it has not exited."""
        return self._process.poll() is None

    async def wait(self) -> None:
        """Wait until it exits."""
        await trio.lowlevel.wait_readable(self.socket)

    def kill(self) -> None:
        """Kill it, without waiting."""
        self._process.kill()

    def close(self) -> None:
        """Kill it, if it still runs, and reap it."""
        super().close()
        self.kill()
        self._process.wait()
