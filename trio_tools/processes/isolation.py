"""`isolation="process"`: a pool of worker processes that can be killed."""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from ..results import ToolError
from ..scopes import open_plain_nursery, real_time
from . import worker as worker_program
from .commands import CallContext, end_tree
from .environment import INTERPRETER_VARIABLES, check_environment, inherit
from .launch import Launcher, describe_exit
from .pipes import relay_text
from .shipping import pack_call, unpack_reply
from .tree import ProcessTree, open_launcher, open_process_tree, signal_grace

_CHUNK = 256 * 1024
_HOST_STDERR = 2
_START_TIMEOUT = 120.0
_LONGEST_EXIT = 1.0  # A leftover thread can hold up the interpreter's exit for ever.
_PROBLEMS = {
    "unloadable": "The worker process could not import the function or its arguments",
    "unpicklable": "The function ran, but its value could not be sent back from the worker process",
}


class WorkerTraceback(Exception):
    """The `__cause__` of an exception raised in a worker process: its traceback there."""


class _Response(NamedTuple):
    outcome: str  # returned, raised, unloadable or unpicklable
    body: bytes  # the value or error, for `unpack_reply`
    traceback: str
    left_running: bool
    reusable: bool


class _WorkerProcess:
    """A Python process that answers requests made by `pack_call`."""

    def __init__(self, tree: ProcessTree, channel: trio.SocketStream) -> None:
        self.tree = tree
        self._channel = channel

    async def request(self, request: bytes, write: Callable[[str], object]) -> _Response | None:
        """Send a request, passing prints to `write`. None if the worker died. Cancelling kills it."""
        response = None
        async with relay_text({self.tree.stdout: write}) as nursery:
            nursery.start_soon(self._hang_up_on_exit)
            try:
                with suppress(trio.BrokenResourceError):
                    await self._channel.send_all(worker_program.frame(request))
                    size = int.from_bytes(await self._receive(worker_program.LENGTH_SIZE), "big")
                    response = _Response(*pickle.loads(await self._receive(size)))
                if response is None:
                    await self.tree.wait()  # Its own exit code says more than our signal would.
            finally:
                if response is None:
                    await self.tree.end()
        return response

    async def retire(self, timeout: float) -> None:
        """Let it exit by itself, flushing its files, then end what is left. Cannot be cancelled."""
        self._hang_up()
        with trio.move_on_after(timeout, shield=True):
            await self.tree.wait()
        await self.tree.end()

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            chunk = await self._channel.receive_some(min(size - len(data), _CHUNK))
            if not chunk:
                raise trio.BrokenResourceError
            data += chunk
        return data

    async def _hang_up_on_exit(self) -> None:
        await self.tree.wait()
        self._hang_up()  # A fork of the worker may hold the other end open.

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)


@asynccontextmanager
async def _open_worker(
    *, launcher: Launcher, grace: float, env: Mapping[str, str]
) -> AsyncIterator[_WorkerProcess]:
    """Start a worker. Leaving the block ends it, as `open_process_tree` does."""
    ours, theirs = socket.socketpair()
    with trio.socket.from_stdlib_socket(ours) as channel, theirs:
        async with open_process_tree(
            [sys.executable, "-u", worker_program.__file__],
            env={**inherit(INTERPRETER_VARIABLES), "PYTHONIOENCODING": "utf-8:backslashreplace", **env},
            stdin=theirs.fileno(),
            stderr=_HOST_STDERR,
            grace=grace,
            launcher=launcher,
        ) as tree:
            theirs.close()
            yield _WorkerProcess(tree, trio.SocketStream(channel))


@dataclass(eq=False)
class _Slot:
    """One worker's life, from the call that asked for it to its retirement."""

    module: str
    grace: float
    worker: _WorkerProcess = field(init=False)
    error: Exception | None = None
    retired: trio.Event = field(default_factory=trio.Event)


class WorkerPool:
    """Runs functions in reused processes. Any number may run at once, so hung ones block no other.

    A worker is started by the pool, not by the call that needs it. Otherwise a tool whose deadline is
    shorter than its imports would kill every worker before it was ready, and could never run.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = dict(env or {})
        check_environment(self._env)
        self._cores = os.cpu_count() or 1
        self._idle: list[_Slot] = []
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
        with ctx.busy():
            async with self._borrow(ctx, fn) as slot:
                response = await slot.worker.request(request, ctx.write)
                if response is not None and response.left_running:
                    ctx.warn("The function left threads or processes running; they were stopped.")
                if response is not None and not response.reusable:
                    await slot.worker.retire(min(slot.grace / 2, _LONGEST_EXIT))
        return _outcome(response, slot.worker)

    @asynccontextmanager
    async def _borrow(self, ctx: CallContext, fn: Callable[..., object]) -> AsyncIterator[_Slot]:
        session = ctx.session.root  # Sub-agents wait in their parent's queue.
        with ctx.waiting_for("a worker process to start"):
            slot = await self._acquire(session, fn, signal_grace(ctx.grace))
        try:
            yield slot
        finally:
            if slot.worker.tree.returncode is not None or slot.worker.tree.survivors:
                await end_tree(ctx, slot.worker.tree)
                slot.retired.set()
            else:
                self._release(slot)

    async def _acquire(self, session: object, fn: Callable[..., object], grace: float) -> _Slot:
        """The first worker to come free, whether new or just done with another call. Sessions take turns."""
        requested: list[_Slot] = []
        module = getattr(fn, "func", fn).__module__
        self._wanted[module] += 1
        self._queue[session] += 1
        try:
            while True:
                is_first = next(iter(self._queue)) is session
                if is_first and (slot := self._take_idle()):
                    return slot
                for each in requested:
                    if each.error is not None:
                        raise each.error
                if not self._idle and self._starting[module] < min(self._wanted[module], self._cores):
                    requested.append(_Slot(module, grace))
                    self._nursery.start_soon(self._host, requested[-1], pack_call(fn))
                    self._starting[module] += 1
                await self._changed.park()
        finally:
            self._wanted[module] -= 1
            others = self._queue.pop(session) - 1
            if others:  # Its other calls go to the back.
                self._queue[session] = others
            self._changed.unpark_all()

    def _take_idle(self) -> _Slot | None:
        while self._idle:
            slot = self._idle.pop()
            if slot.worker.tree.returncode is None:
                return slot
            slot.retired.set()
        return None

    def _release(self, slot: _Slot) -> None:
        self._idle.append(slot)
        self._changed.unpark_all()
        if len(self._idle) > self._wanted.total() + max(self._cores, 4):
            self._idle.pop(0).retired.set()

    async def _host(self, slot: _Slot, imports: bytes) -> None:
        async with AsyncExitStack() as stack:
            try:
                await self._start(slot, imports, stack)
            except Exception as error:
                slot.error = error
                return
            finally:
                self._starting[slot.module] -= 1
                self._changed.unpark_all()
            self._release(slot)
            try:
                await slot.retired.wait()
            finally:
                with real_time():
                    await slot.worker.retire(slot.grace)

    async def _start(self, slot: _Slot, imports: bytes, stack: AsyncExitStack) -> None:
        with real_time(), trio.move_on_after(_START_TIMEOUT):
            slot.worker = await stack.enter_async_context(
                _open_worker(launcher=self._launcher, grace=slot.grace, env=self._env)
            )
            _outcome(await slot.worker.request(imports, lambda text: None), slot.worker)
            return
        raise ToolError(f"The worker process took over {_START_TIMEOUT:g} s to start.", kind="worker")


def _outcome(response: _Response | None, worker: _WorkerProcess) -> object:
    if response is None:
        ending = describe_exit(worker.tree.returncode or 0)
        raise ToolError(f"The worker process {ending} before the function returned.", kind="worker")
    value = unpack_reply(response.body)
    if response.outcome == "returned":
        return value
    value.__cause__ = WorkerTraceback("\n" + response.traceback)
    if response.outcome == "raised":
        raise value
    raise ToolError(f"{_PROBLEMS[response.outcome]} ({type(value).__name__}).", kind="worker") from value
