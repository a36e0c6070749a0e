"""A process for each trial, so that whatever a strategy leaks can be ended.

    harness -> keeper -> trial -> whatever the trial starts

The keeper adopts the trial's orphans. When the harness lets go of it, or dies, it kills its descendants.
"""

import dataclasses
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path

import psutil

from ..processes import adopt_orphans
from .observation import Observation
from .observer import nothing_seen, observe
from .probe import first_traceback
from .scenario import Scenario, Timing
from .strategy import Strategy

assert sys.platform == "linux"


class TrialProcess:
    """A trial under way. It is forked, so scenarios and strategies need not be importable."""

    def __init__(
        self,
        scenario: Scenario,
        strategy: Strategy,
        timing: Timing,
        patience: float,
        others: Iterable["TrialProcess"],
    ) -> None:
        self.seen = dataclasses.replace(
            nothing_seen(scenario, strategy, timing), frozen=True, error="the strategy's setup did not finish"
        )
        self.gives_up_at = time.monotonic() + patience + (self.seen.watched if scenario.real_time else 0)
        self.reports, sender = Pipe(duplex=False)
        lifeline, self._lifeline = Pipe(duplex=False)

        def trial(folder: Path) -> None:
            os.setsid()  # a command's `kill 0` must not reach the keeper
            _keep_out_of_the_table()
            try:
                observe(scenario, strategy, timing, folder, os.getppid(), sender.send)
            except BaseException as error:
                sender.send(dataclasses.replace(self.seen, frozen=False, error=first_traceback(error)))

        def keeper() -> None:
            for each in (self, *others):
                each._let_go()
            os.setsid()  # Ctrl-C is for the harness
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            adopt_orphans()
            with tempfile.TemporaryDirectory(prefix="trio_tools-compare-") as folder:
                try:
                    _fork(lambda: trial(Path(folder)))
                    sender.close()
                    lifeline.poll(None)
                finally:
                    _kill_descendants()

        self._keeper = _fork(keeper)
        sender.close()
        lifeline.close()

    def is_over(self) -> bool:
        """Take in the reports that have come."""
        try:
            while self.seen.frozen and self.reports.poll():
                self.seen = self.reports.recv()
        except EOFError:
            self.seen = dataclasses.replace(self.seen, frozen=False, error="the trial's process died")
        return not self.seen.frozen or time.monotonic() >= self.gives_up_at

    def close(self) -> Observation:
        """Returns once every process of the trial is gone."""
        self._let_go()
        with suppress(ChildProcessError):
            os.waitpid(self._keeper, 0)
        return self.seen

    def _let_go(self) -> None:
        self.reports.close()
        self._lifeline.close()


@contextmanager
def ctrl_c_held() -> Iterator[None]:
    """Python drops a KeyboardInterrupt raised in a fork's hooks, and one just after would lose the child."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _fork(main: Callable[[], None]) -> int:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    pid = os.fork()
    if pid == 0:
        try:
            main()
        finally:
            os._exit(0)
    return pid


def _keep_out_of_the_table() -> None:
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    logging.disable()


def _kill_descendants() -> None:
    while sum(map(_kill, psutil.Process().children(recursive=True))):
        time.sleep(0.002)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _kill(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        process.kill()
        return True
    return False
