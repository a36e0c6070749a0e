"""The reasons for which a call can be ended from outside."""

from typing import NamedTuple

from ..results import Status


class Ending(NamedTuple):
    status: Status
    kind: str
    reason: str
    """Completes a sentence that begins with the call's name."""

    def for_nested_calls(self) -> "Ending":
        if self.status is Status.INTERRUPTED:
            return self
        what = "stalled" if self.status is Status.STALLED else "timed out"
        return Ending(Status.INTERRUPTED, "cancelled", f"was cancelled because its caller {what}.")


INTERRUPT = Ending(Status.INTERRUPTED, "interrupted", "was interrupted by the user.")
INTERRUPT_BY_SIGNAL = Ending(Status.INTERRUPTED, "interrupted", "was interrupted by Ctrl-C.")
CANCELLED = Ending(Status.INTERRUPTED, "cancelled", "was cancelled by its caller.")
CALLER_ENDED = Ending(Status.INTERRUPTED, "cancelled", "was cancelled because its caller had ended.")
SHUTDOWN = Ending(Status.INTERRUPTED, "shutdown", "was interrupted because its session closed.")


def timed_out(seconds: float) -> Ending:
    return Ending(Status.TIMEOUT, "timeout", f"timed out after {seconds:g} s.")


def unanswered(seconds: float) -> Ending:
    return Ending(Status.TIMEOUT, "unanswered", f"waited {seconds:g} s for a person and went unanswered.")


def stalled(diagnostic: str) -> Ending:
    return Ending(Status.STALLED, "stalled", f"stalled. {diagnostic}")
