"""Approvals across real hosts that are killed, take turns or race: every effect happens once at most."""

import json
import random
import re
import signal
from collections import Counter

import pytest
import trio

from tests.journal import tickets
from tests.journal.helpers import lines, run_sql, stored_calls, wait_until_free, walk
from tests.journal.workload import witness
from tests.support.processes import linux_only
from trio_tools.journal import Journal, read_journal

pytestmark = linux_only


def label_of(call):
    return (json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments)["label"]


def check(folder, place):
    """Compare the witness with the journal, in which every ticket has ended. Return the calls by label."""
    log = lines(folder / "log")
    for line, times in Counter(log).items():
        assert times == 1 or not line.startswith(("effect", "asked", "answered")), f"{line}: {times} times"
    with read_journal(place) as view:
        tops = [each.id for each in view.sessions() if each.parent_id is None]
        calls = [call for id in tops for call in walk(view.calls(id))]
    assert {call.result.status for call in calls} <= {"ok", "denied", "interrupted"}
    effects = [call for call in calls if call.name in ("notify", "refund")]
    labelled = {label_of(call): call.result for call in effects}
    assert len(labelled) == len(effects), "a call has two records"
    for index, line in enumerate(log):
        step, label = line.split()
        if step == "effect":
            assert labelled[label].started, f"{label} ran, and its result denies it"
            assert not label.endswith("no"), f"{label} ran though it was refused"
            assert not label.endswith("yes") or f"answering {label}" in log[:index], f"{label} ran unasked"
    for label, result in labelled.items():
        assert not result.ok or f"effect {label}" in log
    assert run_sql(place, "SELECT id FROM questions") + run_sql(place, "SELECT state FROM parked") == []
    return labelled


@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        ("direct", 5),
        pytest.param("direct", 50, marks=pytest.mark.slow),
        pytest.param("agent", 50, marks=pytest.mark.slow),
        pytest.param("subagent", 50, marks=pytest.mark.slow),
        pytest.param("program", 50, marks=pytest.mark.slow),
    ],
)
def test_hosts_killed_round_an_ask_an_answer_and_a_resume(tmp_path, place, hosts, kind, kills):
    moments = random.Random(kills)
    last_steps = Counter()
    for _ in range(kills):
        pid = hosts.start(
            "at_the_tickets", tmp_path, place, kind, moments.randint(1, 12), moments.random() / 250
        )
        assert hosts.wait(pid) == -signal.SIGKILL
        last_steps[lines(tmp_path / "log")[-1].split()[0]] += 1
        wait_until_free(place)
    assert hosts.wait(hosts.start("at_the_tickets", tmp_path, place, kind, 0, 0)) == 0
    results = check(tmp_path, place)
    outcomes = Counter(result.status.value for label, result in results.items() if label.endswith("yes"))
    print(f"killed after: {dict(last_steps)}; approved refunds: {dict(outcomes)}")
    if kills >= 50:
        assert len(last_steps) >= 4
        outlived_a_host = r"(?s)asked (\S+yes)\n.*host .*effect \1"
        assert re.search(outlived_a_host, (tmp_path / "log").read_text())


async def answer(folder, place, *endings):
    async with Journal(place) as journal:
        for question in await journal.questions():
            if question.content.endswith(endings):
                witness(folder / "log", f"answering {question.content}")
                await journal.answer(question.id, "true" if question.content.endswith("yes") else "false")


def test_hosts_pass_a_parked_program_between_them(tmp_path, place, hosts):
    for ending in (None, "yes", "no"):
        if ending:
            trio.run(answer, tmp_path, place, ending)
        assert hosts.wait(hosts.start("advancing", tmp_path, place, "program")) == 0
    told = [line for line in lines(tmp_path / "log") if line.startswith(("effect", "result"))]
    assert told == [
        "effect program.before",
        "result waiting",
        "effect program.yes",
        "result waiting",
        "effect program.after",
        "result ok",
    ]
    check(tmp_path, place)
    (program,) = stored_calls(place, "program")
    assert program.result.output == f"{program.result.value}\n"


@pytest.mark.slow
def test_two_hosts_race_to_resume(tmp_path, place, hosts):
    async def park_all():
        desk = tickets.Desk(tmp_path)
        async with desk.open(place, programs=True) as runtime:
            for id in ids:
                await desk.advance(runtime, id)
        await answer(tmp_path, place, "yes", "no")

    ids = [f"{kind}-{number}" for kind in ("direct", "program") for number in range(20)]
    trio.run(park_all)
    racers = [hosts.start("racing", tmp_path, place, ids) for _ in range(2)]
    assert [hosts.wait(pid) for pid in racers] == [0, 0]
    results = check(tmp_path, place)
    assert [results[f"{id}.yes"].status for id in ids] == ["ok"] * len(ids)
    assert any(line.startswith("refused") for line in lines(tmp_path / "log")), "they never met"
