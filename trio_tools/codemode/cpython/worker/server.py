"""The fork server: loads what programs need, then forks a confined worker whenever the host asks."""

import contextlib
import gc
import importlib.util
import json
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from . import wire
from .channel import Channel
from .confine import CHANNEL, Confinement
from .preload import preload
from .runner import Runner

assert sys.platform == "linux" or not TYPE_CHECKING

_SIGNALS = {wire.PAUSE: signal.SIGSTOP, wire.CONTINUE: signal.SIGCONT, wire.LOCATE: signal.SIGUSR1}


def main() -> NoReturn:
    settings = json.loads(sys.argv[1])
    control = socket.socket(fileno=0)
    confinement = _prepare_confinement(settings["pyseccomp"], settings["memory"])
    preload()
    runner = Runner(keep_state=settings["keep_state"])
    runner.rehearse()
    signal.signal(_SIGNALS[wire.LOCATE], lambda *_: runner.report_place())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SIGNALS[wire.LOCATE]])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the host ignores it, children would reap themselves
    # The collector writes to every object that it visits, which would copy the shared pages.
    gc.freeze()
    workers: dict[int, int] = {}
    while True:
        order, descriptors, _, _ = socket.recv_fds(control, wire.ORDER.size, 2)
        if not order:
            break
        verb, number = wire.ORDER.unpack(order)
        if verb == wire.FORK:
            with contextlib.suppress(OSError):  # the host finds the channel closed
                workers[number] = _fork(descriptors, confinement, runner)
        elif number in workers and verb == wire.KILL:
            _report(_kill(workers.pop(number)), descriptors)
        elif number in workers:
            os.kill(workers[number], _SIGNALS[verb])
        for descriptor in descriptors:
            os.close(descriptor)
    for pid in workers.values():
        _kill(pid)
    os._exit(0)


def _prepare_confinement(pyseccomp_path: str, memory: int) -> Confinement | str:
    """Return the confinement, or why there can be none."""
    try:
        return Confinement(_load_file("pyseccomp", pyseccomp_path), memory)
    except (OSError, RuntimeError) as error:
        return (
            f"its seccomp filter could not be built ({error}). It needs the system library libseccomp: "
            "the package libseccomp2 on Debian and Ubuntu, libseccomp elsewhere"
        )


def _load_file(name: str, path: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _kill(pid: int) -> int:
    # A child is reaped only here, so until now its id cannot have passed to another process.
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _report(status: int, descriptors: list[int]) -> None:
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # the host stopped waiting
            os.write(descriptor, str(status).encode())


def _fork(descriptors: list[int], confinement: Confinement | str, runner: Runner) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        _work(descriptors, confinement, runner)
    except MemoryError:
        os._exit(wire.OUT_OF_MEMORY)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def _work(descriptors: list[int], confinement: Confinement | str, runner: Runner) -> None:
    _keep_only(*descriptors)
    channel = Channel(CHANNEL)
    refusal = confinement if isinstance(confinement, str) else _apply(confinement)
    if refusal is None:
        runner.rehearse()  # copies the pages that every program touches, while nobody is waiting
    channel.send(wire.READY, json.dumps(refusal).encode())
    if refusal is None:
        runner.serve(channel)


def _keep_only(channel: int, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(channel, CHANNEL)
    os.close(0)
    os.closerange(CHANNEL + 1, max(channel, output, 64) + 1)


def _apply(confinement: Confinement) -> str | None:
    try:
        confinement.apply()
    except (OSError, ValueError) as error:
        return f"the kernel would not confine it ({error})"
    return None
