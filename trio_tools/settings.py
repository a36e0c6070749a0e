"""Time limits, and the rules for settings that are a length of time or a count."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, overload


@overload
def check_seconds(setting: str, value: float, *, zero: float = ...) -> float: ...
@overload
def check_seconds(setting: str, value: float | None, *, zero: float = ...) -> float | None: ...
def check_seconds(setting: str, value: object, *, zero: float = math.inf) -> float | None:
    """Return `value` as a float, or raise an error that names `setting`.

    `None` (inherit) passes through. `0` becomes `zero`, by default `math.inf`: no limit.
    """
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{setting} must be a number, not {type(value).__name__} {value!r}")
    if not value >= 0:
        raise ValueError(f"{setting} must be zero or more, not {value!r}")
    return float(value) or zero


def check_call_timeout(timeout: float | None) -> float | None:
    seconds = check_seconds("a call's timeout", timeout, zero=0.0)
    if seconds == 0:
        raise ValueError("a call's timeout cannot be 0, which may be a spent budget; math.inf is no limit")
    return seconds


def check_concurrency(limit: float) -> float:
    return limit if limit == math.inf else check_count("max_concurrency", limit, 1)


def check_count(setting: str, value: object, least: int) -> int:
    """Return `value` if it is an integer of at least `least`, or raise an error that names `setting`."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{setting} must be an integer, not {type(value).__name__} {value!r}")
    if value < least:
        raise ValueError(f"{setting} must be at least {least:,}, not {value:,}")
    return value


@dataclass(frozen=True)
class Timeouts:
    """Limits in seconds. `None` inherits; `0` and `math.inf` are no limit, and `grace=0` is no grace."""

    tool: float | None = 600.0
    """Any call."""
    task: float | None = None
    """A sub-agent call; falls back to `tool`."""
    agents: Mapping[str, float | None] = field(default_factory=dict)
    """Any call in a session of the named agent; beats `tool` and `task`."""
    stall_after: float | None = None
    """The stall tracker's window for tools that set none."""
    approval: float = 3600.0
    """A question, or a `Context.paused()` block."""
    grace: float = 1.0
    """How long cancelled code may take to unwind before its result goes out without it."""

    def __post_init__(self) -> None:
        for name in ("tool", "task", "stall_after", "approval", "grace"):
            zero = 0.0 if name == "grace" else math.inf
            seconds = check_seconds(f"Timeouts.{name}", getattr(self, name), zero=zero)
            object.__setattr__(self, name, getattr(Timeouts, name) if seconds is None else seconds)
        agents = {
            agent: check_seconds(f"Timeouts.agents[{agent!r}]", seconds)
            for agent, seconds in _table("Timeouts.agents", self.agents).items()
        }
        object.__setattr__(self, "agents", agents)

    def inherited(self, agent: str | None, *, task: bool = False) -> float:
        """The limit of a call that, like its tool, sets none."""
        override = None if agent is None else self.agents.get(agent)
        if override is not None:
            return override
        if task and self.task is not None:
            return self.task
        assert self.tool is not None
        return self.tool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Timeouts":
        """Read opencode's settings, which are in milliseconds. Other keys are ignored.

        They are `experimental.tool_timeout`, `experimental.task_timeout` and `agent.<name>.tool_timeout`,
        each also with the suffix `_ms`.
        """
        config = _table("the configuration", config)
        experimental = _table("experimental", config.get("experimental"))
        agents = {
            name: _milliseconds(_table(f"agent.{name}", settings), f"agent.{name}", "tool_timeout")
            for name, settings in _table("agent", config.get("agent")).items()
        }
        return cls(
            tool=_milliseconds(experimental, "experimental", "tool_timeout"),
            task=_milliseconds(experimental, "experimental", "task_timeout"),
            agents={name: seconds for name, seconds in agents.items() if seconds is not None},
        )


def _table(setting: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{setting} must be a mapping, not {type(value).__name__}")
    return value or {}


def _milliseconds(table: Mapping[str, Any], path: str, key: str) -> float | None:
    plain, suffixed = (check_seconds(f"{path}.{name}", table.get(name)) for name in (key, f"{key}_ms"))
    if plain and suffixed and plain != suffixed:
        raise ValueError(
            f"{path}.{key} is {table[key]} but {path}.{key}_ms is {table[f'{key}_ms']}; keep one of them"
        )
    milliseconds = plain or suffixed
    return milliseconds and milliseconds / 1000
