"""The host's handle on one worker."""

import contextlib
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Sequence

import pydantic_core
import trio

assert sys.platform == "linux"
# ruff: noqa: E402

from ...scopes import is_virtual, wall_time
from ..engine import Program, Request, Response, Step, WorkerError, unavailable
from ..limits import MAX_ARGUMENTS
from ..real_clock import move_on_after_really
from ..tape import Tape
from .connection import Connection
from .frames import (
    parse_greeting,
    parse_need,
    parse_picture,
    parse_place,
    parse_readings,
    parse_step,
    protocol_error,
)
from .library import Library
from .orders import Orders
from .worker import wire

_REAP_SECONDS = 10


class WorkerProcess:
    pid: int

    def __init__(
        self,
        number: int,
        server: Orders,
        library: Library,
        keep_state: bool,
        retire: Callable[["WorkerProcess"], None],
    ) -> None:
        self.connection = Connection()
        self.greeted = trio.Event()
        """Set once it is confined, has refused, or has died."""
        self.refusal: WorkerError | None = None
        self._retire = retire
        self._number = number
        self._server = server
        self._library = library
        self._keep_state = keep_state
        self._frozen = b"true" if is_virtual() else b"false"
        self._running = False
        self._show: Callable[[bytes], None] | None = None
        self._tape: Tape | None = None

    async def attend(self) -> None:
        """Take its greeting, then pass on its prints until it is closed."""
        try:
            await self.connection.wait_for_news()
            kind, payload = await self.connection.receive()
            greeting = parse_greeting(payload) if kind == wire.READY else "it gave no greeting"
            if isinstance(greeting, str):
                self.refusal = unavailable(greeting)
            else:
                self.pid = greeting
        except WorkerError as error:
            self.refusal = error
        except (EOFError, trio.ClosedResourceError):
            pass
        self.greeted.set()
        await self.connection.pump_output()

    @property
    def is_alive(self) -> bool:
        return not self.connection.hung_up

    async def start(self, program: Program, now: float) -> Step:
        if self._keep_state:
            self._server.order(wire.CONTINUE, self._number)
        self._running = True
        self.connection.write = program.write
        self._show = program.show
        self._tape = program.tape
        if program.tape is not None and program.tape.turns:
            return await self._replay(program.tape)
        news = [
            program.source,
            program.tools,
            list(program.functions),
            program.keywords,
            secrets.token_hex(32),
        ]
        return await self._take_turn(pydantic_core.to_json(news), now)

    async def resume(self, responses: Sequence[Response], now: float) -> Step:
        return await self._take_turn(b"[%b]" % b",".join(map(_encode_response, responses)), now)

    async def locate(self) -> int | None:
        self._server.order(wire.LOCATE, self._number)
        with contextlib.suppress(EOFError, WorkerError, trio.ClosedResourceError):
            for _ in range(3):  # readings and a step may have been on its way
                kind, payload = await self.connection.receive()
                if kind == wire.PLACE:
                    line: int | None = parse_place(payload)
                    return line
        return None

    async def aclose(self) -> None:
        try:
            if self._running:
                await self._reap()
        finally:
            self.connection.write = None
            self._retire(self)

    def close(self) -> None:
        """Have it killed, without waiting."""
        self.connection.close()
        self._server.order(wire.KILL, self._number)

    async def _take_turn(self, news: bytes, now: float) -> Step:
        turn = b"[%a,%a,%b,%b," % (now, wall_time(), self._frozen, news)
        await self.connection.send(wire.TURNS, b"[%b[]]]" % turn)
        self.connection.expect_answer()
        readings, asked = await self._receive_step()
        if self._tape is not None:
            self._tape.add_step(b"%b%b]" % (turn, readings), asked)
        step = parse_step(asked)
        if step.ending is not None:
            self._running = False
            self.connection.write = self._show = self._tape = None
            if self._keep_state:  # or a worker that only claimed to be done could compute unwatched
                self._server.order(wire.PAUSE, self._number)
        return step

    async def _replay(self, tape: Tape) -> Step:
        """Every turn is known, so the worker need not wait for us between them."""
        calls: list[Request] = []
        size = 0
        for batch in tape.batches():
            await trio.lowlevel.checkpoint()
            await self.connection.send(wire.TURNS, b"[%b]" % b",".join(batch))
            for _ in batch:
                _, asked = await self._receive_step()
                tape.add_asked(asked)
                step = parse_step(asked)
                calls += step.calls
                size += step.size
                if step.ending is not None or size > MAX_ARGUMENTS:  # it did neither the first time
                    return step
        return Step(calls, wake_at=step.wake_at, size=size)

    async def _receive_step(self) -> tuple[bytes, bytearray]:
        """Serve the worker until it reports a step. Return its readings of the clock, and that step."""
        connection = self.connection
        readings = None
        try:
            while True:
                kind, payload = await connection.receive()
                if kind == wire.STEP:
                    return readings or b"[]", payload
                if kind == wire.CLOCK and readings is None:
                    readings = parse_readings(payload)
                elif kind == wire.NEED:
                    await connection.send(wire.FOUND, await self._library.supply(*parse_need(payload)))
                elif kind == wire.PICTURE and self._show is not None:
                    self._show(parse_picture(payload))
                    await trio.lowlevel.checkpoint()
                else:
                    raise protocol_error("a frame out of turn")
        except EOFError:
            raise _crash(await self._reap()) from None

    async def _reap(self) -> int | None:
        """Kill it, wait until it is gone, and return its exit status if the server is there to tell."""
        self._running = False
        status = b""
        ours, theirs = socket.socketpair()
        with ours:
            self._server.order(wire.KILL, self._number, theirs.detach())
            async with move_on_after_really(_REAP_SECONDS, shield=True) as waiting:
                await trio.lowlevel.wait_readable(ours)
                status = os.read(ours.fileno(), 16)
        if waiting.cancelled_caught:
            self._server.kill()
        self.connection.pass_on_output()
        return int(status) if status else None


def _encode_response(response: Response) -> bytes:
    if response.failure is None:
        return b"[%d,null,%b]" % (response.id, response.json)
    return b'[%d,"%b",[%b,%b]]' % (response.id, response.failure.encode(), response.json, response.value)


def _crash(status: int | None) -> WorkerError:
    if status == wire.OUT_OF_MEMORY:
        return WorkerError("The sandbox ran out of memory.", kind="memory_limit")
    if status is None:
        return WorkerError("The sandbox was ended from outside.")
    how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
    return WorkerError(f"The sandbox process ended before the program did ({how}).")
