"""Raising an exception in another thread, exactly where a blocking C call returns.

`PyThreadState_SetAsyncExc` alone is not exact. The thread may have moved on since we looked. And the
interpreter looks for the exception only after a call that succeeds: if the wait ends in an error, or is
the step of a `for`, the exception lands later, in a `finally` block or after the next line.

So we first set a trap: a tracing callback that the thread runs before anything else when it is back in
Python. The callback holds the thread while we look and act. Being Python code, it also gives a pending
exception a place to land. Nothing is traced until then.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType


class ThreadCancelled(BaseException):
    """Raised at a wait in a sync tool that is cancelled. Like `trio.Cancelled`, it must propagate."""


def can_trap() -> bool:
    return sys.implementation.name == "cpython" and getattr(sys, "_is_gil_enabled", lambda: True)()


class Trap:
    """Made in the thread to be cancelled. Another thread holds `lock`, and calls `set` and then `fire`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.lock = threading.RLock()
        self.fired = False
        self._tracer = _Tracer()
        self._is_set = self._is_pending = self._moved = False

    def set(self, frame: FrameType) -> bool:
        """If true, the thread cannot get past its instruction in `frame` until `lock` is released."""
        if self._is_pending:
            return False
        self._moved = False
        self._is_set = self._tracer.start(frame, self.spring)
        return self._is_set

    def fire(self, frame: FrameType, instruction: int) -> bool:
        """Make the thread raise `ThreadCancelled` at `instruction`, if it is still there."""
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        thread, exception = ctypes.c_ulong(self.thread), ctypes.py_object(ThreadCancelled)
        # No call or jump comes between the test and `send`, so the GIL cannot change hands.
        if not self._moved and frame.f_lasti == instruction:
            send(thread, exception)
            self.fired = self._is_pending = True
        return self._is_pending

    def spring(self) -> None:
        """In the trapped thread: wait until the other has let go, and take the trap away."""
        self._moved = True
        with self.lock:
            if self._is_set:
                self._is_set = self._is_pending = False
                self._tracer.stop()


if sys.version_info >= (3, 12):
    _traced: dict[int, tuple[CodeType, Callable[[], None]]] = {}
    _traced_lock = threading.RLock()

    def _on_event(*event: object) -> None:
        if entry := _traced.get(threading.get_ident()):
            entry[1]()

    class _Tracer:
        """Runs a callback in the thread that made it, at a frame's next instruction or exception."""

        _tool = 0  # held only while some thread is traced

        def __init__(self) -> None:
            self._thread = threading.get_ident()

        def start(self, frame: FrameType, callback: Callable[[], None]) -> bool:
            monitoring, events = sys.monitoring, sys.monitoring.events
            with _traced_lock:
                if self._thread in _traced:
                    self.stop()
                if not _traced:
                    # The other ids are set aside for debuggers, coverage, profilers and optimizers.
                    free = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]
                    if not free:
                        return False
                    _Tracer._tool = free[0]
                    monitoring.use_tool_id(self._tool, "trio_tools")
                    monitoring.register_callback(self._tool, events.INSTRUCTION, _on_event)
                    monitoring.register_callback(self._tool, events.RAISE, _on_event)
                    monitoring.set_events(self._tool, events.RAISE)
                _traced[self._thread] = frame.f_code, callback
                monitoring.set_local_events(self._tool, frame.f_code, events.INSTRUCTION)
            return True

        def stop(self) -> None:
            with _traced_lock:
                code, _ = _traced.pop(self._thread)
                if not any(code is other for other, _ in _traced.values()):
                    sys.monitoring.set_local_events(self._tool, code, 0)
                if not _traced:
                    sys.monitoring.set_events(self._tool, 0)
                    sys.monitoring.free_tool_id(self._tool)

else:
    if can_trap():
        _thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))

    class _Tracer:
        """Runs a callback in the thread that made it, at a frame's next instruction or exception."""

        def __init__(self) -> None:
            self._state = _thread_state() if can_trap() else None
            self._own_trace = sys.gettrace()

        def start(self, frame: FrameType, callback: Callable[[], None]) -> bool:
            # Only C can trace another thread, and an exception cannot leave a ctypes callback. But
            # `PyObject_IsTrue` serves as a trace function: it calls `__bool__`, and returns 0 or -1.
            self._frame, self._callback, frame.f_trace_opcodes = frame, callback, True
            api = ctypes.pythonapi
            api._PyEval_SetTrace(ctypes.c_void_p(self._state), api.PyObject_IsTrue, ctypes.py_object(self))
            return True

        def stop(self) -> None:
            sys.settrace(self._own_trace)
            self._frame.f_trace_opcodes = False
            del self._frame, self._callback

        def __bool__(self) -> bool:
            # After `stop`, a frame that an earlier `start` marked may still report the same instruction.
            getattr(self, "_callback", bool)()
            return False
