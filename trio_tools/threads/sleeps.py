"""Cutting another thread's `time.sleep` short, for which Python has no call.

A signal interrupts the sleep, but outside the main thread Python resumes it. Since 3.11 it sleeps *until* a
time, which the kernel reads again at each attempt. So we move that time into the past, and then signal.
"""

import ctypes
import signal
import struct
import sys
import time
from contextlib import suppress

from .waits import Wait, current_wait, read_memory

# A sleep that ends sooner than this is left to end, so that none ends while we work on it.
_MARGIN = 1.0


def cut_short(wait: Wait, thread: int) -> None:
    """Wake `thread`, if it is in a long sleep. The caller keeps it from going on to another wait."""
    if sys.platform != "linux" or wait.wakes_at is None:
        return
    with suppress(OSError):
        seconds, nanoseconds = struct.unpack("ll", read_memory(wait.wakes_at, 16))
        is_long = seconds + nanoseconds / 1e9 > time.monotonic() + _MARGIN
        if is_long and current_wait(wait.thread) == wait and _handle(signal.SIGURG):
            wakes_at = (ctypes.c_long * 2).from_address(wait.wakes_at)
            # The thread needs the GIL to leave `time.sleep`, and no call here could hand that over.
            if wakes_at[0] == seconds and wakes_at[1] == nanoseconds:
                wakes_at[0] = 0
                signal.pthread_kill(thread, signal.SIGURG)


def _handle(number: int) -> bool:
    """Give a signal that is ignored by default a handler that does nothing, unless the host has set one."""
    # `signal.signal` works only in the main thread, and would wake the host's loop.
    pointer, api = ctypes.c_void_p, ctypes.pythonapi
    nothing = ctypes.cast(ctypes.CDLL(None).getpid, pointer).value
    present = ctypes.PYFUNCTYPE(pointer, ctypes.c_int)(("PyOS_getsig", api))(number)
    if present is None:
        api.PyOS_setsig(number, pointer(nothing))
    return present in (None, nothing)
