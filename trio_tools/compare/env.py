"""How a scenario's code reaches the world, whichever strategy runs it."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress

import trio

from .abort import Aborted, Signal
from .commands import run_in_group
from .sandbox import run_program
from .scenario import Work
from .strategy import Trial


class Env:
    """The one argument of a tool's body. A strategy makes one for each call.

    As it stands, it behaves like an ordinary event loop: a spawned task belongs to nobody. A strategy with
    its own way to start tasks or commands overrides `start_task` or `run_arguments`.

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
        """Stops the tool's `abortable` blocks, commands and programs, if the strategy fires it."""
        self.calls_in_flight = 0
        self._nursery = nursery or trial.background
        self._on_progress = on_progress
        self._hard_kill = hard_kill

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

    def progress(self) -> None:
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
            with suppress(Aborted), self.trial.probe.running("task"):
                await body(self)

        self.start_task(task)

    async def run(self, command: str) -> str:
        """Run a shell command and return its output. `touch "$EFFECTS/label"` is a side effect."""
        if not self.trial.scenario.real_time:
            raise ValueError(f"{self.trial.scenario.name!r} runs a command, so it needs real_time=True")
        return await self.run_arguments(self.trial.probe.marked(command))

    # For strategies

    async def perform(self, work: Work) -> object:
        """Run `work` with no limit. Cancelling abandons a thread and kills a program."""
        if isinstance(work.body, str):
            with self.trial.probe.running("program"), self.abortable():
                return await run_program(self, work.body)
        if work.kind == "thread":
            return await trio.to_thread.run_sync(work.body, self, abandon_on_cancel=True)
        return await work.body(self)

    def start_task(self, task: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(task)

    async def run_arguments(self, arguments: list[str]) -> str:
        with self.abortable():
            return await run_in_group(arguments, self.trial.timing.grace / 2 if self._hard_kill else math.inf)
