"""How a scenario's code reaches the world, whichever strategy runs it."""

import asyncio
import functools
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any

import trio

from .. import CodeMode, Context, Runtime, Timeouts, Tool, ToolError, open_runtime, tool
from .scenario import Aborted, Signal, Work
from .strategy import Trial


class Env:
    """The one argument of a tool's body. A strategy makes one for each call.

    As it stands, it behaves like an ordinary event loop: a spawned task belongs to nobody. A strategy with
    its own way to start tasks or commands overrides `start_task` or `run_arguments`. `sleep`, `abortable`,
    `spawn` and `run` are for a body on Trio; a sync or asyncio one uses its own libraries, and `on_cancel`.

    Args:
        nursery: Where spawned tasks run; by default, `trial.background`.
        on_progress: Called on the event loop whenever the tool reports progress.
        hard_kill: Whether a command that outlasts TERM gets KILL.
    """

    def __init__(
        self,
        trial: Trial,
        *,
        nursery: trio.Nursery | None = None,
        on_progress: Callable[[], object] = lambda: None,
        hard_kill: bool = True,
    ) -> None:
        self.trial = trial
        self.limit = trial.timing.limit
        """The scenario's time limit, in seconds."""
        self.signal = Signal()
        """Stops the tool's `abortable` and `on_cancel` blocks, commands and programs, if it is fired."""
        self.calls_in_flight = 0
        self.abandoned = False
        """Whether it gave up a thread, an asyncio task or a command's child that had not ended."""
        self._nursery = nursery or trial.background
        self._on_progress = on_progress
        self._kill_after = trial.timing.grace / 2 if hard_kill else math.inf

    # For scenarios

    def now(self) -> float:
        """Seconds since the calls began."""
        return self.trial.probe.now()

    async def sleep(self, seconds: float = math.inf, *, shield: bool = False) -> None:
        """Wait, by default for ever. Cancellation ends the wait unless it is shielded; a signal does not."""
        with trio.CancelScope(shield=shield):
            await trio.sleep(seconds)

    def abortable(self) -> AbstractContextManager[None]:
        """Listen to the abort signal, as a well-written tool would: the block then raises `Aborted`."""
        return self.signal.listening()

    @contextmanager
    def on_cancel(self, stop: Callable[[], object]) -> Iterator[None]:
        """For a sync body: if the call is given up, `stop()` is called, and the block raises `Aborted`."""
        try:
            with self.signal.calling(lambda reason: stop()):
                yield
        finally:
            if self.signal.reason is not None:
                raise Aborted(self.signal.reason)

    def progress(self) -> None:
        """Report that the work is getting on."""
        if trio.lowlevel.in_trio_task():
            self._on_progress()
        else:
            self.trial.token.run_sync_soon(self._on_progress)

    def effect(self, label: str) -> None:
        """Change the world: write the file, send the mail."""
        self.trial.probe.effect(label)

    def spawn(self, body: Callable[["Env"], Awaitable[object]]) -> None:
        """Start `body(env)` and do not wait for it."""

        async def task() -> None:
            with suppress(Aborted), self.trial.probe.running("task", self):
                await body(self)

        self.start_task(task)

    def arguments(self, command: str) -> list[str]:
        """A shell command, ready for `subprocess`. `touch "$EFFECTS/label"` is a side effect."""
        if not self.trial.scenario.real_time:
            raise ValueError(f"{self.trial.scenario.name!r} runs a command, so it needs real_time=True")
        return self.trial.probe.marked(command)

    async def run(self, command: str) -> str:
        """Run a shell command in the strategy's way, and return its output."""
        return await self.run_arguments(self.arguments(command))

    # For strategies

    async def perform(self, work: Work) -> object:
        """Run `work` with no limit. Cancelling signals a thread, kills a program, and reaches asyncio."""
        body = work.body
        if isinstance(body, str):
            with self.trial.probe.running("program", self), self.abortable():
                async with self.trial.state.open_session(deps=self) as session:
                    result = await session.call("execute", {"code": body})
                return result.unwrap()
        if work.kind == "task":
            return await body(self)
        if work.kind == "asyncio":
            body = functools.partial(_on_asyncio, _asyncio_loop(), body)
        return await self._in_thread(body)

    async def _in_thread(self, body: Callable[["Env"], object]) -> object:
        """As a careful user would wait for another thread: pass a cancellation on, and let it unwind."""
        ended = trio.Event()

        def run() -> object:
            try:
                return body(self)
            finally:
                self.trial.token.run_sync_soon(ended.set)

        try:
            return await trio.to_thread.run_sync(run, abandon_on_cancel=True)
        except trio.Cancelled:
            self.signal.abort("interrupted")
            await self._allow(ended.wait, self.trial.timing.grace / 2)
            raise

    async def _allow(self, ending: Callable[[], Awaitable[object]], seconds: float) -> None:
        """Wait for work that was told to stop, and note whether it did."""
        with trio.move_on_after(seconds, shield=True) as waiting:
            await ending()
        self.abandoned = waiting.cancelled_caught

    def start_task(self, task: Callable[[], Awaitable[None]]) -> None:
        """Start what a tool on Trio spawns."""
        self._nursery.start_soon(task)

    async def run_arguments(self, arguments: list[str]) -> str:
        """Run a tool's command, and read its output to the end, as `subprocess.run` does.

        If it is stopped, its whole process group gets TERM and then KILL.
        """
        if sys.platform == "win32":
            raise NotImplementedError("Windows has no process groups")

        async def read_to_end() -> bytes:
            assert process.stdout is not None
            return b"".join([chunk async for chunk in process.stdout])

        with self.abortable():
            process = await trio.lowlevel.open_process(
                arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
            )
            try:
                output = await read_to_end()
                await process.wait()
            except BaseException:
                # The leader is reaped last, so until then the group's id cannot be anyone else's.
                with trio.CancelScope(shield=True), suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                    await self._allow(read_to_end, self._kill_after)
                    os.killpg(process.pid, signal.SIGKILL)
                    await self._allow(read_to_end, self.trial.timing.grace / 4)
                    await process.wait()
                raise
        return output.decode(errors="replace")


@functools.cache
def _asyncio_loop() -> asyncio.AbstractEventLoop:
    """It lasts as long as the trial's process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _on_asyncio(loop: asyncio.AbstractEventLoop, body: Callable[[Env], Any], env: Env) -> object:
    """Block until `body` has ended. Its task is cancelled if the call is given up."""

    async def run() -> object:
        task = asyncio.ensure_future(body(env))
        with env.on_cancel(lambda: loop.call_soon_threadsafe(task.cancel)):
            return await task

    return asyncio.run_coroutine_threadsafe(run(), loop).result()


@asynccontextmanager
async def open_sandbox(trial: Trial) -> AsyncIterator[Runtime | None]:
    """Runs the rivals' programs: this runtime's own sandbox, with all of its limits off."""
    if not trial.scenario.has_programs:
        yield None
        return
    unlimited = CodeMode(timeout=math.inf, compute_time=math.inf, stall_after=math.inf)
    tools = [_through_strategy(trial, work) for work in trial.works]
    async with open_runtime([*tools, unlimited], timeouts=Timeouts(tool=math.inf)) as runtime:
        async with runtime.open_session() as session:
            (await session.call("execute", {"code": "0"})).unwrap()  # start-up is not what is compared
        yield runtime


def _through_strategy(trial: Trial, work: Work) -> Tool:
    async def call(ctx: Context[Any]) -> object:
        ctx.deps.calls_in_flight += 1
        try:
            answer = await trial.strategy.call(trial, work)
        finally:
            ctx.deps.calls_in_flight -= 1
        if answer.status != "ok":
            raise ToolError(f"{work.name}: {answer.status}")
        return answer.value

    return tool(call, name=work.name)
