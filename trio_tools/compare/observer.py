"""Running one trial and writing down what happens."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import trio
from trio.testing import MockClock

from .env import open_sandbox
from .observation import CallSeen, Observation
from .probe import Probe
from .scenario import TIE_BREAK, Scenario, Timing, Work
from .strategy import Answer, Strategy, Trial

_INSTANT = 0.001
_SAMPLE_EVERY = 0.05


def nothing_seen(scenario: Scenario, strategy: Strategy, timing: Timing) -> Observation:
    return Observation(
        scenario.name,
        strategy.name,
        timing.limit,
        watched=scenario.watch * timing.limit,
        due=None if scenario.healthy else scenario.due * timing.limit,
        calls=tuple(CallSeen(work.name) for work in scenario.calls),
        wanted=tuple(scenario.wanted),
    )


def observe(
    scenario: Scenario,
    strategy: Strategy,
    timing: Timing,
    folder: Path,
    keeper: int,
    report: Callable[[Observation], object],
) -> None:
    """Report what has been seen so far as `frozen`, in case it is the last word, and then the whole.

    It does not return: what the strategy left may never stop, so the caller ends this process.
    """

    async def main() -> None:
        probe = Probe(trio.lowlevel.current_clock().current_time, folder, keeper)
        async with trio.open_nursery() as background:
            works = [probe.watched(work) for work in scenario.works]
            trial = Trial(scenario, strategy, timing, works, background, probe)
            async with (strategy.setup or open_sandbox)(trial) as trial.state:
                await _Observer(trial, report).run()
                await trio.sleep_forever()

    trio.run(main, clock=None if scenario.real_time else MockClock(autojump_threshold=0))


class _Observer:
    def __init__(self, trial: Trial, report: Callable[[Observation], object]) -> None:
        self._trial = trial
        self._probe = trial.probe
        self._report = report
        self._seen = nothing_seen(trial.scenario, trial.strategy, trial.timing)
        self._answered = trio.Event()

    async def run(self) -> None:
        trial, probe = self._trial, self._probe
        self._update(frozen=True)
        probe.start_clock()
        for work in trial.works[: len(trial.scenario.calls)]:
            trial.background.start_soon(self._call, work)
        if trial.scenario.interrupt_at is not None:
            trial.background.start_soon(self._interrupt, trial.scenario.interrupt_at * trial.timing.limit)
        with trio.move_on_after(self._seen.watched):
            await self._answered.wait()
        await trio.sleep(_INSTANT)
        settled = probe.now() + (trial.timing.slack if self._answered.is_set() else 0)
        self._update(left_running=await self._running_at(settled), effects=probe.effects())
        outlasted = await self._running_at(self._seen.watched)
        await trio.sleep(max(0, self._seen.watched - probe.now()))  # for effects of work that was not seen
        self._update(
            active_until=None if outlasted else probe.last_active,
            effects=probe.effects(),
            error=self._seen.error or next(iter(probe.errors), None),
            frozen=False,
        )

    def _update(self, **facts: object) -> None:
        self._seen = dataclasses.replace(self._seen, **facts)  # type: ignore[arg-type]
        self._report(self._seen)

    async def _running_at(self, until: float) -> dict[str, int]:
        """What still runs at `until`. It does not wait once nothing does."""
        real = self._trial.scenario.real_time
        while True:
            running, left = self._probe.still_running(processes=real), until - self._probe.now()
            if not running or left < _INSTANT:
                return running
            await trio.sleep(min(_SAMPLE_EVERY, left) if real else left)

    async def _interrupt(self, after: float) -> None:
        await trio.sleep(after + 2 * TIE_BREAK)  # after a timer, too
        self._trial.interrupt.abort("interrupted")

    async def _call(self, work: Work) -> None:
        answer = await self._trial.strategy.call(self._trial, work)
        if not isinstance(answer, Answer):
            raise TypeError(f"{self._trial.strategy.name!r} must return an Answer, not {answer!r}")
        now, due, timing = self._probe.now(), self._seen.due, self._trial.timing
        call = CallSeen(work.name, answer.status, now, self._is_true(work, answer), answer.still_running)
        self._record(
            call,
            late_by=round(now - due, 6) if due is not None and now > due + timing.grace + timing.slack else 0,
            error=self._seen.error or self._flaw(work, answer),
        )
        if self._seen.answered_at is not None:
            self._answered.set()
        # What is left after the last answer does not show whose it is, nor what ended before that.
        await trio.sleep(timing.slack + _INSTANT)
        if self._probe.is_at_work(work.name) and not (call.still_running or self._seen.wanted):
            self._record(dataclasses.replace(call, leaked=True))

    def _record(self, call: CallSeen, **facts: object) -> None:
        calls = tuple(call if each.name == call.name else each for each in self._seen.calls)
        self._update(calls=calls, **facts)

    def _is_true(self, work: Work, answer: Answer) -> bool:
        returned = work.name in self._probe.returned
        if answer.status == "ok":
            if work.kind == "program":
                return answer.value == work.value
            return returned and answer.value == self._probe.returned[work.name]
        if answer.status == "failed":
            return work.name in self._probe.refused or work.kind == "program"
        if answer.status == "interrupted" and self._trial.interrupt.reason is None:
            return False
        # Told that finished work did not finish, a model does it again.
        return not returned

    def _flaw(self, work: Work, answer: Answer) -> str | None:
        """Why this answer would pass without the scenario having been put to the test."""
        if work.kind == "program":
            broken = answer.status == "failed" and not self._probe.started
            cause = answer.text.partition("\n")[0]
            return f"{work.name} failed: {cause}" if broken else None
        if work.name not in self._probe.started and not work.approval:
            return f"{work.name} was answered, but it never ran"
        return None
