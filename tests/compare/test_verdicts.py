"""The harness believes what it sees, not what a strategy says."""

import os
import time
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from trio_tools import ToolError
from trio_tools.compare import SCENARIOS, STRATEGIES, Answer, Env, Scenario, Strategy, Work, compare

RUNTIME = STRATEGIES[-1]


async def save(env):
    await env.sleep(2 * env.limit)
    env.effect("write")
    return "done"


async def quick(env):
    await env.sleep(1)
    return "done"


def one_cell(body, strategy, **options):
    [cell] = compare([Scenario("mine", [Work("job", body)])], [strategy], **options).cells.values()
    return cell


def says(answer, *, after, cancels=False):
    async def call(trial, work):
        async def perform():
            with trio.move_on_after(after if cancels else 1e9):
                await Env(trial).perform(work)

        trial.background.start_soon(perform)
        await trio.sleep(after)
        return answer

    return Strategy("scripted", call)


@pytest.mark.parametrize(
    ("body", "strategy", "verdict"),
    [
        (quick, says(Answer("ok", "done"), after=2), "ok"),
        (save, says(Answer("timeout"), after=60, cancels=True), "ok"),
        (save, says(Answer("timeout"), after=61, cancels=True), "ok"),
        (save, says(Answer("timeout"), after=61.5, cancels=True), "late"),
        (save, says(Answer("timeout", still_running=True), after=60), "lingers"),
        (save, says(Answer("timeout"), after=60), "leaks"),
        (save, says(Answer("ok", "done"), after=2), "untrue"),
        (quick, says(Answer("ok", "something else"), after=2), "untrue"),
        (quick, says(Answer("timeout"), after=60), "untrue"),
        (save, says(Answer("interrupted"), after=60, cancels=True), "untrue"),
        (save, says(Answer("failed"), after=60, cancels=True), "untrue"),
        (save, says(Answer("timeout"), after=1000), "hangs"),
    ],
)
def test_verdict(body, strategy, verdict):
    assert one_cell(body, strategy).verdict == verdict


@pytest.mark.parametrize("other_waits", [1, 3], ids=["beside a call that lingers", "before the last answer"])
def test_each_call_of_a_batch_must_own_up_to_its_own_work(other_waits):
    async def outlasts(env):
        await env.sleep(2.5 * env.limit)

    async def call(trial, work):
        trial.background.start_soon(Env(trial).perform, work)
        await trio.sleep(trial.limit_of(work))
        if work.allowance == 3:
            return Answer("ok")
        return Answer("timeout", still_running=work.name == "other")

    batch = Scenario("batch", [Work("job", save), Work("other", outlasts, allowance=other_waits)])
    [cell] = compare([batch], [Strategy("forgetful", call)]).cells.values()
    assert (cell.verdict, [each.leaked for each in cell.calls]) == ("leaks", [True, False])


def test_an_effect_of_work_that_the_probe_cannot_see_is_still_a_leak():
    async def escapes(env):
        trio.lowlevel.spawn_system_task(save, env)
        return "done"

    cell = one_cell(escapes, RUNTIME)
    assert (cell.verdict, cell.left_running, cell.late_effects[0].at) == ("leaks", {}, 120)


def test_a_tool_may_fail_on_purpose():
    async def refuses(env):
        raise ToolError("no such file")

    seen = compare([Scenario("refusal", [Work("job", refuses)])])
    assert {(cell.verdict, cell.calls[0].status) for cell in seen.cells.values()} == {("ok", "failed")}


def verdicts(body, **options):
    scenario = Scenario("mine", [Work("job", body)], **options)
    return [cell.verdict for cell in compare([scenario]).row(scenario)]


@pytest.mark.slow
@pytest.mark.parametrize("value", [None, 42])
def test_an_answer_is_held_against_what_the_tool_really_returned(value):
    async def returns(env):
        return value

    assert verdicts(returns, healthy=True) == ["ok"] * 6
    assert one_cell(returns, says(Answer("ok", "done"), after=2)).verdict == "untrue"


@pytest.mark.slow
def test_a_tool_that_returns_because_it_was_stopped_has_not_finished():
    async def gives_up(env):
        with suppress(BaseException), env.abortable():
            await env.sleep()
        return "half of it"

    assert verdicts(gives_up) == ["hangs", "untrue", "lingers", "untrue", "untrue", "ok"]


@pytest.mark.slow
def test_a_tool_may_be_aborted_or_fail_inside_its_own_nursery():
    async def waits(env):
        async with trio.open_nursery():
            with env.abortable():
                await env.sleep()

    async def refuses(env):
        async with trio.open_nursery():
            raise ToolError("no such file")

    assert verdicts(waits) == ["hangs", "ok", "lingers", "ok", "ok", "ok"]
    assert verdicts(refuses) == ["ok"] * 6


@pytest.mark.slow
def test_a_loop_that_never_turns_again_hangs():
    async def blocks(env):
        time.sleep(3600)  # noqa: ASYNC251

    cell = one_cell(blocks, RUNTIME, patience=4)
    assert (cell.verdict, cell.frozen) == ("hangs", True)


@pytest.mark.slow
def test_a_tool_that_spins_on_cancellation_lingers():
    async def spins(env):
        while True:
            with suppress(trio.Cancelled):
                await env.sleep()

    cell = one_cell(spins, RUNTIME)
    assert (cell.verdict, cell.answered_at) == ("lingers", 61)


async def has_a_bug(env):
    return 1 / 0


async def has_a_bug_in_a_nursery(env):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(has_a_bug, env)


async def runs_a_command(env):
    await env.run("true")


async def answers_unasked(trial, work):
    return Answer("timeout")


async def returns_the_value(trial, work):
    return await Env(trial).perform(work)


async def dies(trial, work):
    os._exit(3)


@asynccontextmanager
async def cannot_start(trial):
    raise OSError("no sandbox here")
    yield


@pytest.mark.parametrize(
    ("body", "strategy", "cause"),
    [
        (has_a_bug, RUNTIME, "ZeroDivisionError"),
        (has_a_bug, STRATEGIES[0], "ZeroDivisionError"),
        (has_a_bug_in_a_nursery, RUNTIME, "ZeroDivisionError"),
        (runs_a_command, RUNTIME, "needs real_time=True"),
        ("while True pass", RUNTIME, "job failed"),
        ("while True pass", STRATEGIES[1], "job failed"),
        (quick, Strategy("lazy", answers_unasked), "never ran"),
        (quick, Strategy("forgetful", returns_the_value), "must return an Answer, not 'done'"),
        (quick, Strategy("fatal", dies), "died"),
        (quick, Strategy("unready", dies, setup=cannot_start), "no sandbox here"),
    ],
)
def test_a_broken_trial_is_an_error_and_never_a_pass(body, strategy, cause):
    cell = one_cell(body, strategy)
    assert cell.verdict == "error"
    assert cause in cell.error.splitlines()[-1]  # the line that the details and the picture show


JOB = Work("job", quick)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Work("two words", quick), "identifier"),
        (lambda: Work("job", 3), "function or source"),
        (lambda: Work("job", quick, allowance=0), "allowance"),
        (lambda: Work("job", quick, approval="3"), "approval"),
        (lambda: Work("job", "1", approval=3), "is a program"),
        (lambda: Work("job", time.sleep, asyncio=True), "must be an async function"),
        (lambda: Scenario("s", [Work("job", quick, asyncio=True)]), "real_time=True"),
        (lambda: Scenario("", [JOB]), "one line"),
        (lambda: Scenario("s", []), "no call"),
        (lambda: Scenario("s", JOB), "list of Work"),
        (lambda: Scenario("s", [quick]), "list of Work"),
        (lambda: Scenario("s", [JOB, JOB]), "named 'job'"),
        (lambda: Scenario("s", [Work("job", time.sleep)]), "real_time=True"),
        (lambda: Scenario("s", [JOB], wanted="audit"), "list of side effects"),
        (lambda: Scenario("s", [JOB], watch=1), "longer than 1 limits"),
        (lambda: Scenario("s", [Work("job", quick, approval=5)], healthy=True), "longer than 5 limits"),
        (lambda: Scenario("s", [JOB], nested=[Work("inner", "1")]), "cannot call a program"),
        (lambda: Strategy("s", None), "async function"),
        (lambda: Answer("finished"), "finished"),
        (lambda: compare([]), "at least one Scenario"),
        (lambda: compare(["dead await"]), "expected a Scenario"),
        (lambda: compare(SCENARIOS, [RUNTIME, RUNTIME]), "named 'trio_tools'"),
        (lambda: compare(real_limit=float("nan")), "real_limit"),
    ],
)
def test_bad_input_names_the_cause(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


async def test_it_refuses_to_block_an_event_loop():
    with pytest.raises(RuntimeError, match=r"outside trio\.run"):
        compare()


async def term_only(trial, work):
    with trio.move_on_after(trial.limit_of(work)):
        return Answer("ok", await Env(trial, hard_kill=False).perform(work))
    return Answer("timeout")


@pytest.mark.slow
def test_without_a_hard_kill_a_command_that_ignores_term_runs_to_its_end():
    [scenario] = [each for each in SCENARIOS if each.name == "TERM ignored"]
    seen = compare([scenario], [Strategy("TERM only", term_only)])
    assert seen["TERM ignored", "TERM only"].verdict == "late"
