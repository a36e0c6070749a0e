"""Things that a session or a runtime opens at first use and closes with itself."""

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, TypeVar

import trio

from ..tools import Hosted, close_all

T = TypeVar("T")


async def host(nursery: trio.Nursery, manager: AbstractAsyncContextManager[T], exits: AsyncExitStack) -> T:
    """Enter `manager` in a task of its own, until `exits` unwinds."""
    hosted = Hosted(nursery, manager)
    exits.push_async_callback(close_all, [hosted])
    return await hosted.value()


class Resources:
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
        hosted, self._hosted = self._hosted, {}
        await close_all(hosted.values())
