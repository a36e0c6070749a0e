"""A snapshot of a runtime."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..scopes import parked_at, walk_tasks
from .job import Job
from .state import RuntimeState
from .step import Step


@dataclass(frozen=True)
class CallState:
    session_id: str
    call_id: str
    parent_id: str | None
    name: str
    elapsed: float
    """Seconds since it left the queue."""
    paused: bool
    where: str | None = None
    """For a lingering call, where its code is parked."""


@dataclass(frozen=True)
class Statistics:
    sessions: int
    running: tuple[CallState, ...]
    queued: tuple[CallState, ...]
    lingering: tuple[CallState, ...]
    """Calls that have their result, and code that is still running."""


def take_statistics(runtime: RuntimeState) -> Statistics:
    jobs = list(_with_nested(job for each in runtime.sessions for job in each.jobs if job.parent is None))
    return Statistics(
        sessions=len(runtime.sessions),
        running=tuple(_state(job) for job in jobs if job.waiting_at is None),
        queued=tuple(_state(job) for job in jobs if job.waiting_at is not None),
        lingering=tuple(_state(step.job, whereabouts(step)) for step in runtime.lingering),
    )


def whereabouts(step: Step) -> str:
    if not step.lingers_in_a_task:
        return "a thread"
    tasks = [step.task, *walk_tasks(step.task.child_nurseries)]
    # A task with children still running is usually just waiting for them.
    innermost = [task for task in tasks if not any(each.child_tasks for each in task.child_nurseries)]
    return "; ".join(sorted({parked_at(task) for task in innermost}))


def _with_nested(jobs: Iterable[Job]) -> Iterator[Job]:
    for job in jobs:
        yield job
        yield from _with_nested(job.children)


def _state(job: Job, where: str | None = None) -> CallState:
    return CallState(job.session.id, job.id, job.parent_id, job.name, job.elapsed(), job.paused, where)
