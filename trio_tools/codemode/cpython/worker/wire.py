"""What the host, the fork server and the workers agree on."""

import os
import struct
import sys
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

# Host to fork server: a verb and a worker's number, with descriptors attached.
ORDER = struct.Struct("!cQ")
FORK = b"F"  # with the worker's channel and its output pipe
FORK_SPARE = b"S"  # the same, but there is time to warm it up
KILL = b"K"  # optionally with a socket, which gets the exit status once the worker is gone
PAUSE = b"P"
CONTINUE = b"C"
LOCATE = b"L"  # has the worker send PLACE and exit

# Between the host and a worker: a kind and a length, then that many bytes.
HEADER = struct.Struct("!cQ")
READY = b"R"  # worker: its process id, or why it could not be confined
STEP = b"S"  # worker: [calls, cancelled, wake_at, ending, warnings]
NEED = b"N"  # worker: ["module" or "zone" or "zones", name]
PLACE = b"W"  # worker: the line that the program is at, or null
PICTURE = b"I"  # worker: a PNG to attach to the result
ENTER = b"e"  # host: this byte alone, with the workspace's descriptor. With files, it comes before READY.
RUN = b"r"  # host: [now, frozen, source, tool paths, function names]
RESUME = b"a"  # host: [now, frozen, [[id, failure, value], ...]]; a failure has [message, value]
FOUND = b"f"  # host: what was needed, marshalled

MAX_FRAME = 16 * 2**20
MAX_VALUE = MAX_FRAME - 2**20  # leaves room for the rest of a step
MAX_CALLS_IN_STEP = 1000

OUT_OF_MEMORY = 71  # the exit status of a worker with too little memory left to say so

_QUICK_ROUND = 400e-6
_LONGEST_REST = 255


class Polling:
    """Polls the channel while that pays: a quick peer answers sooner than a sleeping process wakes.

    It pays only if whole rounds are quick. With slow tools it would burn a core for a small share of their
    time, and on a busy core each yield gives a time slice away. So each slow round doubles the rest from it.
    """

    def __init__(self) -> None:
        self._round_began: float | None = None  # if it polled in that round
        self._rest = self._rounds_to_skip = 0

    def poll(self, attempt: Callable[[], T | None]) -> T | None:
        """Call this once a round. Return what `attempt` found, or `None` if the caller should sleep."""
        now = monotonic()
        if self._round_began is not None:
            if now - self._round_began < _QUICK_ROUND:
                self._rest //= 2
            else:
                self._rounds_to_skip, self._rest = self._rest, min(2 * self._rest + 1, _LONGEST_REST)
        if self._rounds_to_skip:
            self._round_began = None
            self._rounds_to_skip -= 1
            return None
        self._round_began = now
        while not (found := attempt()) and monotonic() - now < _QUICK_ROUND:
            if sys.platform != "win32":  # for type checkers
                os.sched_yield()
        return found
