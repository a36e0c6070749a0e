"""Scope teardown against timers: the same scenarios under each strategy, every outcome observed."""

from .env import Env
from .harness import Comparison, compare
from .observation import CallSeen, Effect, Observation, Verdict
from .scenario import Aborted, Scenario, Signal, Timing, Work
from .scenarios import SCENARIOS
from .strategies import STRATEGIES
from .strategy import Answer, Strategy, Trial
from .svg import render_svg
from .table import render_details, render_table

__all__ = [
    "SCENARIOS",
    "STRATEGIES",
    "Aborted",
    "Answer",
    "CallSeen",
    "Comparison",
    "Effect",
    "Env",
    "Observation",
    "Scenario",
    "Signal",
    "Strategy",
    "Timing",
    "Trial",
    "Verdict",
    "Work",
    "compare",
    "render_details",
    "render_svg",
    "render_table",
]
