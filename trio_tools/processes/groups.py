"""POSIX systems other than Linux: a tree is a process group."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import psutil
import trio

from .launch import Launch, ProcessInfo, ProcessTree, group_members, is_alive
from .supervisor import wire

assert sys.platform != "win32" or not TYPE_CHECKING

_POLL_INTERVAL = 0.01
_KILL_TIMEOUT = 3.0
_MARK = "TRIO_TOOLS_TREE"


class GroupLauncher:
    async def start(self, launch: Launch) -> _GroupTree:
        await trio.lowlevel.checkpoint()
        return _GroupTree(launch)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class _GroupTree(ProcessTree):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._mark = os.urandom(8).hex()
        env = {**launch.env, _MARK.encode(): self._mark.encode()}
        self._process = wire.spawn(launch.argv, os.fsdecode(launch.cwd), env, launch.streams)
        self.pid = self._process.pid
        self._known = {psutil.Process(self.pid)}  # These objects notice when their pid is reused.
        self._returncode: int | None = None

    @property
    def returncode(self) -> int | None:
        return self._poll()

    def _poll(self) -> int | None:
        if self._returncode is None and self._process.poll() is not None:
            self._returncode = self._process.returncode
            # Once the group empties, its id may pass to a stranger: note its members now.
            self._known |= group_members(self.pid)
        return self._returncode

    async def wait(self) -> int:
        await _in_thread(self._process.wait)
        self._poll()
        return self._process.wait()

    async def wait_empty(self) -> None:
        await self.wait()
        while self._members():
            # In a thread, because polling on Trio's clock would make a MockClock run away.
            await _in_thread(partial(time.sleep, 10 * _POLL_INTERVAL))

    async def _end(self) -> None:
        self._signalled = _describe(self._members())
        for number, timeout in ((signal.SIGTERM, self._launch.grace), (signal.SIGKILL, _KILL_TIMEOUT)):
            self._signal(number)
            with trio.move_on_after(timeout):
                while any(map(is_alive, self._known)) or self._poll() is None:  # noqa: ASYNC110
                    await trio.sleep(_POLL_INTERVAL)
        self.survivors = _describe({*self._members(), *self._marked()})

    def _marked(self) -> Iterator[psutil.Process]:
        """What escaped untraceably but has our variable. That is enough to name it, not to signal it."""
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(_MARK) == self._mark and is_alive(process):
                    yield process

    def _members(self) -> list[psutil.Process]:
        """The group, and whatever has left it but can still be traced to it."""
        self._poll()
        for process in list(filter(is_alive, self._known)):
            with suppress(psutil.Error):
                self._known.update(process.children(recursive=True))
        if any(map(self._in_group, self._known)):
            self._known |= group_members(self.pid)
        return list(filter(is_alive, self._known))

    def _in_group(self, process: psutil.Process) -> bool:
        try:
            return process.is_running() and os.getpgid(process.pid) == self.pid
        except OSError:
            return False

    def _signal(self, number: int) -> None:
        members = self._members()
        outside = [process for process in members if not self._in_group(process)]
        if len(outside) < len(members):
            with suppress(OSError):
                os.killpg(self.pid, number)
        for process in outside:
            with suppress(psutil.Error):
                process.send_signal(number)


async def _in_thread(fn: Callable[[], object]) -> None:
    await trio.to_thread.run_sync(fn, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))


def _describe(processes: Iterable[psutil.Process]) -> tuple[ProcessInfo, ...]:
    named = []
    for process in sorted(processes, key=lambda process: process.pid):
        with suppress(psutil.NoSuchProcess):
            details = process.as_dict(["cmdline", "name"])
            named.append(ProcessInfo(process.pid, details["name"] or "?", " ".join(details["cmdline"] or ())))
    return tuple(named)
