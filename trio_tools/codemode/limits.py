"""What a program may use, and how a model is told."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .engine import EngineOptions, WorkerError
from .workspace import LIMITS

MAX_OUTPUT = 16 * 2**20
MAX_OUTPUT_LINES = 1_000_000
MAX_EXTENSION_CALLS = 100_000
MAX_SEARCHES = 1000
MAX_ARGUMENTS = 512 * 2**20  # the host keeps every call's arguments, to report them
MAX_RESULTS = 512 * 2**20  # and every call's result
MAX_IMAGES = 20
LEAST_MEMORY = 16 * 2**20

# A small item costs the host many times the bytes that it takes to send.
MAX_CONTAINERS = 1_000_000
_CONTAINER_COST, _ITEM_COST = 96, 48


@dataclass(frozen=True)
class Options(EngineOptions):
    """Those of a `CodeMode`, checked."""

    hide: bool
    timeout: float | None
    stall_after: float | None
    idle_timeout: float

    @property
    def memory_in_words(self) -> str:
        return f"{self.memory / 2**20:,.0f} MiB"

    def sentences(self) -> Iterator[str]:
        yield f"At most {self.max_calls:,} tool calls and {self.memory_in_words} of memory."
        if self.compute_time < math.inf:
            yield f"At most {self.compute_time:g} s of computing; waiting for tools is not counted."
        if self.timeout is not None and self.timeout < math.inf:
            yield f"At most {self.timeout:g} s in all, tool calls included."
        if self.keep_state:
            yield "Variables and functions are kept from one program to the next."
        else:
            yield "Each program starts afresh: no variable is kept."
        if self.access.has_files:
            yield f"At most {LIMITS} in the working directory."


def weigh(json: bytes | bytearray) -> int:
    """Estimate, without parsing it, the memory that a worker's JSON will take; refuse it if too much."""
    containers = json.count(b"[") + json.count(b"{")
    if containers > MAX_CONTAINERS:
        raise too_much(f"it holds more than {MAX_CONTAINERS:,} lists and dicts, or brackets in text")
    return len(json) + _CONTAINER_COST * containers + _ITEM_COST * json.count(b",")


def too_much(reason: str) -> WorkerError:
    return WorkerError(
        f"A value cannot leave the sandbox: {reason}. Send less at once.", kind="unusable_value"
    )
