"""Time and cancellation, for any Trio code. This layer knows nothing of tools."""

from .alarms import Alarm, Alarms
from .clock import ClockHold, frozen_time, is_virtual, real_time
from .deadline import Deadline
from .groups import is_keyboard_interrupt, leaves, open_plain_nursery
from .settings import check_count, check_seconds
from .spin import SpinBreaker, wait_until_idle
from .stall import StalledError, StallScope, fail_after_stall, move_on_after_stall
from .tasks import parked_at, walk_tasks
from .waiting import wait_forwarding_cancel

__all__ = [
    "Alarm",
    "Alarms",
    "ClockHold",
    "Deadline",
    "SpinBreaker",
    "StallScope",
    "StalledError",
    "check_count",
    "check_seconds",
    "fail_after_stall",
    "frozen_time",
    "is_keyboard_interrupt",
    "is_virtual",
    "leaves",
    "move_on_after_stall",
    "open_plain_nursery",
    "parked_at",
    "real_time",
    "wait_forwarding_cancel",
    "wait_until_idle",
    "walk_tasks",
]
