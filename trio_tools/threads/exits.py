"""Letting a thread learn, before its next line, that a child of its own has failed.

A terminal sends Ctrl-C to the host and its children at once. A thread that waits for one of them is then on
its way before any other thread could stop it, so it must stop itself. Python has no hook there, and tracing
would slow all of its code. So `Popen.wait` and `Popen.poll` get a wrapper, which stops no other thread.
"""

import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen
from typing import Any

OF_CTRL_C = (-signal.SIGINT, 128 + signal.SIGINT)  # how a child ends, and how a shell reports that


class _Listener(threading.local):
    on_exit: Callable[[int], None] | None = None


_listener = _Listener()
_last_waits: dict[int, float] = {}  # by thread


def listen(on_exit: Callable[[int], None] | None) -> None:
    """Call `on_exit(returncode)` whenever this thread finds that a `Popen` has ended. It may raise."""
    _wrap_popen()
    _listener.on_exit = on_exit


def waiters_since(start: float) -> set[int]:
    """The threads that have waited for a `Popen`, or polled one, since this monotonic time."""
    return {thread for thread, last in _last_waits.copy().items() if last >= start}


def may_be_ctrl_c(returncode: int) -> bool:
    """Some programs catch Ctrl-C and exit with any code, so in a terminal's foreground any failure may be."""
    if returncode > 0 and returncode not in OF_CTRL_C and sys.platform != "win32":
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return returncode in OF_CTRL_C


@functools.cache
def _wrap_popen() -> None:
    if sys.platform != "win32":  # A fork of a listening thread has no loop to ask.
        os.register_at_fork(after_in_child=lambda: listen(None))
    for name in ("wait", "poll"):
        setattr(Popen, name, _reporting(getattr(Popen, name)))


def _reporting(method: Callable[..., int | None]) -> Callable[..., int | None]:
    @functools.wraps(method)
    def wrapper(self: "Popen[Any]", *args: Any, **kwargs: Any) -> int | None:
        _last_waits[threading.get_ident()] = time.monotonic()
        known, returncode = self.returncode, method(self, *args, **kwargs)
        if known is None and returncode is not None and _listener.on_exit:
            _listener.on_exit(returncode)
        return returncode

    return wrapper
