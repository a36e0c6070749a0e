"""The fork server: loads what programs need, then forks a confined worker whenever the host asks."""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
from typing import Any, NoReturn

assert sys.platform == "linux"
# ruff: noqa: E402

from . import files, wire
from .channel import Channel
from .confine import CHANNEL, Confinement, Files, die_with, memory_in_use
from .imports import preload
from .packages import Packages
from .randomness import Randomness
from .runner import Runner
from .values import load_file

_SIGNALS = {wire.PAUSE: signal.SIGSTOP, wire.CONTINUE: signal.SIGCONT, wire.LOCATE: signal.SIGUSR1}


def main() -> NoReturn:
    os.open(os.devnull, os.O_WRONLY)  # or, if the host has no standard error, a channel would take its number
    host = os.getppid()
    settings = json.loads(sys.argv[1])
    environment = dict(os.environ)
    control = socket.socket(fileno=0)
    Server(**settings).serve(control, host)
    if "files" in settings and (os.getppid() != host or _has_died(control)):
        os.execve(sys.executable, settings["files"]["sweep"], environment)
    os._exit(0)


def _has_died(host: socket.socket) -> bool:
    """A host that is only closing keeps its end open for reading."""
    poll = select.poll()
    poll.register(host, select.POLLHUP)
    return bool(poll.poll(0))


class Server:
    def __init__(self, pyseccomp: str, memory: int, keep_state: bool, files: Any = None) -> None:
        self._pid = os.getpid()
        self._packages = Packages(**files["packages"]) if files else None
        self._read_only = files["read_only"] if files else []
        self._confinement = _prepare_confinement(pyseccomp, memory, files, self._packages)
        preload()
        randomness = Randomness()
        if self._packages is not None:
            self._confinement = self._packages.load(files["home"], memory) or self._confinement
            if files["packages"]["names"] and not isinstance(self._confinement, str):
                self._confinement.allow_threads()
        self._last_descriptor = max(64, *map(int, os.listdir("/proc/self/fd")))  # a package may hold some
        self._runner = Runner(keep_state, self._packages, randomness)
        self._runner.rehearse()
        signal.signal(_SIGNALS[wire.LOCATE], lambda *_: self._runner.report_place())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SIGNALS[wire.LOCATE]])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the host ignores it, children reap themselves
        self._nearly_full = memory_in_use()[1] + memory // 2
        # A worker is reaped only when it leaves this dict, so these ids cannot pass to other processes.
        self._pids: dict[int, int] = {}
        # The collector writes to every object that it visits, which would copy the shared pages.
        gc.freeze()

    def serve(self, control: socket.socket, host: int) -> None:
        """Obey until the host closes its end, or dies."""
        control.settimeout(1)  # a fork of the host can hold its end open
        while os.getppid() == host:
            try:
                order, descriptors, _, _ = socket.recv_fds(control, wire.ORDER.size, 2)
            except TimeoutError:
                continue
            if not order:
                break
            # If a fork fails, the host finds the channel closed. If a report does, it had stopped waiting.
            with contextlib.suppress(OSError):
                self._obey(descriptors, *wire.ORDER.unpack(order))
            for descriptor in descriptors:
                os.close(descriptor)
        for pid in self._pids.values():
            self._kill(pid)

    def _obey(self, descriptors: list[int], verb: bytes, number: int) -> None:
        if verb in (wire.FORK, wire.FORK_SPARE):
            self._pids[number] = os.fork() or self._become_worker(
                *descriptors, warm_up=verb == wire.FORK_SPARE
            )
        elif number in self._pids and verb == wire.KILL:
            status = self._kill(self._pids.pop(number))
            for descriptor in descriptors:
                os.write(descriptor, b"%d" % status)
        elif number in self._pids:
            os.kill(self._pids[number], _SIGNALS[verb])

    def _kill(self, pid: int) -> int:
        os.kill(pid, signal.SIGKILL)
        _, status, usage = os.wait4(pid, 0)
        code = os.waitstatus_to_exitcode(status)
        # CPython does not always survive an allocation that fails.
        if -code in (signal.SIGSEGV, signal.SIGABRT) and usage.ru_maxrss * 1024 > self._nearly_full:
            return wire.OUT_OF_MEMORY
        return code

    def _become_worker(self, channel: int, output: int, *, warm_up: bool) -> NoReturn:
        try:
            die_with(self._pid)
            _keep_only(channel, output, self._last_descriptor)
            self._work(Channel(CHANNEL), warm_up)
        except MemoryError:
            os._exit(wire.OUT_OF_MEMORY)
        except BaseException as error:
            os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(1)

    def _work(self, channel: Channel, warm_up: bool) -> None:
        if warm_up:
            self._runner.rehearse()  # copies the pages that every program touches, while nobody is waiting
        if self._packages is not None:
            self._packages.after_fork(rehearse=warm_up)
            folder = channel.receive_folder()
            os.fchdir(folder)
            os.close(folder)
        refusal = self._confine()
        channel.send(wire.READY, json.dumps(refusal or os.getpid()).encode())
        if refusal is None:
            self._runner.serve(channel)

    def _confine(self) -> str | None:
        """Return why this process could not be confined, if so."""
        if isinstance(self._confinement, str):
            return self._confinement
        try:
            opened = [files.open_read_only(path) for path in self._read_only]
            self._confinement.apply([f"/proc/self/fd/{fd}" for fd in opened])
            for fd in opened:
                os.close(fd)
            if self._packages is not None:
                files.enter()
        except (OSError, ValueError) as error:
            return f"it could not be confined ({error})"
        return None


def _prepare_confinement(
    pyseccomp_path: str, memory: int, settings: Any, packages: Packages | None
) -> Confinement | str:
    """Return the confinement, or why there can be none."""
    granted = None
    if packages is not None:
        granted = Files(load_file("landlock", settings["landlock"]), packages.readable, settings["max_size"])
    try:
        return Confinement(load_file("pyseccomp", pyseccomp_path), memory, granted)
    except (OSError, RuntimeError) as error:
        return (
            f"its seccomp filter could not be built ({error}). It needs the system library libseccomp: "
            "the package libseccomp2 on Debian and Ubuntu, libseccomp elsewhere"
        )


def _keep_only(channel: int, output: int, last: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(channel, CHANNEL)
    os.close(0)
    os.closerange(CHANNEL + 1, max(channel, output, last) + 1)
