"""Cutting another thread's `time.sleep` short, for which Python has no call.

A signal interrupts the sleep, but outside the main thread Python resumes it. Since 3.11 it sleeps *until* a
time, which the kernel reads again at each attempt. So we move that time into the past, and then signal.

That time is on the sleeper's C stack, so it must be certain that the sleeper is still there. It is only for
`time.sleep` itself, which cannot return without the GIL. Any other sleep is left to end.
"""

import ctypes
import dis
import inspect
import signal
import struct
import sys
import time
from contextlib import suppress
from types import BuiltinFunctionType, FrameType
from typing import Any

from .waits import Wait, current_wait, read_memory

# A sleep that ends sooner than this is left to end, so that none ends while we work on it.
_MARGIN = 1.0


def cut_short(wait: Wait, thread: int, frame: FrameType) -> None:
    """Wake `thread`, if `frame` is in a long sleep. The caller keeps it from going on to another wait."""
    # A free-threaded build may have a GIL now, and drop it when an import ends.
    if sys.platform != "linux" or wait.wakes_at is None or "t" in sys.abiflags or not _calls_sleep(frame):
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


def _calls_sleep(frame: FrameType) -> bool:
    """Whether it is calling a name, plain or dotted, that stands for the built-in `time.sleep`."""
    callee = None
    if sys.version_info >= (3, 11):
        *earlier, call = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
        # What is called begins where the call does in the source, and no argument can.
        for step in (each for each in earlier if _start(each) == _start(call) and None not in _start(each)):
            if step.opname == "LOAD_GLOBAL":
                callee = frame.f_globals.get(step.argval)
            elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and isinstance(step.argval, str):
                callee = frame.f_locals.get(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                callee = inspect.getattr_static(callee, step.argval, None)
            elif step.opname not in ("PUSH_NULL", "PRECALL", "EXTENDED_ARG"):
                callee = None
    # Not `is time.sleep`, which may have been patched.
    return type(callee) is BuiltinFunctionType and callee.__self__ is time and callee.__name__ == "sleep"


def _start(instruction: Any) -> tuple[int | None, int | None]:
    return instruction.positions.lineno, instruction.positions.col_offset


def _handle(number: int) -> bool:
    """Give a signal that is ignored by default a handler that does nothing, unless the host has set one."""
    # `signal.signal` works only in the main thread, and would wake the host's loop.
    pointer, api = ctypes.c_void_p, ctypes.pythonapi
    nothing = ctypes.cast(ctypes.CDLL(None).getpid, pointer).value
    present = ctypes.PYFUNCTYPE(pointer, ctypes.c_int)(("PyOS_getsig", api))(number)
    if present is None:
        api.PyOS_setsig(number, pointer(nothing))
    return present in (None, nothing)
