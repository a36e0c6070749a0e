"""Running a sync tool in a thread that can be abandoned."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from ..scopes import real_time
from .state import log
from .step import Step


async def run_in_thread(step: Step, work: Callable[[], Any]) -> Any:
    """On cancellation, the step lingers until the thread ends."""
    job, runtime = step.job, step.runtime
    claim = threading.Lock()  # whoever takes it first decides whether the tool runs at all
    given_up = False

    def in_thread() -> list[Any]:
        if not claim.acquire(blocking=False):
            return []
        try:
            return [work()]  # boxed, because Trio refuses a coroutine, which a plain wrapper may return
        except Exception:
            if given_up:
                log.exception("%s (%s) raised after its result", job.name, job.id)
            raise
        finally:
            step.in_thread = False
            if given_up:
                with suppress(trio.RunFinishedError):
                    runtime.token.run_sync_soon(step.stop_lingering)

    step.in_thread = True
    try:
        with real_time():
            [value] = await trio.to_thread.run_sync(
                in_thread, abandon_on_cancel=True, limiter=runtime.threads, thread_name=f"tool {job.name}"
            )
    except BaseException:
        given_up = True
        if claim.acquire(blocking=False):
            step.in_thread = job.started = False
        elif step.in_thread:
            step.linger()
        raise
    return await value if inspect.iscoroutine(value) else value
