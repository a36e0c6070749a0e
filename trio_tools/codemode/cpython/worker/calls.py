"""The calls that a program has made and the host has yet to answer."""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

from . import wire
from .values import encode


class ToolError(Exception):
    """A call did not succeed. `kind` says why, and `value` is whatever the tool returned all the same."""

    __module__ = "tools"
    kind = "tool_failure"
    value: Any = None


class ToolTimeoutError(ToolError, TimeoutError):
    __module__ = "tools"
    kind = "timeout"


# Before Python 3.11, asyncio has a TimeoutError of its own.
_TIMEOUT: type[ToolError] = ToolTimeoutError
if asyncio.TimeoutError is not TimeoutError:
    _TIMEOUT = type("ToolTimeoutError", (ToolTimeoutError, asyncio.TimeoutError), {"__module__": "tools"})


class Denied(ToolError):
    __module__ = "tools"
    kind = "denied"


EXCEPTIONS = {error.__name__: error for error in (ToolError, ToolTimeoutError, Denied)}
_BY_KIND: dict[str, type[ToolError]] = {"timeout": _TIMEOUT, "denied": Denied}


class Calls:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.ids = itertools.count()
        self._unsent: dict[int, bytes] = {}
        self._cancelled: list[int] = []
        self.waiting: dict[int, asyncio.Future[Any]] = {}
        self.unstarted: dict[int, tuple[Any, int | None]] = {}
        self.refusing = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def new(self, name: str, args: object, kwargs: object, line: int | None) -> Coroutine[Any, Any, Any]:
        id = next(self.ids)
        coroutine: Any = self._call(id, name, args, kwargs, line)
        coroutine.__qualname__ = name
        self.unstarted[id] = coroutine, line
        return coroutine  # type: ignore[no-any-return]

    def is_call(self, coroutine: Any) -> bool:
        return coroutine.cr_code is Calls._call.__code__

    async def _call(self, id: int, name: str, args: object, kwargs: object, line: int | None) -> Any:
        self.unstarted.pop(id, None)
        if self.refusing:
            raise asyncio.CancelledError
        self._unsent[id] = encode((id, name, args, kwargs, line), f"An argument of {name}")
        future = self.waiting[id] = asyncio.Future(loop=self._loop)
        try:
            return await future
        finally:
            if self.waiting.pop(id, None) is not None and self._unsent.pop(id, None) is None:
                self._cancelled.append(id)

    def take_news(self) -> bytes:
        """Return the first two fields of a step: as many new calls as fit, and the cancelled ones."""
        batch = []
        size = 0
        for id, call in list(itertools.islice(self._unsent.items(), wire.MAX_CALLS_IN_STEP)):
            size += len(call)
            if size > wire.MAX_VALUE:
                break
            batch.append(call)
            del self._unsent[id]
        cancelled, self._cancelled = self._cancelled, []
        return b"[%b],%a" % (b",".join(batch), cancelled)

    def settle(self, answers: list[tuple[int, str | None, Any]]) -> None:
        for id, failure, value in answers:
            future = self.waiting.pop(id, None)
            if future is None or future.done():
                continue
            if failure is None:
                future.set_result(value)
            else:
                error = _BY_KIND.get(failure, ToolError)(value[0])
                error.kind = failure
                error.value = value[1]
                future.set_exception(error)

    def clear(self) -> None:
        self._unsent.clear()
        self.waiting.clear()
        self.unstarted.clear()
        self.refusing = False
