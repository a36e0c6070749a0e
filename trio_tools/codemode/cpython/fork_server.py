"""The host's handle on the fork server."""

import contextlib
import importlib.util
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from ...scopes import frozen_time
from ..engine import EngineOptions
from ..real_clock import move_on_after_really
from .worker import wire

assert sys.platform == "linux" or not TYPE_CHECKING

# A group of its own is out of reach of Ctrl-C. A session would also be scheduled apart from the host, and
# then neither could yield a shared core to the other.
_BOOTSTRAP = """
import os, sys
os.setpgid(0, 0)
sys.path[:] = sys.argv.pop(), *filter(None, sys.path)
from worker.server import main
main()
"""
_INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "TZ")
_EXIT_SECONDS = 5


class ForkServer:
    """Passes orders to the server, starting one whenever there is none.

    The server answers no order. A worker that it could not fork shows as a closed channel.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._settings = {"memory": options.memory, "keep_state": options.keep_state}
        self._orders, self._queue = trio.open_memory_channel[tuple[bytes, int, tuple[int, ...]]](math.inf)
        self._process: trio.Process | None = None
        self._has_forked = False
        self.launch_error: OSError | None = None

    def order(self, verb: bytes, worker: int, *descriptors: int) -> None:
        """Queue an order. The descriptors go with it, and are closed here."""
        try:
            self._orders.send_nowait((verb, worker, descriptors))
        except (trio.ClosedResourceError, trio.BrokenResourceError):
            _close_all(descriptors)

    def kill(self) -> None:
        """End a server that does not respond. The kernel then ends its workers."""
        if self._process is not None:
            self._process.kill()

    async def serve(self) -> None:
        """Run until cancelled, then end the server and every worker."""
        try:
            await self._launch()
            async for verb, worker, descriptors in self._queue:
                try:
                    await self._deliver(verb, worker, descriptors)
                finally:
                    _close_all(descriptors)
        finally:
            self._orders.close()
            with self._queue, contextlib.suppress(trio.EndOfChannel):
                while True:
                    _close_all(self._queue.receive_nowait()[2])
            await self._stop()

    async def _deliver(self, verb: bytes, worker: int, descriptors: tuple[int, ...]) -> None:
        message = wire.ORDER.pack(verb, worker)
        if not await self._send(message, descriptors) and verb in (wire.FORK, wire.FORK_SPARE):
            await self._stop()
            await self._launch()
            await self._send(message, descriptors)

    async def _send(self, message: bytes, descriptors: tuple[int, ...]) -> bool:
        while self._process is not None:
            try:
                socket.send_fds(self._control, [message], descriptors, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._control)
            except OSError:
                break
            else:
                self._has_forked = True
                return True
        return False

    async def _launch(self) -> None:
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._has_forked = False
        with theirs, frozen_time(), trio.CancelScope(shield=True):
            try:
                self._process = await trio.lowlevel.open_process(
                    self._command(),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=_environment(),
                    cwd="/",
                )
            except OSError as error:
                self.launch_error = error
                self._control.close()

    async def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self._control.close()
        with frozen_time(), trio.CancelScope(shield=True):
            if self._has_forked:  # it reaps its workers before it exits
                async with move_on_after_really(_EXIT_SECONDS):
                    await process.wait()
            process.kill()
            await process.wait()

    def _command(self) -> list[str]:
        # Only located here: importing it runs ldconfig, and the server is without site-packages.
        pyseccomp = importlib.util.find_spec("pyseccomp")
        if pyseccomp is None:
            raise OSError("the package pyseccomp is not installed")
        settings = json.dumps({**self._settings, "pyseccomp": pyseccomp.origin})
        return [sys.executable, "-S", "-X", "utf8", "-c", _BOOTSTRAP, settings, str(Path(__file__).parent)]


def _environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INTERPRETER_VARIABLES if name in os.environ}
    # With TZ unset, the C library would look for /etc/localtime again after confinement, and settle on UTC.
    inherited.setdefault("TZ", ":/etc/localtime")
    # Without PYTHONSAFEPATH, Python 3.13 asks for the current directory to word an AttributeError.
    return {**inherited, "PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"}


def _close_all(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
