"""Why a call was cancelled."""

from typing import NamedTuple

import trio

from ..results import Status


class Cause(NamedTuple):
    """Why a scope was cancelled, and when. `reason` completes a sentence that begins with the call's name."""

    status: Status
    kind: str
    reason: str
    time: float


def interruption(kind: str, reason: str) -> Cause:
    return Cause(Status.INTERRUPTED, kind, reason, trio.current_time())


def by_user() -> Cause:
    return interruption("interrupted", "was interrupted by the user.")


def by_ctrl_c() -> Cause:
    return interruption("interrupted", "was interrupted by Ctrl-C.")


def by_caller() -> Cause:
    return interruption("cancelled", "was cancelled by its caller.")


def by_closing() -> Cause:
    return interruption("shutdown", "was interrupted because its session closed.")


def because_caller(what: str, time: float) -> Cause:
    return Cause(Status.INTERRUPTED, "cancelled", f"was cancelled because its caller {what}.", time)


def caller_ended() -> Cause:
    return because_caller("had ended", trio.current_time())


def timed_out(seconds: float, time: float) -> Cause:
    return Cause(Status.TIMEOUT, "timeout", f"timed out after {seconds:g} s.", time)


def unanswered(seconds: float, time: float) -> Cause:
    reason = f"waited {seconds:g} s for a person and went unanswered."
    return Cause(Status.TIMEOUT, "unanswered", reason, time)


def stalled(diagnostic: str) -> Cause:
    return Cause(Status.STALLED, "stalled", f"stalled. {diagnostic}", trio.current_time())


def by_parking() -> Cause:
    return Cause(Status.WAITING, "waiting", "is waiting for an answer.", trio.current_time())
