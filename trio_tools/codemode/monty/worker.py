"""A Monty session as a worker. Its blocking API runs in a thread, which killing the process sets free."""

from __future__ import annotations

import builtins
import contextlib
import functools
import re
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from importlib import resources
from pathlib import Path
from typing import TypeVar

import psutil
import trio
from pydantic_monty import MemoryFile, MontyError, MontySession, OSAccess, SyncSnapshot

from ...processes import is_alive
from ...scopes import frozen_time, is_virtual
from ..engine import Program, Raised, Response, Step, WorkerError
from .corrections import BRIDGE, BUILTINS, DATES, RE, Unsupported
from .endings import STAND_INS, Explainer
from .execution import Execution, call_the_host
from .rewriting import Rewritten
from .system import System

T = TypeVar("T")

_SUPPORT = {
    module: resources.files(__package__)
    .joinpath(f"support{module.removeprefix(BRIDGE)}.py")
    .read_text("utf-8")
    for module in (BRIDGE, BUILTINS, DATES, RE)
}
_TYPES = (
    *(str, bytes, int, bool, float, list, tuple, dict, set, frozenset, range, deque, defaultdict, Counter),
    *(date, datetime, time, timedelta, Decimal, re.Match, re.Pattern),
    *(Exception, ValueError, KeyError, OSError),
    *map(type, (None, len, lambda: None, {}.keys(), {}.values(), {}.items())),
)
_NAMES = {each.__name__: dir(each) for each in _TYPES}
_NAMES.update({name: [*dir(Exception), "kind", "value"] for name in STAND_INS})
_NAMES.update(PosixPath=dir(Path), name=dir(builtins), module=sorted(sys.stdlib_module_names))
_MEMBERS = {owner: f" {' '.join(names)} " for owner, names in _NAMES.items()}
_MAYBE_VARIABLE = re.compile(r"(?<![\w.])[a-z]+(?![\w(])")
_BUILTIN_NAMES = frozenset(name for name in dir(builtins) if name.islower() and name.isalpha())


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
        self._feeds = 0  # Monty names each source by its number
        self._loaded: set[str] = set()
        self._load(BRIDGE)

    @property
    def is_alive(self) -> bool:
        return is_alive(self._process)

    async def start(self, program: Program, now: float) -> Step:
        self._write = program.write
        return await self._step(functools.partial(self._start, program, System(now, virtual=is_virtual())))

    async def resume(self, responses: Sequence[Response], now: float) -> Step:
        return await self._step(functools.partial(self._execution.resume, responses, now))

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
        try:
            rewritten = Rewritten(program)
        except Unsupported as refusal:
            return _refusal("NotImplementedError", str(refusal), refusal.line)
        except SyntaxError as error:
            return _refusal(type(error).__name__, error.msg, error.lineno)
        except ValueError as error:  # a lone surrogate
            return _refusal("SyntaxError", str(error), None)
        except (RecursionError, MemoryError):
            return _refusal("SyntaxError", "the program is nested too deeply", None)
        # Monty takes a millisecond or two to load each, so only a program that needs one waits for it.
        if BUILTINS in rewritten.source:
            self._load(BUILTINS, f"{BUILTINS}.MEMBERS.update({_MEMBERS!r})")
        for module in (DATES, RE):
            if module in rewritten.source:
                self._load(module)
        self._feeds += 1
        arguments = call_the_host, list(program.tools), rewritten.definitions
        self._session.feed_run(_globals(program), inputs={f"{BRIDGE}_host": arguments})
        explainer = Explainer(f"<python-input-{self._feeds}>", program.source, rewritten)
        self._execution = Execution(rewritten, explainer, system)
        return self._execution.start(self._feed)

    def _feed(self, source: str) -> SyncSnapshot:
        self._feeds += 1
        return self._session.feed_start(source, print_callback=self._on_print)

    def _load(self, module: str, *then: str) -> None:
        if module not in self._loaded:
            self._loaded.add(module)
            self._feeds += 1
            files = OSAccess([MemoryFile(f"/{module}.py", _SUPPORT[module])])
            self._session.feed_run("\n".join([f"import {module}", *then]), os=files)

    def _release(self) -> None:
        with self._in_use, contextlib.suppress(MontyError):
            self._session.__exit__(None, None, None)

    def _on_print(self, stream: str, text: str) -> None:
        self._prints.append(text)
        self._token.run_sync_soon(self._flush, idempotent=True)

    def _flush(self) -> None:
        if text := "".join([self._prints.popleft() for _ in range(len(self._prints))]):
            self._write(text)


def _refusal(type: str, message: str, line: int | None) -> Step:
    return Step([], ending=Raised("parse_error", type, message, line))


def _globals(program: Program) -> str:
    """Source that defines what a program expects to find."""
    provided = {**STAND_INS, **{name: f"{BRIDGE}.Callee({name!r})" for name in program.functions}}
    lines = ["import asyncio", f"tools = {BRIDGE}_root = {BRIDGE}.connect(*{BRIDGE}_host)"]
    for name, value in provided.items():
        lines += [f"{name} = {value}", f"tools.{name} = getattr(tools, {name!r}, {name})"]
    # Where a top-level name is read further up than it is bound, as in `[id for id in ids]`, Monty reads
    # the built-in unless there is a global of that name.
    for name in _BUILTIN_NAMES.intersection(_MAYBE_VARIABLE.findall(program.source)):
        lines += [f"try: {name} = {name}", "except NameError: pass"]
    return "\n".join(lines)
