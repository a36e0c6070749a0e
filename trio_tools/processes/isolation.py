"""`isolation="process"`: a pool of worker processes that can be killed."""

from __future__ import annotations

import io
import os
import pickle
import socket
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from ..results import ToolError
from ..scopes import open_plain_nursery, real_time
from . import worker as worker_program
from .commands import CallContext, end_tree
from .environment import INTERPRETER_VARIABLES, inherit
from .launch import ProcessTree, describe_exit
from .pipes import relay_text
from .shipping import pack_call, unpack_reply
from .tree import open_launcher, open_process_tree, signal_grace
from .worker import LENGTH_SIZE

_CHUNK = 256 * 1024
_HOST_STDERR = 2
_OUTPUT_ENCODING = {"PYTHONIOENCODING": "utf-8:backslashreplace"}
_START_TIMEOUT = 120.0
_LONGEST_EXIT = 1.0  # A leftover thread can hold up the interpreter's exit for ever.
_PROBLEMS = {
    "unloadable": "The worker process could not import the function or its arguments",
    "unpicklable": "The function ran, but its value could not be sent back from the worker process",
}


class WorkerTraceback(Exception):
    """The `__cause__` of an exception raised in a worker process: its traceback there."""


class _Response(NamedTuple):
    body: io.BytesIO  # the value or error, for `unpack_reply`
    outcome: str  # returned, raised, unloadable or unpicklable
    traceback: str
    left_running: bool
    reusable: bool


@dataclass(eq=False)
class _Worker:
    """A Python process that answers requests made by `pack_call`."""

    tree: ProcessTree
    channel: trio.SocketStream
    dismissed: trio.Event = field(default_factory=trio.Event)

    async def request(self, request: bytes, write: Callable[[str], object]) -> _Response:
        """Send a request, passing prints to `write`. Cancelling kills the worker."""
        async with relay_text({self.tree.stdout: write}) as nursery:
            nursery.start_soon(self._hang_up_on_exit)
            try:
                with suppress(trio.BrokenResourceError):
                    await self.channel.send_all(b"".join(worker_program.frame(request)))
                    return await self._receive()
                ending = describe_exit(await self.tree.wait())  # It says more than our signal would.
                raise ToolError(f"The worker process {ending} before the function returned.", kind="worker")
            except BaseException:
                await self.tree.end()
                raise

    async def retire(self, timeout: float) -> None:
        """Let it exit by itself, flushing its files, then end what is left. Cannot be cancelled."""
        self._hang_up()
        with real_time(), trio.move_on_after(timeout, shield=True):
            await self.tree.wait()
        await self.tree.end()

    async def _receive(self) -> _Response:
        reply = io.BytesIO()
        while chunk := await self.channel.receive_some(_CHUNK):
            reply.write(chunk)
            if reply.tell() == LENGTH_SIZE + int.from_bytes(reply.getbuffer()[:LENGTH_SIZE], "big"):
                reply.seek(LENGTH_SIZE)
                return _Response(reply, *pickle.load(reply))
        raise trio.BrokenResourceError

    async def _hang_up_on_exit(self) -> None:
        await self.tree.wait()
        self._hang_up()  # A fork of the worker may hold the other end open.

    def _hang_up(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)


class WorkerPool:
    """Runs functions in reused processes. Any number may run at once, so hung ones block no other.

    A worker is started by the pool, not by the call that needs it. Otherwise a tool whose deadline is
    shorter than its imports would kill every worker before it was ready, and could never run.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = dict(env or {})
        self._cores = os.cpu_count() or 1
        self._idle: list[_Worker] = []
        # By module, so that one whose import hangs holds up no other.
        self._starting = Counter[str]()
        self._wanted = Counter[str]()
        self._queue = Counter[object]()  # Each session's waiting calls. The first session is served next.
        self._changed = trio.lowlevel.ParkingLot()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> WorkerPool:
        self._launcher = await self._stack.enter_async_context(open_launcher())
        self._nursery = await self._stack.enter_async_context(open_plain_nursery())
        return self

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        self._nursery.cancel_scope.cancel()
        return await self._stack.__aexit__(*exc_info)

    async def run(
        self,
        ctx: CallContext,
        fn: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Call `fn` in a worker, which also makes its value `Data`. Cancelling kills the worker's tree."""
        request = pack_call(fn, args, kwargs)
        grace = signal_grace(ctx.grace)
        with ctx.busy():
            with ctx.waiting_for("a worker process to start"):
                worker = await self._acquire(ctx.session.root, fn, grace)  # Sub-agents share a queue.
            reusable = False
            try:
                response = await worker.request(request, ctx.write)
                reusable = response.reusable
                if response.left_running:
                    ctx.warn("The function left threads or processes running; they were stopped.")
                if not reusable:
                    await worker.retire(min(grace / 2, _LONGEST_EXIT))
            finally:
                if reusable:
                    self._release(worker)
                else:
                    await end_tree(ctx, worker.tree)
                    worker.dismissed.set()
        return _outcome(response)

    async def _acquire(self, session: object, fn: Callable[..., object], grace: float) -> _Worker:
        """The first worker to come free, whether new or just done with another call. Sessions take turns."""
        errors: list[Exception] = []
        module = getattr(fn, "func", fn).__module__
        self._wanted[module] += 1
        self._queue[session] += 1
        try:
            while True:
                while self._idle and next(iter(self._queue)) is session:
                    worker = self._idle.pop()
                    if worker.tree.returncode is None:
                        return worker
                    worker.dismissed.set()
                if errors:
                    raise errors[0]
                if not self._idle and self._starting[module] < min(self._wanted[module], self._cores):
                    self._nursery.start_soon(self._host, module, pack_call(fn), grace, errors)
                    self._starting[module] += 1
                await self._changed.park()
        finally:
            self._wanted[module] -= 1
            others = self._queue.pop(session) - 1
            if others:  # Its other calls go to the back.
                self._queue[session] = others
            self._changed.unpark_all()

    def _release(self, worker: _Worker) -> None:
        self._idle.append(worker)
        self._changed.unpark_all()
        if len(self._idle) > self._wanted.total() + max(self._cores, 4):
            self._idle.pop(0).dismissed.set()

    async def _host(self, module: str, imports: bytes, grace: float, errors: list[Exception]) -> None:
        """One worker's life. If it cannot start, `errors` tells the call that asked for it."""
        async with AsyncExitStack() as stack:
            try:
                worker = await self._start(imports, grace, stack)
            except Exception as error:
                errors.append(error)
                return
            finally:
                self._starting[module] -= 1
                self._changed.unpark_all()
            stack.push_async_callback(worker.retire, grace)
            self._release(worker)
            await worker.dismissed.wait()

    async def _start(self, imports: bytes, grace: float, stack: AsyncExitStack) -> _Worker:
        ours, theirs = socket.socketpair()
        channel = stack.enter_context(trio.socket.from_stdlib_socket(ours))
        with theirs, real_time(), trio.move_on_after(_START_TIMEOUT):
            open_tree = open_process_tree(
                [sys.executable, "-u", worker_program.__file__],
                env={**inherit(INTERPRETER_VARIABLES), **_OUTPUT_ENCODING, **self._env},
                stdin=theirs.fileno(),
                stderr=_HOST_STDERR,
                grace=grace,
                launcher=self._launcher,
            )
            worker = _Worker(await stack.enter_async_context(open_tree), trio.SocketStream(channel))
            theirs.close()
            _outcome(await worker.request(imports, lambda text: None))
            return worker
        raise ToolError(f"The worker process took over {_START_TIMEOUT:g} s to start.", kind="worker")


def _outcome(response: _Response) -> object:
    value = unpack_reply(response.body)
    if response.outcome == "returned":
        return value
    value.__cause__ = WorkerTraceback("\n" + response.traceback)
    if response.outcome == "raised":
        raise value
    raise ToolError(f"{_PROBLEMS[response.outcome]} ({type(value).__name__}).", kind="worker") from value
