"""Letting a thread learn, before its next line, that a child of its own has failed.

A terminal sends Ctrl-C to the host and its children at once. A thread that waits for one of them is then on
its way before any other thread could stop it, so it must stop itself. Python has no hook there, and tracing
would slow all of its code. So `Popen.wait` and `Popen.poll` get a wrapper, idle in every other thread.
"""

import functools
import threading
from collections.abc import Callable
from subprocess import Popen
from typing import Any


class _Listener(threading.local):
    on_exit: Callable[[int], None] | None = None


_listener = _Listener()


def listen(on_exit: Callable[[int], None] | None) -> None:
    """Call `on_exit(returncode)` whenever this thread finds that a `Popen` has ended. It may raise."""
    _wrap_popen()
    _listener.on_exit = on_exit


@functools.cache
def _wrap_popen() -> None:
    for name in ("wait", "poll"):
        setattr(Popen, name, _reporting(getattr(Popen, name)))


def _reporting(method: Callable[..., int | None]) -> Callable[..., int | None]:
    @functools.wraps(method)
    def wrapper(self: "Popen[Any]", *args: Any, **kwargs: Any) -> int | None:
        known, returncode = self.returncode, method(self, *args, **kwargs)
        if known is None and returncode is not None and _listener.on_exit:
            _listener.on_exit(returncode)
        return returncode

    return wrapper
