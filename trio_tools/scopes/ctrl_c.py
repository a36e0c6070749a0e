"""The way out of a wait that cancellation cannot end."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable

import trio
from trio_util import move_on_when

_log = logging.getLogger("trio_tools")


async def wait_unless_ctrl_c(wait: Callable[[], Awaitable[None]], pressed: bool, last_words: str) -> None:
    """Await `wait()` under a shield. A Ctrl-C ends the process if one was `pressed` before it."""
    deaf = threading.current_thread() is not threading.main_thread()
    pressed_here = False
    with trio.CancelScope(shield=True):
        if deaf or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            await wait()
            return
        with trio.open_signal_receiver(signal.SIGINT) as presses:
            async with move_on_when(wait):
                async for _ in presses:
                    if pressed or pressed_here:
                        _log.error(last_words)
                        try:
                            sys.stdout.flush()
                        finally:
                            os._exit(128 + signal.SIGINT)
                    pressed_here = True
                    _log.warning("press Ctrl-C again to exit without waiting")
    if pressed_here:
        raise KeyboardInterrupt
