"""Turning what a tool returns into data, once, for the text, the journal and programs to read."""

import dataclasses
import time
from collections.abc import Callable
from types import NoneType
from typing import Any

import trio

from ..scopes import never_stalls
from .measuring import Measure, NotOnePieceError, size_of_int, size_of_record
from .pieces import Conversion, Steps, finish
from .reply import Image, Reply, images_in
from .text import TextLimit, clip
from .writing import dump, may_spell_bytes

_LARGE = 2**16
_MOST_IN_A_TICK = 4 * 2**20  # up to about 20 ms of converting, and of journalling


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Data:
    """A value, and the one copy of it that every reader gets. `as_data` makes it."""

    value: Any
    """What the tool returned, or its `Reply` held, with iterators read into lists."""
    size: int = 0
    """As the size limit counts it: about the bytes of memory that the value takes."""
    _json: bytes | None = None  # a string cannot change, so its copy can wait until somebody reads it
    _shown: bytes | None = None  # the whole text
    stand_ins: tuple[str, ...] = ()
    """The types in it that are not data. Each object's `repr` stands in for it."""
    images: tuple[Image, ...] = ()
    """The images that the value is, or holds as direct items."""
    reply: Reply | None = None
    """The `Reply` that held the value."""

    @property
    def json(self) -> bytes:
        """The value as JSON, which may hold `NaN` and `Infinity`. Bytes are `{"$bytes": base64}`."""
        return self._json or dump(self.value)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a model must know to read `text`."""
        if not self.stand_ins or (self.reply is not None and self.reply.text is not None):
            return ()
        kinds = ", ".join(self.stand_ins[:10])
        return (f"A repr, which may leave things out, stands in for what is not data: {kinds}.",)

    def text(self, limit: TextLimit | None = None) -> str:
        """A string as it is, `None` as nothing, and anything else as JSON, which is cut to `limit`."""
        if isinstance(self.value, (str, NoneType)) and not (limit and self._shown):
            return str.__str__(self.value or "")
        shown = self._shown or self.json
        return shown.decode() if limit is None else clip(shown, limit.bytes, limit.lines)


def as_data(returned: object, cancelled: Callable[[], bool] | None = None) -> Data:
    """Turn what a tool returned into data. It runs the value's own code, so call it where the tool ran.

    Raises `ToolError` for a value past the size limit, or if a slow one is still being read when
    `cancelled()` is true; and whatever an iterator in the value raises. A `Data` is returned as it is.
    """
    if data := _ready(returned, _MOST_IN_A_TICK):
        return data
    conversion = Conversion(cancelled, reads_iterators=True)
    return finish(_steps(returned, conversion), conversion)


@never_stalls
async def paced_data(returned: object, cancelled: Callable[[], bool] | None = None) -> Data:
    """`as_data` on an event loop. It waits, and can be cancelled, only where large values need the time."""
    if data := _ready(returned, _LARGE):
        return data
    data, paused = await _in_stretches(returned, cancelled)
    if not paused or isinstance(data.value, (str, bytes)):
        return data
    # Another task may have changed it during a pause, and left us with half of each state.
    again, _ = await _in_stretches(data.value, cancelled)
    return data if again.json == data.json else as_data(data.reply or data.value, cancelled)


async def _in_stretches(returned: object, cancelled: Callable[[], bool] | None) -> tuple[Data, bool]:
    """The data, and whether other tasks ran while it was being made."""
    conversion = Conversion(cancelled, reads_iterators=True)
    steps, tick, paused = _steps(returned, conversion), _current_tick(), False
    while True:
        if tick.size > _MOST_IN_A_TICK and (paused or not _is_small(returned)):
            await tick.wait_for_room()
        conversion.begin_stretch()
        try:
            next(steps)
            while time.monotonic() < conversion.due:
                next(steps)
        except StopIteration as stop:
            if stop.value.size > _LARGE:
                tick.add(stop.value.size)
            return stop.value, paused
        tick.add(_MOST_IN_A_TICK + 1)
        paused = True


def _is_small(value: object) -> bool:
    measure = Measure((), reads_iterators=True)
    measure.most = _LARGE
    try:
        measure.add(value)
    except (NotOnePieceError, RecursionError):
        return False
    return not measure.unopened


def peek(value: object) -> Data:
    """`as_data` for a value that is somebody else's to use, such as arguments: it reads no iterator."""
    if type(value) is str:
        return Data(value)
    if data := _ready(value, _LARGE):
        return data
    conversion = Conversion(None, reads_iterators=False)
    try:
        return finish(_value_steps(value, conversion), conversion)
    except Exception:
        return Data(f"<{type(value).__name__} that cannot be shown>")


def render_value(value: object) -> str:
    """The text for any value. It never raises, and leaves the value as it was."""
    return peek(value).text()


def _ready(value: Any, most: int) -> Data | None:
    """The data of a scalar or a flat record, as most values are, unless its size is over `most`."""
    kind = type(value)
    if kind is str or kind is int:
        size = len(value) if kind is str else size_of_int(value)
        return Data(value, size) if size <= most else None
    if kind in (NoneType, bool, float):
        return Data(value)
    if kind is dict and (flat := size_of_record(value)) is not None and flat <= most:
        return None if may_spell_bytes(json := dump(value)) else Data(value, flat, json)
    return value if kind is Data else None


def _steps(returned: object, conversion: Conversion) -> Steps[Data]:
    if not isinstance(returned, Reply):
        return _ready(returned, _MOST_IN_A_TICK) or (yield from _value_steps(returned, conversion))
    data = yield from _steps(returned.value, conversion)
    data.reply = returned if data.value is returned.value else dataclasses.replace(returned, value=data.value)
    return data


def _value_steps(value: object, conversion: Conversion) -> Steps[Data]:
    value, json, text = yield from conversion.steps(value)
    images = images_in(value) if conversion.measure.has_images else ()
    return Data(value, conversion.measure.size, json, text, tuple(conversion.stand_ins), images)


class _Tick:
    """How much has been converted in this tick of Trio's loop, which runs every task that is ready."""

    def __init__(self) -> None:
        self.size = 0
        self._queue = trio.Lock()

    def add(self, size: int) -> None:
        if not self.size:
            trio.lowlevel.current_trio_token().run_sync_soon(setattr, self, "size", 0)
        self.size += size

    async def wait_for_room(self) -> None:
        async with self._queue:
            while self.size > _MOST_IN_A_TICK:
                await trio.lowlevel.checkpoint()


class _AsyncioTick:
    """The same for one value on an asyncio loop, where `on_asyncio` runs a tool."""

    size = 0

    def add(self, size: int) -> None:
        self.size = size

    async def wait_for_room(self) -> None:
        import asyncio  # which is slow to import, and loaded by now

        await asyncio.sleep(0)


_ticks = trio.lowlevel.RunVar[_Tick | None]("tick")


def _current_tick() -> _Tick | _AsyncioTick:
    if not trio.lowlevel.in_trio_task():
        return _AsyncioTick()
    if (tick := _ticks.get(None)) is None:
        _ticks.set(tick := _Tick())
    return tick
