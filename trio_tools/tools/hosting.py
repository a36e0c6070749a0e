"""Keeping an async context manager open in a task of its own."""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Generic, TypeVar

import trio
from exceptiongroup import BaseExceptionGroup

from ..scopes import is_keyboard_interrupt

T = TypeVar("T")
_log = logging.getLogger("trio_tools")


class Hosted(Generic[T]):
    """Enters `manager` in a new task, and stays inside it, shielded, until `close_all`.

    So a manager may hold a nursery open, outlive the task that asked for it, and stay up while the calls
    that use it unwind. Its owner must pass it to `close_all`, whatever happens.
    """

    _value: T

    def __init__(self, nursery: trio.Nursery, manager: AbstractAsyncContextManager[T]) -> None:
        self._name = type(manager).__name__
        self._scope = trio.CancelScope(shield=True)
        self._settled = trio.Event()  # it has been entered, or has failed to be
        self._closing = trio.Event()
        self._closed = trio.Event()
        self._entered = False
        self._error: BaseException | None = None
        nursery.start_soon(self._host, manager, name=f"trio_tools host of {self._name}")

    @property
    def failed_to_enter(self) -> bool:
        return self._settled.is_set() and not self._entered

    async def value(self) -> T:
        """What the manager yielded; raises what kept it from doing so."""
        if not self._settled.is_set():
            await self._settled.wait()
        if not self._entered:
            raise self._error or trio.ClosedResourceError(f"{self._name} was closed while it started")
        return self._value

    @trio.lowlevel.enable_ki_protection
    async def _host(self, manager: AbstractAsyncContextManager[T]) -> None:
        try:
            with self._scope:
                async with manager as self._value:
                    self._entered = True
                    self._settled.set()
                    await self._closing.wait()
        except BaseException as error:
            if is_keyboard_interrupt(error):
                raise
            self._error = error
            if self._entered and not self._closing.is_set():
                _log.exception("%s crashed; the error is raised again when its owner closes", self._name)
        finally:
            self._settled.set()
            self._closed.set()


async def close_all(hosted: Iterable[Hosted[Any]]) -> None:
    """Exit them side by side, and raise what they raised since they were entered.

    If this task is cancelled, so are their exits; it still waits for them.
    """
    members = list(hosted)
    for member in members:
        member._closing.set()
        if not member._entered:
            member._scope.cancel()
    try:
        for member in members:
            await member._closed.wait()
    finally:
        with trio.CancelScope(shield=True):
            unfinished = [member for member in members if not member._closed.is_set()]
            for member in unfinished:
                member._scope.cancel()
            for member in unfinished:
                await member._closed.wait()
        errors = [member._error for member in members if member._entered and member._error]
        if errors:
            raise errors[0] if len(errors) == 1 else BaseExceptionGroup("errors while closing", errors)


async def host(nursery: trio.Nursery, manager: AbstractAsyncContextManager[T], exits: AsyncExitStack) -> T:
    """Enter `manager` in a task of its own, until `exits` unwinds."""
    hosted = Hosted(nursery, manager)
    exits.push_async_callback(close_all, [hosted])
    return await hosted.value()


class Resources:
    """Managers that are entered at first use, and exited with their owner."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._hosted: dict[Hashable, Hosted[Any]] = {}
        self._closed = False

    async def get(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise trio.ClosedResourceError("the owner of this resource is closed")
        hosted: Hosted[T] | None = self._hosted.get(key)
        if hosted is None or hosted.failed_to_enter:
            hosted = self._hosted[key] = Hosted(self._nursery, factory())
        return await hosted.value()

    async def aclose(self) -> None:
        self._closed = True
        hosted = list(self._hosted.values())
        self._hosted.clear()
        await close_all(hosted)
