"""The other ways to limit a call, each with every refinement that stays within its idea.

All of them honour a tool's own limit, ask for approval before their clock starts, restart it when an
open-ended tool reports progress, keep a value that arrives in time, and admit to work they know is going on.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import wraps

import trio
from trio_util import run_and_cancelling

from .env import Env
from .scenario import TIE_BREAK, Aborted, Signal, Work
from .strategy import Answer, Trial

_Call = Callable[[Trial, Work], Awaitable[Answer]]


def _once_approved(call: _Call) -> _Call:
    @wraps(call)
    async def approved(trial: Trial, work: Work) -> Answer:
        with suppress(Aborted), trial.interrupt.listening():
            await trial.approval_of(work)
        return Answer("interrupted") if trial.interrupt.reason else await call(trial, work)

    return approved


@_once_approved
async def no_limit(trial: Trial, work: Work) -> Answer:
    env = Env(trial)
    with trial.interrupt.calling(env.signal.abort):
        return await _outcome(env, work)


@_once_approved
async def abort_signal(trial: Trial, work: Work) -> Answer:
    timer = _Timer(trial, work)
    env = Env(trial, on_progress=timer.on_progress)
    task = _Task(env, work)
    try:
        async with timer.firing(env.signal):
            return await task.answer_within_grace(env.signal)
    except BaseException:  # cancelled by the calling program, whose signal is composed with ours
        env.signal.abort("interrupted")
        raise


@_once_approved
async def race(trial: Trial, work: Work) -> Answer:
    timer, lost = _Timer(trial, work), Signal()
    task = _Task(Env(trial, on_progress=timer.on_progress), work)
    async with timer.firing(lost):
        await task.wait_unless(lost)
    return task.answer or Answer(str(lost.reason), still_running=True)


@_once_approved
async def watchdog(trial: Trial, work: Work) -> Answer:
    counter, stop = _StepCounter(), Signal()
    trio.lowlevel.add_instrument(counter)
    env = Env(trial, on_progress=counter.step)
    task = _Task(env, work, counter)
    try:
        with trial.interrupt.calling(stop.abort), stop.calling(task.scope.cancel):
            async with run_and_cancelling(_sample, env, counter, trial.limit_of(work) / 2, stop):
                return await task.answer_within_grace(stop)
    finally:
        task.scope.cancel()
        trio.lowlevel.remove_instrument(counter)


async def _sample(env: Env, counter: "_StepCounter", window: float, stop: Signal) -> None:
    """It takes up to two windows to notice, so a window is half of the limit."""
    await trio.sleep(window + TIE_BREAK)  # the call's own start is a step
    before = None
    while counter.steps != before or env.calls_in_flight:
        before = counter.steps
        await trio.sleep(window)
    stop.abort("stalled")


@_once_approved
async def bare_scope(trial: Trial, work: Work) -> Answer:
    timer, answer = _Timer(trial, work), None
    with timer.scope, trial.interrupt.calling(timer.scope.cancel):  # the scope is a trio.move_on_after
        async with trio.open_nursery() as nursery:
            env = Env(trial, nursery=nursery, on_progress=timer.on_progress)
            answer = await _outcome(env, work)
            nursery.cancel_scope.cancel()
    return answer or Answer(trial.interrupt.reason or "timeout", still_running=env.abandoned)


async def _outcome(env: Env, work: Work) -> Answer:
    try:
        return Answer("ok", await env.perform(work))
    except Aborted as aborted:
        return Answer(str(aborted), still_running=env.abandoned)
    except Exception as error:
        return Answer("failed", text=str(error))


class _Timer:
    def __init__(self, trial: Trial, work: Work) -> None:
        self.scope = trio.move_on_at(trio.current_time() + trial.limit_of(work))
        self._trial = trial
        self._work = work

    def on_progress(self) -> None:
        if self._work.open_ended:
            self.scope.deadline = trio.current_time() + self._trial.limit_of(self._work)

    @asynccontextmanager
    async def firing(self, signal: Signal) -> AsyncIterator[None]:
        """Fire `signal` at the limit or on the user's interrupt. Leaving the block clears the timer."""

        async def run_out() -> None:
            with self.scope:
                await trio.sleep_forever()
            await trio.sleep(TIE_BREAK)
            signal.abort("timeout")

        with self._trial.interrupt.calling(signal.abort):
            async with run_and_cancelling(run_out):
                yield


class _Task:
    """A call that runs by itself, like a promise."""

    def __init__(self, env: Env, work: Work, counter: "_StepCounter | None" = None) -> None:
        self.answer: Answer | None = None
        self.scope = trio.CancelScope()
        self._done = trio.Event()
        self._env = env
        env.trial.background.start_soon(self._run, work, counter)

    async def _run(self, work: Work, counter: "_StepCounter | None") -> None:
        _COUNTER.set(counter)
        with self.scope:
            self.answer = await _outcome(self._env, work)
        self._done.set()

    async def wait_unless(self, signal: Signal) -> None:
        with suppress(Aborted), signal.listening():
            await self._done.wait()

    async def answer_within_grace(self, signal: Signal) -> Answer:
        await self.wait_unless(signal)
        with trio.move_on_after(self._env.trial.timing.grace):
            await self._done.wait()
        going_on = self._env.abandoned or not self._done.is_set()
        return self.answer or Answer(str(signal.reason), still_running=going_on)


class _StepCounter(trio.abc.Instrument):
    """Counts the steps of one call's tasks, and the progress that its thread reports."""

    steps = 0

    def step(self) -> None:
        self.steps += 1

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self.steps += task.context.get(_COUNTER) is self


_COUNTER = ContextVar[_StepCounter | None]("the step counter of the current call")
