"""A pool of Monty processes as an engine."""

from __future__ import annotations

import math
import sys
from typing import Any

import psutil
import trio
from pydantic_monty import Monty, MontyError, MontySession

from ..engine import EngineOptions, WorkerError
from .worker import MontyWorker, in_thread

_CHECKOUT_TIMEOUT = 30
_BACKSTOP_MARGIN = 5

# What the model is told of Monty's Python. The tests check each claim against Monty itself.
MODULES = (
    "asyncio base64 binascii bisect collections colorsys copy csv dataclasses datetime decimal fnmatch "
    "functools hashlib itertools json keyword math os.path pathlib random re statistics sys time tomllib "
    "typing unicodedata"
)
MISSING_BUILTINS = "ascii bytearray callable dir exit globals super vars"
MISSING_MEMBERS = "sys.exit collections.OrderedDict dataclasses.asdict typing.TypedDict typing.NamedTuple"
ASYNCIO = "gather create_task wait sleep run"

LANGUAGE_NOTES = (
    "This is a subset of Python. It has no `yield`, `del`, `async with`, `async for`, `except*`, decorators "
    "on methods (`@property`), subclasses of exceptions or of built-in types, or ordering by `__lt__`. "
    "Methods are not values: write `key=lambda k: d[k]`, not `key=d.get` or `str.lower`. An exception takes "
    "one string. Classes cannot define `__bool__`, `__len__` or `__getattr__`. `re.sub` takes no function.",
    "Sets keep insertion order, `__del__` never runs, and some errors and `repr`s are worded differently.",
    f"Missing built-ins: {MISSING_BUILTINS}. Also missing: {MISSING_MEMBERS}.",
    f"The only modules, some of them partial: {MODULES}. Local time is UTC.",
    f"`asyncio` has only: {ASYNCIO}. Tasks cannot be cancelled, and `gather` has no `return_exceptions`: "
    "catch errors inside an `async def` instead.",
    "A failed call raises `ToolError`, or its subclasses `ToolTimeoutError` and `Denied`. Their `repr`s "
    "show OSError's family.",
    "Values cross as JSON: tuples and sets become lists, and dates text. A tool's Decimal arrives as a "
    "`decimal.Decimal`, which does not mix with a float, and its duration as a `timedelta`.",
)


class MontyEngine:
    language_notes = LANGUAGE_NOTES

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._pool = Monty(
            # No spares: closing the pool does not wait for one that is starting, which can stay a zombie.
            min_processes=0,
            max_processes=options.max_workers + 1,  # one that is being killed still counts
            checkout_timeout=_CHECKOUT_TIMEOUT,
            max_checkouts_per_worker=1,
        )

    async def __aenter__(self) -> MontyEngine:
        await in_thread(self._pool.__enter__)
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        with trio.CancelScope(shield=True):
            await in_thread(lambda: self._pool.__exit__(None, None, None))

    async def new_worker(self, folder: object = None) -> MontyWorker:
        token = trio.lowlevel.current_trio_token()
        try:
            return await in_thread(lambda: MontyWorker(self._checkout(), token))
        except (MontyError, OSError, RuntimeError, psutil.Error) as error:
            message = f"No Monty worker could be started: {error}"
            raise WorkerError(message, kind="sandbox_unavailable") from error

    def _checkout(self) -> MontySession:
        backstop = self._options.compute_time + _BACKSTOP_MARGIN
        return self._pool.checkout(
            limits={
                "max_memory": self._options.memory,
                # The host's limit comes first. This one ends a busy worker whose host was killed.
                "max_feed_duration_secs": backstop if backstop < math.inf else None,
                # Monty's count includes readings of the clock and spans programs; the host counts calls.
                "max_suspensions": sys.maxsize,
            },
            os_policy={"datetime": "call_host", "sleep": "call_host", "process_time": "elapsed"},
            assert_message_annotations=False,
            # Each line is sent at once, so that it survives a kill.
            print_flush_interval=0,
        )
