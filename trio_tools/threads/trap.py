"""Raising an exception in another thread, exactly where a blocking C call returns.

`PyThreadState_SetAsyncExc` alone is not exact. The thread may have moved on since we looked. And the
interpreter looks for the exception only after a call that succeeds: if the wait ends in an error, or is
the step of a `for`, the exception lands later, in a `finally` block or after the next line.

So we first set a trap: a callback that the thread runs before anything else when it is back in Python.
The callback holds the thread while we look and act. Being Python code, it also gives a pending
exception a place to land.
"""

import ctypes
import sys
import threading
from types import CodeType, FrameType
from typing import ClassVar


class ThreadCancelled(BaseException):
    """Raised in a cancelled thread at its wait. Like `trio.Cancelled`, it must be left to propagate."""


def can_trap() -> bool:
    return sys.implementation.name == "cpython" and getattr(sys, "_is_gil_enabled", lambda: True)()


if sys.version_info >= (3, 12):

    class _Callback:
        """Calls `on_step` in the thread that made it, at a frame's next instruction or exception."""

        _lock = threading.RLock()
        _installed: ClassVar[dict[int, tuple["_Callback", CodeType]]] = {}
        _tool = 0

        def __init__(self) -> None:
            self.ident = threading.get_ident()

        def on_step(self) -> None:
            raise NotImplementedError

        def install(self, frame: FrameType) -> bool:
            monitoring, events = sys.monitoring, sys.monitoring.events
            with self._lock:
                if not self._installed:
                    # The other ids are set aside for debuggers, coverage, profilers and optimizers.
                    free = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]
                    if not free:
                        return False
                    _Callback._tool = free[0]
                    monitoring.use_tool_id(self._tool, "trio_tools")
                    for event in (events.INSTRUCTION, events.RAISE):
                        monitoring.register_callback(self._tool, event, self._dispatch)
                    monitoring.set_events(self._tool, events.RAISE)
                self._installed[self.ident] = self, frame.f_code
                monitoring.set_local_events(self._tool, frame.f_code, events.INSTRUCTION)
            return True

        def uninstall(self) -> None:
            with self._lock:
                _, code = self._installed.pop(self.ident)
                if not any(code is other for _, other in self._installed.values()):
                    sys.monitoring.set_local_events(self._tool, code, 0)
                if not self._installed:
                    sys.monitoring.set_events(self._tool, 0)
                    sys.monitoring.free_tool_id(self._tool)

        @classmethod
        def _dispatch(cls, *event: object) -> None:
            if entry := cls._installed.get(threading.get_ident()):
                entry[0].on_step()

else:

    class _Callback:
        """Calls `on_step` in the thread that made it, at a frame's next instruction or exception."""

        def __init__(self) -> None:
            self.ident = threading.get_ident()
            self._state = _current_thread_state()
            self._own_trace = sys.gettrace()

        def on_step(self) -> None:
            raise NotImplementedError

        def install(self, frame: FrameType) -> bool:
            # Only C can trace another thread, and an exception cannot leave a ctypes callback. But
            # `PyObject_IsTrue` serves as a trace function: it calls `__bool__`, and returns 0 or -1.
            self._frame, frame.f_trace_opcodes = frame, True
            api = ctypes.pythonapi
            api._PyEval_SetTrace(ctypes.c_void_p(self._state), api.PyObject_IsTrue, ctypes.py_object(self))
            return True

        def uninstall(self) -> None:
            self._frame.f_trace_opcodes = False
            del self._frame
            sys.settrace(self._own_trace)

        def __bool__(self) -> bool:
            self.on_step()
            return False

    def _current_thread_state() -> int | None:
        return _get_state() if _get_state else None

    _get_state = (
        ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi)) if can_trap() else None
    )


class Trap(_Callback):
    """Made in the thread to be cancelled. Another thread holds `lock`, and calls `set` and then `fire`."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self.is_set = False
        self.fired = False
        self._moved = False

    def set(self, frame: FrameType) -> bool:
        """From now until `lock` is released, the thread cannot get past its instruction in `frame`."""
        self._moved = False
        self.is_set = self.install(frame)
        return self.is_set

    def fire(self, frame: FrameType, instruction: int) -> bool:
        """Make the thread raise `ThreadCancelled` at `instruction`, if it is still there."""
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        thread, exception = ctypes.c_ulong(self.ident), ctypes.py_object(ThreadCancelled)
        # No call or jump comes between the test and `send`, so the GIL cannot change hands.
        if not self._moved and frame.f_lasti == instruction:
            send(thread, exception)
            self.fired = True
            return True
        return False

    def on_step(self) -> None:
        self._moved = True
        with self.lock:
            if self.is_set:
                self.is_set = False
                self.uninstall()
