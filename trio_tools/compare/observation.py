"""What was seen in one trial, and the verdict that follows from it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field


class Verdict(str, enum.Enum):
    """The worst thing that was seen. Each member equals its lower-case name."""

    OK = "ok"
    LINGERS = "lingers"
    LEAKS = "leaks"
    LATE = "late"
    UNTRUE = "untrue"
    KILLED = "killed"
    HANGS = "hangs"
    ERROR = "error"

    __str__ = str.__str__

    @property
    def meaning(self) -> str:
        """The verdict's line in the legend."""
        return _MEANINGS[self]


_MEANINGS = {
    Verdict.OK: "a true answer on time, and nothing left running",
    Verdict.LINGERS: "work went on, and the answer said so",
    Verdict.LEAKS: "work went on, and the answer did not say so",
    Verdict.LATE: "the answer came after the limit and the grace",
    Verdict.UNTRUE: "the answer did not match what the tool did",
    Verdict.KILLED: "healthy work was given up or cut short",
    Verdict.HANGS: "no answer came while it was watched",
    Verdict.ERROR: "the scenario or the strategy is broken",
}


@dataclass(frozen=True)
class Effect:
    """A side effect that a scenario recorded with `Env.effect`, and its time."""

    label: str
    at: float


@dataclass(frozen=True)
class CallSeen:
    """One call's answer. `status` is `None` if none came."""

    name: str
    status: str | None = None
    at: float | None = None
    true: bool = True
    still_running: bool = False
    leaked: bool = False
    """Its own work went on after this answer, which did not say so."""


@dataclass(frozen=True)
class Observation:
    """One cell of the table. Times are seconds since the calls began."""

    scenario: str
    strategy: str
    limit: float
    watched: float
    due: float | None
    """When the strategy should have given up; `None` for healthy work."""
    calls: tuple[CallSeen, ...]
    late_by: float = 0.0
    """How long after `due` the last answer came, if that was more than the grace allows."""
    left_running: Mapping[str, int] = field(default_factory=dict)
    """Just after the last answer: how many tasks, threads, programs and processes."""
    active_until: float | None = None
    """When the last of the work ended; `None` if it never did."""
    effects: tuple[Effect, ...] = ()
    wanted: tuple[str, ...] = ()
    frozen: bool = False
    """The event loop stopped turning, so the trial was ended from outside."""
    error: str | None = None

    @property
    def answered_at(self) -> float | None:
        """When the last answer came, if all did."""
        times = [call.at for call in self.calls if call.at is not None]
        return max(times) if len(times) == len(self.calls) else None

    @property
    def late_effects(self) -> tuple[Effect, ...]:
        """Side effects that nobody wanted, after the model had its answers."""
        at = self.answered_at
        return tuple(e for e in self.effects if at is not None and e.at > at and e.label not in self.wanted)

    @property
    def missing_effects(self) -> tuple[str, ...]:
        """The wanted effects that never happened."""
        return tuple(label for label in self.wanted if all(each.label != label for each in self.effects))

    @property
    def verdict(self) -> Verdict:
        """The one word for this cell of the table."""
        if self.error is not None:
            return Verdict.ERROR
        if self.answered_at is None:
            return Verdict.HANGS
        if self.missing_effects or (self.due is None and any(call.status != "ok" for call in self.calls)):
            return Verdict.KILLED
        if not all(call.true for call in self.calls):
            return Verdict.UNTRUE
        if self.late_by:
            return Verdict.LATE
        if any(call.leaked for call in self.calls):
            return Verdict.LEAKS
        finished_wanted_work = self.wanted and self.active_until is not None
        if self.late_effects or self.frozen or (self.left_running and not finished_wanted_work):
            return Verdict.LINGERS if any(call.still_running for call in self.calls) else Verdict.LEAKS
        return Verdict.OK
