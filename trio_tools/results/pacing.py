"""Spreading large values over ticks of the event loop, which runs every task that is ready in one tick."""

from collections.abc import Callable

import trio

from ..scopes import never_stalls
from .data import Data, as_data

_LARGE = 2**16
_MOST_IN_A_TICK = 4 * 2**20  # up to about 20 ms of converting, and of journalling


class _Tick:
    def __init__(self) -> None:
        self.size = 0
        self.queue = trio.Lock()

    def add(self, size: int) -> None:
        if not self.size:
            trio.lowlevel.current_trio_token().run_sync_soon(setattr, self, "size", 0)
        self.size += size


_ticks = trio.lowlevel.RunVar[_Tick | None]("tick")


@never_stalls
async def paced_data(returned: object, cancelled: Callable[[], bool]) -> Data:
    """`as_data` on the loop. It waits, and can be cancelled, only if this tick has had its share already."""
    if not trio.lowlevel.in_trio_task():
        return as_data(returned, cancelled)
    if (tick := _ticks.get(None)) is None:
        _ticks.set(tick := _Tick())
    if tick.size > _MOST_IN_A_TICK and not _is_small(returned):
        async with tick.queue:
            while tick.size > _MOST_IN_A_TICK:
                await trio.lowlevel.checkpoint()
    data = as_data(returned, cancelled)
    if data.size > _LARGE:
        tick.add(data.size)
    return data


def _is_small(value: object) -> bool:
    return len(value) <= _LARGE if isinstance(value, str) else isinstance(value, (int, float, type(None)))
