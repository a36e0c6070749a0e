"""A Monty session as a worker. Its blocking API runs in a thread, which killing the process sets free."""

from __future__ import annotations

import builtins
import contextlib
import functools
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from importlib import resources
from typing import TypeVar

import psutil
import trio
from pydantic_monty import MemoryFile, MontyError, MontySession, OSAccess

from ...scopes import frozen_time, is_virtual
from ..engine import Answer, Program, Step, WorkerError
from .endings import STAND_INS, Explainer
from .execution import Execution, call_the_host
from .rewriting import BRIDGE, rewrite
from .system import System

T = TypeVar("T")

_SUPPORT = resources.files(__name__.rpartition(".")[0]).joinpath("prelude.py").read_text(encoding="utf-8")
_MAYBE_VARIABLE = re.compile(r"(?<![\w.])[a-z]+(?![\w(])")
_BUILTINS = frozenset(name for name in dir(builtins) if name.islower() and name.isalpha())


async def in_thread(work: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    # A limiter of its own: busy programs must not starve other users of Trio's, nor they the programs.
    with frozen_time():
        return await trio.to_thread.run_sync(
            work, abandon_on_cancel=abandon_on_cancel, limiter=trio.CapacityLimiter(1)
        )


class MontyWorker:
    _execution: Execution
    _write: Callable[[str], None]

    def __init__(self, session: MontySession, token: trio.lowlevel.TrioToken) -> None:
        """Blocks until the pool has a process for `session`, and that process has answered."""
        self._token = token
        self._session = session.__enter__()
        if (pid := session.worker_pid) is None:
            raise ProcessLookupError("its process has ended")
        self.pid = pid
        # Unlike a bare pid, this will not signal a later process that is given the same number.
        self._process = psutil.Process(pid)
        self._in_use = threading.Lock()
        self._prints: deque[str] = deque()
        self._waiting = False
        session.feed_run(f"import {BRIDGE}", os=OSAccess([MemoryFile(f"/{BRIDGE}.py", _SUPPORT)]))
        self._feeds = 1

    @property
    def is_alive(self) -> bool:
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    async def start(self, program: Program, now: float) -> Step:
        self._write = program.write
        return await self._step(functools.partial(self._start, program, System(now, virtual=is_virtual())))

    async def resume(self, answers: Sequence[Answer], now: float) -> Step:
        return await self._step(functools.partial(self._execution.resume, answers, now))

    async def locate(self) -> int | None:
        """Monty cannot be asked where a busy program is; one that waits is at its oldest call."""
        return self._execution.line_of_oldest_call if self._waiting else None

    async def aclose(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        with trio.CancelScope(shield=True):
            await in_thread(self._release)
        self._flush()

    async def _step(self, work: Callable[[], Step]) -> Step:
        def guarded() -> Step:
            with self._in_use:
                return work()

        self._waiting = False
        try:
            step = await in_thread(guarded, abandon_on_cancel=True)
        except (MontyError, RuntimeError) as error:  # the second is Monty's protocol error
            raise WorkerError(f"The Monty worker was lost: {error}") from error
        finally:
            self._flush()
        self._waiting = True
        return step

    def _start(self, program: Program, system: System) -> Step:
        _define_globals(self._session, program)
        self._feeds += 2  # Monty names each source by its number, and that was one too
        self._execution = Execution(
            rewrite(program), Explainer(f"<python-input-{self._feeds - 1}>", program.source), system
        )
        return self._execution.start(
            functools.partial(self._session.feed_start, print_callback=self._on_print)
        )

    def _release(self) -> None:
        with self._in_use, contextlib.suppress(MontyError):
            self._session.__exit__(None, None, None)

    def _on_print(self, stream: str, text: str) -> None:
        self._prints.append(text)
        self._token.run_sync_soon(self._flush, idempotent=True)

    def _flush(self) -> None:
        if text := "".join([self._prints.popleft() for _ in range(len(self._prints))]):
            self._write(text)


def _define_globals(session: MontySession, program: Program) -> None:
    provided = {**STAND_INS, **{name: f"{BRIDGE}.Callee({name!r})" for name in program.functions}}
    lines = ["import asyncio", f"tools = {BRIDGE}_root = {BRIDGE}.connect(*{BRIDGE}_host)"]
    for name, value in provided.items():
        lines += [f"{name} = {value}", f"tools.{name} = getattr(tools, {name!r}, {name})"]
    # Where a top-level name is read further up than it is bound, as in `[id for id in ids]`, Monty reads
    # the built-in unless there is a global of that name.
    for name in _BUILTINS.intersection(_MAYBE_VARIABLE.findall(program.source)):
        lines += [f"try: {name} = {name}", "except NameError: pass"]
    session.feed_run("\n".join(lines), inputs={f"{BRIDGE}_host": (call_the_host, list(program.tools))})
