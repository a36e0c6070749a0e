import math

import pytest

from trio_tools import Timeouts, tool


def test_defaults():
    assert Timeouts.from_config({}) == Timeouts() == Timeouts(tool=600, approval=3600, grace=1)


@pytest.mark.parametrize("suffix", ["", "_ms"])
def test_opencode_settings_are_milliseconds(suffix):
    timeouts = Timeouts.from_config(
        {
            "theme": "dark",
            "experimental": {f"tool_timeout{suffix}": 1500, f"task_timeout{suffix}": 9000, "other": "x"},
            "agent": {"build": {f"tool_timeout{suffix}": 250, "model": "m"}, "plan": {"model": "m"}},
        }
    )
    assert timeouts == Timeouts(tool=1.5, task=9, agents={"build": 0.25})
    assert [timeouts.inherited("build"), timeouts.inherited("build", task=True)] == [0.25, 0.25]
    assert [timeouts.inherited("plan"), timeouts.inherited("plan", task=True)] == [1.5, 9]


def test_task_falls_back_to_tool():
    assert Timeouts.from_config({"experimental": {"tool_timeout": 2000}}).inherited(None, task=True) == 2


def test_zero_disables():
    timeouts = Timeouts.from_config(
        {"experimental": {"task_timeout": 0}, "agent": {"a": {"tool_timeout": 0}}}
    )
    assert timeouts.inherited(None, task=True) == timeouts.inherited("a") == math.inf
    assert timeouts.inherited(None) == 600


def test_two_spellings_must_agree():
    assert Timeouts.from_config({"experimental": {"tool_timeout": 5, "tool_timeout_ms": 5.0}}).tool == 0.005
    with pytest.raises(ValueError, match=r"experimental\.tool_timeout is 0 .*tool_timeout_ms is 6"):
        Timeouts.from_config({"experimental": {"tool_timeout": 0, "tool_timeout_ms": 6}})


@pytest.mark.parametrize("bad", ["60000", True, math.nan, -1, [1]])
def test_a_wrong_value_is_named(bad):
    for build, name in [
        (lambda: Timeouts.from_config({"experimental": {"tool_timeout": bad}}), "experimental.tool_timeout"),
        (lambda: Timeouts.from_config({"agent": {"a": {"tool_timeout_ms": bad}}}), "agent.a.tool_timeout_ms"),
        (lambda: Timeouts.from_config({"experimental": bad}), "experimental"),
        (lambda: Timeouts(grace=bad), "Timeouts.grace"),
        (lambda: Timeouts(agents={"a": bad}), "Timeouts.agents"),
        (lambda: tool(lambda: 1, name="x", stall_after=bad), "stall_after of tool 'x'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            build()
