"""The host's orders to the fork server."""

import contextlib
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import trio

from ...processes import ForkServer
from ...scopes import frozen_time
from ..real_clock import move_on_after_really
from .worker import wire

assert sys.platform == "linux"

_EXIT_SECONDS = 5


class Orders:
    """Passes orders to the server, starting one whenever there is none.

    The server answers no order. A worker that it could not fork shows as a closed channel.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._orders, self._queue = trio.open_memory_channel[tuple[bytes, int, tuple[int, ...]]](math.inf)
        self._server: ForkServer | None = None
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
        if self._server is not None:
            self._server.kill()

    async def serve(self) -> None:
        """Run until cancelled, then end the server and every worker."""
        try:
            self._launch()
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
            self._launch()
            await self._send(message, descriptors)

    async def _send(self, message: bytes, descriptors: tuple[int, ...]) -> bool:
        if self._server is None:
            return False
        try:
            await self._server.send(message, descriptors)
        except OSError:
            return False
        self._has_forked = True
        return True

    def _launch(self) -> None:
        self._has_forked = False
        try:
            # Only located here: importing it runs ldconfig, and the server is without site-packages.
            if (pyseccomp := importlib.util.find_spec("pyseccomp")) is None:
                raise OSError("the package pyseccomp is not installed")
            settings = json.dumps({**self._settings, "pyseccomp": pyseccomp.origin})
            self._server = ForkServer(
                Path(__file__).with_name("worker"), settings, env=_environment(), options=["-X", "utf8"]
            )
        except OSError as error:
            self.launch_error = error

    async def _stop(self) -> None:
        server, self._server = self._server, None
        if server is None:
            return
        with contextlib.closing(server), frozen_time():
            if self._has_forked:  # it reaps its workers before it exits
                server.hang_up()
                async with move_on_after_really(_EXIT_SECONDS, shield=True):
                    await server.wait()


def _environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in ("PYTHONPYCACHEPREFIX", "TZ") if name in os.environ}
    # With TZ unset, the C library would look for /etc/localtime again after confinement, and settle on UTC.
    inherited.setdefault("TZ", ":/etc/localtime")
    # Without PYTHONSAFEPATH, Python 3.13 asks for the current directory to word an AttributeError.
    return {**inherited, "PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"}


def _close_all(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
