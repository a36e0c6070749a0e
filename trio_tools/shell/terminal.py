"""A job's terminal: typing into it, and telling when the job waits for that."""

from __future__ import annotations

import fcntl
import os
import re
import selectors
import struct
import sys
import termios
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import psutil
import trio

from ..processes import group_members
from ..results import ToolError
from .screen import COLUMNS, ROWS

assert sys.platform != "win32" or not TYPE_CHECKING

_LONGEST_LINE = 4095 if sys.platform == "linux" else 1023  # A terminal drops the rest in silence.
_LOCAL_MODES = 3
_ENDS_IN_A_KEY = re.compile(r"(?:[\0-\x08\n-\x1f\x7f]|\x1b[\[O][0-9;]*[A-Z~])\Z")


def _keystrokes(text: str) -> bytes:
    """`text` as it is typed, with Enter unless it ends in a special key such as Ctrl-C or an arrow."""
    if not _ENDS_IN_A_KEY.search(text):
        text += "\n"
    keys = text.replace("\r\n", "\n").replace("\n", "\r").encode(errors="replace")
    if max(map(len, keys.split(b"\r"))) > _LONGEST_LINE:
        message = f"A terminal takes lines of at most {_LONGEST_LINE} bytes. Put longer text in a file."
        raise ToolError(message, kind="invalid_input")
    return keys


class Terminal:
    """A pseudo-terminal, open until `exits` unwinds.

    Attributes:
        stream: The host's side.
        device: The descriptor for the job.
    """

    def __init__(self, exits: ExitStack) -> None:
        ours, self.device = os.openpty()
        self.stream = trio.lowlevel.FdStream(ours)
        exits.callback(self.stream.close)
        exits.callback(os.close, self.device)
        self._probe = os.open(os.ttyname(self.device), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        exits.callback(os.close, self._probe)
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self._typing = trio.Lock()

    async def type(self, text: str) -> None:
        keys = _keystrokes(text)
        async with self._typing:
            with suppress(trio.ClosedResourceError, trio.BrokenResourceError):  # The job has ended.
                await self.stream.send_all(keys)

    def is_waiting(self) -> bool:
        """Whether the job has read all its input, we have read all its output, and it sleeps for more."""
        try:
            # Asked again at the end, since the job may have moved on while we looked at its processes.
            return self._wants_input() and self._is_asleep() and self._wants_input()
        except (OSError, termios.error, psutil.Error):
            return False

    def _wants_input(self) -> bool:
        with selectors.PollSelector() as unread:
            for fd in (self._probe, self.stream.fileno()):
                unread.register(fd, selectors.EVENT_READ)
            if unread.select(0):
                return False
        try:
            os.read(self._probe, 0)
        except BlockingIOError:  # Linux admits one reader at a time, so another is waiting.
            return True
        # A line editor does not block in `read`, but it turns off the terminal's own editing while it asks.
        return not termios.tcgetattr(self._probe)[_LOCAL_MODES] & termios.ICANON

    def _is_asleep(self) -> bool:
        states = {process.status() for process in group_members(os.tcgetpgrp(self.stream.fileno()))}
        return states - {psutil.STATUS_ZOMBIE} == {psutil.STATUS_SLEEPING}
