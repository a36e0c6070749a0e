"""The built-in scenarios under the built-in strategies."""

import functools
import re
import time
from pathlib import Path

import pytest

from trio_tools.compare import SCENARIOS, STRATEGIES, Effect, Scenario, Work, compare

pytestmark = pytest.mark.slow

VIRTUAL = [each for each in SCENARIOS if not each.real_time]
NAMES = [each.name for each in STRATEGIES]
NOTES = Path(__file__).parents[2] / "notes"

# When the last answer comes, under each strategy in turn.
ANSWERED_AT = {
    "dead await": [None, 60, 60, 60, 60, 60],
    "signal ignored": [180, 61, 60, 60, 60, 60],
    "cancellation swallowed": [180, 61, 60, 61, 180, 61],
    "slow cleanup": [None, 61, 60, 61, 180, 61],
    "endless retries": [None, 60, 60, None, 60, 60],
    "leaked task": [6, 6, 6, 6, 6, 6],
    "interrupt mid-batch": [180, 25, 24, 24, 24, 24],
    "stuck program": [None, 60, 60, 60, 60, 0],
    "slow approval": [186, 186, 186, 186, 186, 186],
    "steady progress": [180, 180, 180, 180, 180, 180],
    "long call in a program": [180, 60, 60, 180, 60, 180],
    "approval in a program": [186, 60, 60, 186, 60, 186],
    "undeclared long job": [180, 60, 60, 180, 60, 60],
    "wanted background task": [6, 6, 6, 6, 6, 6],
}


def pick(items, *names):
    return [each for each in items if each.name in names]


@functools.cache
def observe_once():
    return compare(VIRTUAL, patience=100)


@pytest.fixture
def virtual():
    return observe_once()


def test_virtual_times_are_exact(virtual):
    assert {each.name: [cell.answered_at for cell in virtual.row(each)] for each in VIRTUAL} == ANSWERED_AT


def test_virtual_scenarios_repeat_exactly(virtual):
    again = compare([each for each in VIRTUAL if not each.has_programs], patience=100)
    assert again.cells == {names: virtual[names] for names in again.cells}


@pytest.mark.parametrize("interrupt_at", [None, 0.5, 1])
def test_a_step_that_ties_with_a_timer_or_an_interrupt_repeats_exactly(interrupt_at):
    async def writes_twice_a_limit(env, shuffles):
        for _ in range(shuffles):  # forked trials would all get the same order from Trio's scheduler
            env.spawn(lambda env: env.sleep(0))
        with env.abortable():
            for _ in range(2):
                await env.sleep(env.limit / 2)
                env.effect("write")
            await env.sleep()

    works = [Work("job", functools.partial(writes_twice_a_limit, shuffles=n)) for n in range(8)]
    copies = [Scenario(f"copy {n}", [work], interrupt_at=interrupt_at) for n, work in enumerate(works)]
    seen = compare(copies, STRATEGIES[1:], patience=100)
    assert len({tuple((cell.calls, cell.effects) for cell in seen.row(each)) for each in copies}) == 1


def test_the_essay_and_its_picture_show_what_is_observed(virtual):
    essay, picture = (NOTES / "comparison.md").read_text(), (NOTES / "comparison.svg").read_text()
    for scenario in VIRTUAL:
        cells = virtual.row(scenario)
        words = [cell.verdict + "\\*" * bool(cell.late_effects) for cell in cells]
        assert f"| {scenario.name} | {' | '.join(words)} |" in essay
        drawn = re.findall(rf"<title>{scenario.name}, .*?</title><text[^>]*>(\w+)<", picture)
        assert drawn == [cell.verdict for cell in cells]


def test_an_ignored_signal_writes_after_the_answer_and_a_cancelled_scope_does_not(virtual):
    signalled, scoped = virtual["signal ignored", "abort signal"], virtual["signal ignored", "trio_tools"]
    assert (signalled.left_running, signalled.late_effects) == ({"task": 1}, (Effect("write", 180),))
    assert (scoped.left_running, scoped.effects, scoped.active_until) == ({}, (), 60)


@pytest.mark.parametrize("strategy", NAMES)
def test_every_strategy_keeps_a_finished_result_through_an_interrupt(virtual, strategy):
    read, fetch, _ = virtual["interrupt mid-batch", strategy].calls
    assert (read.status, read.at, fetch.status, fetch.at) == ("ok", 6, "interrupted", 24)


def test_no_strategy_ever_says_what_is_untrue(virtual):
    assert all(call.true for cell in virtual.cells.values() for call in cell.calls)


def test_every_strategy_lets_quiet_work_use_its_whole_limit():
    async def just_in_time(env):
        await env.sleep(env.limit - 0.5)
        return "done"

    seen = compare([Scenario("just in time", [Work("job", just_in_time)], healthy=True)])
    assert [(cell.verdict, cell.answered_at) for cell in seen.cells.values()] == [("ok", 59.5)] * 6


def test_every_strategy_spares_a_thread_that_reports_progress():
    def downloads(env):
        while env.now() < 1.25 * env.limit:
            time.sleep(0.02)
            env.progress()
        return "done"

    calls = [Work("job", downloads, open_ended=True)]
    seen = compare([Scenario("thread", calls, healthy=True, real_time=True, watch=2)], real_limit=2)
    assert [cell.verdict for cell in seen.cells.values()] == ["ok"] * 6


def test_an_interrupt_during_an_approval_runs_nothing():
    async def deploy(env):
        env.effect("deploy")

    seen = compare([Scenario("esc", [Work("deploy", deploy, approval=2)], interrupt_at=0.5)])
    for cell in seen.cells.values():
        assert (cell.verdict, cell.calls[0].status, cell.answered_at, cell.effects) == (
            "ok",
            "interrupted",
            30,
            (),
        )


def test_a_programs_limit_reaches_its_call_except_in_a_race(virtual):
    cells = [virtual["long call in a program", name] for name in ("abort signal", "move_on_after", "race")]
    assert [cell.active_until for cell in cells] == [60, 60, 180]


def test_what_blocking_and_asyncio_tools_do_after_their_answer():
    scenarios = [each for each in SCENARIOS if each.group.startswith("Blocking")]
    seen = compare(scenarios, pick(STRATEGIES, "move_on_after", "trio_tools"), real_limit=3, jobs=24)
    essay = (NOTES / "comparison.md").read_text()
    assert len(scenarios) == 12
    for scenario in scenarios:
        words = [cell.verdict + "\\*" * bool(cell.late_effects) for cell in seen.row(scenario)]
        [row] = re.findall(rf"(?m)^\| {scenario.name} \|.*", essay)
        assert row.endswith(f"| {' | '.join(words)} |")


def test_every_rival_that_stops_a_command_kills_it_and_admits_to_what_escapes():
    scenarios = pick(SCENARIOS, "TERM ignored", "detached grandchild")
    seen = compare(scenarios, pick(STRATEGIES, "abort signal", "watchdog", "move_on_after"), real_limit=3)
    assert [cell.effects for cell in seen.row(scenarios[0])] == [()] * 3
    assert [cell.calls[0].still_running for cell in seen.row(scenarios[1])] == [True] * 3


def test_what_real_processes_and_threads_leave_running():
    # Lateness is not asserted: it depends on the machine. The stubborn work lasts 9 s.
    names = ("thread on a lock", "busy program", "TERM ignored", "detached grandchild")
    scenarios = pick(SCENARIOS, *names)
    seen = compare(scenarios, pick(STRATEGIES, "race", "move_on_after", "trio_tools"), real_limit=3)
    left = {each.name: [sorted(cell.left_running) for cell in seen.row(each)] for each in scenarios}
    assert left == {
        "thread on a lock": [["thread"], ["thread"], ["thread"]],
        "busy program": [["process", "program"], [], []],
        "TERM ignored": [["process", "task"], [], []],
        "detached grandchild": [["process", "task"], ["process"], []],
    }
    assert {cell.calls[0].status for cell in seen.cells.values()} == {"timeout"}
    assert [effect.label for effect in seen["TERM ignored", "race"].late_effects] == ["write"]
    assert seen["TERM ignored", "trio_tools"].effects == ()
