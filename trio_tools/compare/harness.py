"""Every scenario under every strategy."""

import dataclasses
import itertools
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, TypeVar

import trio

from .observation import Observation, Verdict
from .scenario import Scenario, Timing, check_distinct, check_positive
from .scenarios import SCENARIOS
from .strategies import STRATEGIES
from .strategy import Strategy

T = TypeVar("T", Scenario, Strategy)


@dataclass(frozen=True)
class Comparison:
    """What `compare` saw. `comparison["dead await", "race"]` is one cell."""

    scenarios: tuple[Scenario, ...]
    strategies: tuple[Strategy, ...]
    cells: dict[tuple[str, str], Observation]

    def __getitem__(self, names: tuple[str, str]) -> Observation:
        return self.cells[names]

    def row(self, scenario: Scenario) -> list[Observation]:
        """What was seen of `scenario` under each strategy."""
        return [self[scenario.name, strategy.name] for strategy in self.strategies]

    def groups(self) -> dict[str, list[Scenario]]:
        """The scenarios, by the name of their group."""
        groups: dict[str, list[Scenario]] = {}
        for scenario in self.scenarios:
            groups.setdefault(scenario.group, []).append(scenario)
        return groups

    def tally(self, strategy: str) -> Counter[Verdict]:
        """How often `strategy` got each verdict."""
        return Counter(self[scenario.name, strategy].verdict for scenario in self.scenarios)

    def verdicts(self) -> list[Verdict]:
        """Those that occur, from the best to the worst."""
        return [each for each in Verdict if any(cell.verdict is each for cell in self.cells.values())]

    def to_json(self) -> dict[str, Any]:
        """Everything that was seen, as data for `json.dumps`."""
        return {
            "scenarios": [
                {"name": each.name, "group": each.group, "about": each.about, "real_time": each.real_time}
                for each in self.scenarios
            ],
            "strategies": [{"name": each.name, "about": each.about} for each in self.strategies],
            "cells": [
                {
                    **dataclasses.asdict(cell),
                    "verdict": cell.verdict.value,
                    "answered_at": cell.answered_at,
                    "late_effects": [effect.label for effect in cell.late_effects],
                }
                for cell in self.cells.values()
            ],
        }


def compare(
    scenarios: Iterable[Scenario] = SCENARIOS,
    strategies: Iterable[Strategy] = STRATEGIES,
    *,
    real_limit: float = 1.0,
    jobs: int = 12,
    patience: float = 20.0,
    on_cell: Callable[[Observation], object] = lambda cell: None,
) -> Comparison:
    """Run each scenario under each strategy, each pair in a process of its own. Needs Linux.

    However it ends, Ctrl-C included, nothing that a trial started is left.

    Args:
        real_limit: The time limit, in seconds, of scenarios on the real clock. Raise it on a slow machine.
        jobs: How many trials run at once. Most of them only wait.
        patience: Real seconds, on top of a real-time watch, after which a trial counts as frozen.
        on_cell: Called as each trial ends.
    """
    rows, columns = _checked(scenarios, Scenario), _checked(strategies, Strategy)
    for name, number in {"real_limit": real_limit, "jobs": jobs, "patience": patience}.items():
        check_positive(name, number)
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("compare() blocks and forks: call it outside trio.run")
    pairs = list(itertools.product(rows, columns))
    seen = {}
    with closing(_run(pairs, real_limit, jobs, patience)) as cells:
        for cell in cells:
            seen[cell.scenario, cell.strategy] = cell
            on_cell(cell)
    in_order = [(scenario.name, strategy.name) for scenario, strategy in pairs]
    return Comparison(rows, columns, {names: seen[names] for names in in_order})


def _checked(items: Iterable[T], kind: type[T]) -> tuple[T, ...]:
    checked = tuple(items)
    if not checked:
        raise ValueError(f"compare() needs at least one {kind.__name__}")
    for item in checked:
        if not isinstance(item, kind):
            raise TypeError(f"expected a {kind.__name__}, not {item!r}")
    check_distinct(f"{kind.__name__} objects", [item.name for item in checked])
    return checked


def _run(
    pairs: Sequence[tuple[Scenario, Strategy]], real_limit: float, jobs: int, patience: float
) -> Generator[Observation, None, None]:
    if sys.platform != "linux":
        raise NotImplementedError("the comparison needs Linux, to find and end what a strategy leaks")
    else:
        from .trial_process import TrialProcess, ctrl_c_held

        # Virtual trials use the processor flat out, which would make real-time answers look late.
        for real_time in (False, True):
            waiting = deque(pair for pair in pairs if pair[0].real_time == real_time)
            running: list[TrialProcess] = []
            try:
                while waiting or running:
                    while waiting and len(running) < jobs:
                        scenario, strategy = waiting.popleft()
                        timing = Timing.of(scenario, real_limit)
                        with ctrl_c_held():
                            running.append(TrialProcess(scenario, strategy, timing, patience, running))
                    soonest = min(trial.gives_up_at for trial in running)
                    wait([trial.reports for trial in running], soonest - time.monotonic())
                    for trial in [trial for trial in running if trial.is_over()]:
                        seen = trial.close()
                        running.remove(trial)  # only now, in case Ctrl-C cuts the closing short
                        yield seen
            finally:
                for trial in running:
                    trial.close()
