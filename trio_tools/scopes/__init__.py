"""Time and cancellation, for any Trio code. This layer knows nothing of tools."""

from .clock import ClockHold, SpinBreaker, frozen_time, is_virtual, real_time, wait_until_idle, wall_time
from .deadline import Deadline
from .groups import is_keyboard_interrupt, leaves, open_plain_nursery
from .stall import StalledError, StallScope, fail_after_stall, move_on_after_stall, never_stalls
from .tasks import parked_at, user_line, walk_tasks

__all__ = [
    "ClockHold",
    "Deadline",
    "SpinBreaker",
    "StallScope",
    "StalledError",
    "fail_after_stall",
    "frozen_time",
    "is_keyboard_interrupt",
    "is_virtual",
    "leaves",
    "move_on_after_stall",
    "never_stalls",
    "open_plain_nursery",
    "parked_at",
    "real_time",
    "user_line",
    "wait_until_idle",
    "walk_tasks",
    "wall_time",
]
