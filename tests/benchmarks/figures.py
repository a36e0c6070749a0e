"""One measured figure, and the bound that it is meant to keep."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """With a peer, the bounds apply to `value / peer_value`; without one, to `value`."""

    name: str
    value: float
    unit: str
    peer: str | None = None
    peer_value: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self):
        return self.value if self.peer_value is None else self.value / self.peer_value

    @property
    def holds(self):
        return (self.at_most is None or self.judged <= self.at_most) and (
            self.at_least is None or self.judged >= self.at_least
        )
