"""Watching a scenario's own code and processes, without asking the strategy."""

import dataclasses
import math
import os
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import trio

from .. import ToolError
from ..scopes import leaves
from .observation import Effect
from .scenario import Aborted, Work

_MARK = "EFFECTS"


def first_traceback(error: BaseException) -> str:
    """Its last line names the cause, which that of a group does not."""
    return "".join(traceback.format_exception(leaves(error)[0]))


class Probe:
    """Its methods may be called from any thread."""

    def __init__(self, clock: Callable[[], float], folder: Path, keeper: int) -> None:
        self.started: dict[str, object] = {}
        """The `Env` that each tool was given."""
        self.returned: dict[str, object] = {}
        """The values of the tools that ran to their end."""
        self.refused: set[str] = set()
        """The tools that raised `ToolError`, which is how a scenario fails on purpose."""
        self.errors: list[str] = []
        self.last_active = 0.0
        self._clock = clock
        self._folder = folder
        self._keeper = psutil.Process(keeper)
        self._running: dict[object, tuple[str, object]] = {}
        self._effects: list[Effect] = []
        self.start_clock()

    def start_clock(self) -> None:
        self._origin, self._wall_origin = self._clock(), time.time()

    def now(self) -> float:
        # Rounded so that virtual times are exact wherever the clock stood at the start.
        return round(self._clock() - self._origin, 6)

    def watched(self, work: Work) -> Work:
        """`work`, with a body that reports how far it got."""
        body = work.body
        if isinstance(body, str):
            return work

        async def in_task(env: Any) -> object:
            with self._call(work, env):
                return self._note(work, await body(env), env)

        def in_thread(env: Any) -> object:
            with self._call(work, env):
                return self._note(work, body(env), env)

        return dataclasses.replace(work, body=in_thread if work.kind == "thread" else in_task)

    @contextmanager
    def _call(self, work: Work, env: object) -> Iterator[None]:
        self.started[work.name] = env
        try:
            with self.running("task" if work.asyncio else work.kind, env):
                yield
        except ToolError:
            self.refused.add(work.name)
            raise

    def _note(self, work: Work, value: object, env: Any) -> object:
        """A tool that was told to stop may return early. Only its declared value shows that it did not."""
        cancelled = trio.lowlevel.in_trio_task() and trio.current_effective_deadline() == -math.inf
        if not (cancelled or env.signal.reason) or value == work.value:
            self.returned[work.name] = value
        return value

    @contextmanager
    def running(self, kind: str, env: object) -> Iterator[None]:
        key = object()
        self._running[key] = kind, env
        try:
            yield
        except Exception as error:
            bugs = [each for each in leaves(error) if not isinstance(each, Aborted | ToolError)]
            self.errors += map(first_traceback, bugs)
            if bugs:
                raise
            raise leaves(error)[0] from None  # out of the group, if the tool has a nursery of its own
        finally:
            del self._running[key]
            self.last_active = self.now()

    def marked(self, command: str) -> list[str]:
        """The arguments that run `command` so that its descendants can be told from a strategy's helpers."""
        return ["env", f"{_MARK}={self._folder}", "sh", "-c", command]

    def effect(self, label: str) -> None:
        self._effects.append(Effect(label, self.now()))

    def effects(self) -> tuple[Effect, ...]:
        touched = [
            Effect(path.name, round(path.stat().st_mtime - self._wall_origin, 6))
            for path in self._folder.iterdir()
        ]
        return tuple(sorted([*self._effects, *touched], key=lambda effect: effect.at))

    def is_at_work(self, name: str) -> bool:
        """Whether that tool's body, or a task that it started, still runs."""
        return any(env is self.started.get(name) for _, env in list(self._running.values()))

    def still_running(self, *, processes: bool) -> dict[str, int]:
        """How many of each kind: `task`, `thread`, `program` and `process`."""
        kinds = [kind for kind, _ in list(self._running.values())]
        if processes:
            kinds += ["process" for each in self._keeper.children(recursive=True) if self._is_work(each)]
        if kinds:
            self.last_active = self.now()
        return dict(sorted(Counter(kinds).items()))

    def _is_work(self, process: psutil.Process) -> bool:
        """A command's descendant, or anything that computes: a strategy's idle helpers do neither."""
        with suppress(psutil.Error):
            return process.pid != os.getpid() and (
                process.status() == psutil.STATUS_RUNNING or process.environ().get(_MARK) == str(self._folder)
            )
        return False
