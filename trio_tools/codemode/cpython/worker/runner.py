"""Runs programs, in lock step with the host."""

import asyncio
import builtins
import contextlib
import contextvars
import inspect
import itertools
import mmap
import os
import sys
import types
import warnings
from collections.abc import Container
from importlib.machinery import PathFinder
from typing import Any, NoReturn

assert sys.platform == "linux"
# ruff: noqa: E402

from . import compat, endings, files, wire
from .calls import Calls
from .channel import Channel, PretendHost
from .clock import Clock
from .compiler import VALUE, Compiled, compile_program
from .imports import HostLibrary
from .loop import HostLoop, Task, cancel_unless_deadlocked
from .loose_ends import LooseEnds
from .packages import Packages
from .pictures import Pictures
from .places import FILENAME_PREFIX, calling_line, remember_source
from .randomness import Randomness
from .toolbox import Toolbox
from .typos import TypoError
from .values import CONVERTERS, encode, encode_text

_RESERVE = 8 * 2**20
_UNWIND_ITERATIONS = 100
_REHEARSAL = """
found = [await tools.echo(value=1)]
for n in range(2):
    found += await asyncio.gather(tools.echo(n), tools.echo(value=[n]))
{"all": [each for each in found if each]}
"""


class _Stall(BaseException):
    """Unwinds the stack of a stalled program whose variables are to be kept."""


class Runner:
    _host: Channel

    def __init__(self, keep_state: bool, packages: Packages | None, randomness: Randomness) -> None:
        self._packages = packages
        self._pictures = Pictures(lambda png: self._host.send(wire.PICTURE, png))
        self._keep_state = keep_state
        self._clock = Clock()
        self._randomness = randomness
        self._loop = HostLoop(self._wait, self._clock)
        self._calls = Calls(self._loop)
        self._toolbox = Toolbox(self._calls)
        self._loose_ends = LooseEnds(self._calls)
        self._streams = compat.Streams()
        self._context = contextvars.Context()
        self._ending: bytes | None = None
        self._value_is_optional = self._is_waiting = False
        # Address space to give back when memory runs out, so that there is room to say where.
        self._reserve = mmap.mmap(-1, _RESERVE, flags=mmap.MAP_PRIVATE)
        self._clock.install()
        compat.adapt(self._loop, self._run_nested)
        vars(warnings)["_warn_unawaited_coroutine"] = self._loose_ends.on_dropped_coroutine
        if packages is None:
            files.do_without(self._loose_ends.warn)
        else:
            self._pictures.install()
            CONVERTERS.append(self._pictures.convert)
        sys.set_coroutine_origin_tracking_depth(1)

    def rehearse(self) -> None:
        self._host = PretendHost(_REHEARSAL)
        self._run_program(_new_main_module(), 1)

    def serve(self, channel: Channel) -> NoReturn:
        self._host = channel
        HostLibrary(channel).install(self._toolbox, *((self._packages, PathFinder) if self._packages else ()))
        variables = _new_main_module()
        for number in itertools.count(1):
            self._run_program(variables, number)
        raise AssertionError

    def report_place(self) -> NoReturn:
        lines = (line for line, _ in endings.waits(self._loop.pending_tasks()))
        line = None if self._is_waiting else calling_line()
        self._host.send(wire.PLACE, encode_text(line or next(lines, None)))
        os._exit(0)

    def _run_program(self, variables: dict[str, Any], number: int) -> None:
        filename = f"{FILENAME_PREFIX}>" if number == 1 else f"{FILENAME_PREFIX} {number}>"
        self._streams.restore()
        self._loop.activate()
        self._loop.set_exception_handler(self._loose_ends.on_loop_error)
        self._ending = None
        self._value_is_optional = False
        self._filename = self._loose_ends.filename = filename
        source, paths, functions, keywords, seed = self._next_turn()
        if number == 1:  # a replay must not depend on whether this worker has rehearsed
            self._randomness.seed(seed)
            self._calls.ids = itertools.count()
            Task.numbers = itertools.count(1)
        variables.update(self._toolbox.stock(paths, functions, keywords))
        remember_source(filename, source)
        try:
            compiled = compile_program(source, filename, self._toolbox.check, keep_globals=self._keep_state)
        except TypoError as typo:
            self._end(endings.mistyped(typo, keywords))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self._end(endings.unparsable(error))
        else:
            self._execute(compiled, variables)
        self._report_ending()

    def _next_turn(self) -> Any:
        now, date, frozen, news, readings = self._host.next_turn()
        self._clock.begin_turn(now, date, frozen, readings)
        return news

    def _execute(self, compiled: Compiled, variables: dict[str, Any]) -> None:
        loop = self._loop
        main_task = self._context.run(loop.create_task, self._main(compiled, variables))
        try:
            loop.run_until(lambda: self._ending is not None)
        except BaseException as error:  # SystemExit in a task passes through the loop
            self._end_with(error)
        if self._calls.refusing:
            self._unwind_quietly()
        else:
            with contextlib.suppress(_Stall, SystemExit, KeyboardInterrupt):
                self._wind_down(spared={main_task})
                loop.close_generators(only_dropped=self._keep_state)
            self._loose_ends.check_failures(loop.task_lines)
            self._loose_ends.check_leftovers(list(variables.values()))
        self._pictures.finish(self._loose_ends.warn)
        for line, name in compiled.uncalled:
            self._loose_ends.warn(line, f"{name}() was defined but never called, so it did not run.")

    async def _main(self, compiled: Compiled, variables: dict[str, Any]) -> None:
        try:
            value = eval(compiled.code, variables)
            if compiled.code.co_flags & inspect.CO_COROUTINE:
                value = await value
            value = variables.pop(VALUE, value)
            while inspect.isawaitable(value):
                self._value_is_optional = isinstance(value, asyncio.Task)
                value = await value
            self._return(value, compiled.assigned)
        except BaseException as error:
            self._end_with(error, compiled.value_line)
        variables.pop(VALUE, None)
        self._context = contextvars.copy_context()  # kept state includes the decimal module's precision

    def _run_nested(self, main: Any, **options: object) -> Any:
        """Stand in for `asyncio.run`."""
        if not asyncio.iscoroutine(main):
            raise ValueError(f"a coroutine was expected, got {main!r}")
        earlier = set(self._loop.pending_tasks())
        try:
            return self._loop.run_until_complete(main)
        finally:
            if self._ending is None:
                self._wind_down(spared=earlier)
                self._loop.close_generators(only_dropped=True)

    def _wind_down(self, spared: Container[object]) -> None:
        tasks = [task for task in self._loop.pending_tasks() if task not in spared]
        self._loose_ends.check_pending(tasks, self._loop.task_lines)
        self._loop.wind_down(tasks)

    def _unwind_quietly(self) -> None:
        for task in self._loop.pending_tasks():
            cancel_unless_deadlocked(task)
        for _ in range(_UNWIND_ITERATIONS):
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_ready()

    def _wait(self, wake_at: float | None) -> None:
        calls = self._calls
        if calls.refusing or (wake_at is None and not calls.waiting):
            self._stall()
            return
        news = calls.take_news()
        if calls.has_unsent:
            wake_at = self._loop.time()
        timer = b"null" if wake_at is None else b"%a" % float(wake_at)
        if self._clock.readings:
            self._host.send(wire.CLOCK, b"%a" % self._clock.readings)
        self._host.send(wire.STEP, b"[%b,%b,null,[]]" % (news, timer))
        self._is_waiting = True
        answers = self._next_turn()
        self._is_waiting = False
        calls.settle(answers)

    def _stall(self) -> None:
        if self._value_is_optional and self._ending is None:
            self._return(None, None)  # the last line only started a task, which is now a loose end
            return
        self._end({"stalled": endings.waits(self._loop.pending_tasks())})
        if not self._keep_state:
            self._report_ending()
            self._host.receive()  # never returns: the host ends this worker
        self._calls.refusing = True
        self._streams.mute()
        raise _Stall

    def _return(self, value: object, assigned: str | None) -> None:
        if self._ending is None:
            with self._pictures.attaching():
                fields = encode(value, "The program's value"), encode_text(assigned)
            self._ending = b'{"returned":{"value":%b,"assigned":%b}}' % fields

    def _end_with(self, error: BaseException, value_line: int | None = None) -> None:
        if isinstance(error, MemoryError):
            self._reserve.close()
            value_line = None  # there may have been no room for a traceback
        if isinstance(error, SystemExit) and error.code in (None, 0):
            self._return(None, None)
        elif self._ending is None:
            self._end(endings.uncaught(error, self._filename, value_line))

    def _end(self, ending: dict[str, Any]) -> None:
        if self._ending is None:
            self._ending = encode_text(ending)

    def _report_ending(self) -> None:
        assert self._ending is not None
        self._streams.flush()
        # A rehearsal also runs in the fork server, whose descriptors must stay open.
        if self._packages is not None and not isinstance(self._host, PretendHost):
            files.finish(self._loose_ends.warn, keep_state=self._keep_state)
        remarks = encode_text(self._loose_ends.take())
        self._calls.clear()
        self._host.send(wire.STEP, b"[%b,null,%b,%b]" % (self._calls.take_news(), self._ending, remarks))
        self._loop.clear()


def _new_main_module() -> dict[str, Any]:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, asyncio=asyncio)
    return vars(module)
