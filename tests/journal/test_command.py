"""`python -m trio_tools journal`."""

import argparse
import re
import subprocess
import sys
import time

import pytest
import trio
from rich.text import Text

from tests.journal.helpers import contents, journalled, opened, wait_until_free
from tests.support.processes import ROOT
from trio_tools import Context
from trio_tools.cli import journal as command


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def show(*arguments, status=0):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.main(parser.parse_args([str(each) for each in arguments])) == status
        printed = capsys.readouterr()
        return re.sub(r"\d\d:\d\d:\d\d | \d+\.\d\ds", "", printed.err if status else printed.out)

    return show


async def test_it_shows_a_pause_and_a_late_ending(place, show, autojump_clock):
    async def stubborn(ctx: Context) -> None:
        with ctx.paused():
            await ctx.session.log.flush()
            shown.append(show(place))
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    shown = []
    async with journalled(place, stubborn) as session:
        await session.call("stubborn", timeout=1)
        await trio.sleep(100)
    assert "stubborn waiting" in shown[0]
    assert "stubborn timeout (ran on, and ended ok at " in show(place)


def test_it_shows_a_live_host_and_then_a_dead_one_and_changes_nothing(tmp_path, place, hosts, show):
    with hosts.running("in_a_subagents_tool", tmp_path, place) as pid:
        before = contents(tmp_path)
        live = show(place)
    wait_until_free(place)
    dead = show(place)
    assert contents(tmp_path) == before

    assert re.search(rf"^s .* process {pid}( on \S+)? +2 +1 +1$", live, re.MULTILINE)
    assert re.search(r"^`- task running \[session s/helper-\w+\] .*Write two lines", live, re.MULTILINE)
    assert re.search(r'^   \|- append ok .*"one".* -> wrote one$', live, re.MULTILINE)
    assert "\n   `- append_and_hang running" in live
    assert "process" not in dead
    assert "\n|- append ok" in show(place, re.search(r"s/helper-\w+", dead)[0])
    assert "\n   `- append_and_hang interrupted (outcome unknown)" in dead


async def test_a_closed_journal_is_left_as_it_was(tmp_path):
    async with journalled(tmp_path / "journal.db") as session:
        await session.call("add", {"a": 1, "b": 2})
    before = contents(tmp_path)
    arguments = [sys.executable, "-m", "trio_tools", "journal", tmp_path / "journal.db"]
    printed = subprocess.check_output(arguments, cwd=ROOT, text=True)  # noqa: ASYNC221
    assert '{"a":1,"b":2} -> 3' in printed
    assert contents(tmp_path) == before


async def test_a_long_session_is_cut_unless_named(place, show):
    async with journalled(place) as session:
        for a in range(12):
            await session.call("add", {"a": a, "b": 0})

    def values(*arguments):
        return [int(value) for value in re.findall(r"-> (\d+)", show(place, *arguments))]

    assert "s (its last 10 calls)" in show(place)
    assert values() == list(range(2, 12))
    assert values("s") == values("s", "--last", 12) == list(range(12))
    assert values("s", "--last", 2) == [10, 11]


@pytest.mark.parametrize("options", [(), ("--full",)])
async def test_stored_text_stays_text(place, show, options):
    hostile = "[/bold][red]:smile:\x1b]0;title\x07\x9b2J\u202eé"

    async def echo(text: str) -> str:
        return text

    async with journalled(place, echo, id=hostile) as session:
        await session.call("echo", {"text": hostile})
        await session.call(hostile + "\n\ud800")
    printed = show(place, *options)
    assert printed.replace("\n", "").isprintable()
    assert printed.count(r"[/bold][red]:smile:\x1b]0;title\x07\x9b2J\u202eé") >= 4


async def test_it_lists_questions_and_answers_one(place, show):
    async def run(*arguments, **options):
        return await trio.to_thread.run_sync(lambda: show(place, *arguments, **options))

    async with opened(place) as calls:
        key = calls.queue("refund")
        calls.ask(key, "q1", arguments={"to": "x" * 300, "amount": 900}, content="\x1b[2J[red]Pay?")
        calls.ask(key, "q2", expires=time.time() + 86_400 * 3.5)
        calls.park(key, {})
    listed = await run("--questions")
    assert '"amount":900' in listed
    assert r"asks: \x1b[2J[red]Pay?" in listed
    assert "question q2 in session s, open for 3 days" in listed
    assert "refund waiting" in await run()
    assert "question q1" in await run("s")

    assert "takes JSON" in await run("--answer", "q1", "no", status=1)
    assert "Answered refund" in await run("--answer", "q1", "false")
    assert "answered already" in await run("--answer", "q1", "true", status=1)
    assert "is unknown" in await run("--answer", "q3", "true", status=1)
    assert "q1" not in await run("--questions")
    async with opened(place) as calls:
        assert await calls.log.read_answer("q1") == "false"


async def test_a_terminal_gets_styled_lines_that_are_cut_to_its_width(tmp_path, show, monkeypatch):
    async with journalled(tmp_path / "journal.db") as session:
        await session.call("add", {"a": "語" * 100, "b": 2})
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
    styled = show(tmp_path / "journal.db", "s").splitlines()[-1]
    plain = Text.from_ansi(styled)
    assert "\x1b[31mfailed" in styled
    assert plain.plain.endswith("…")
    assert 40 < plain.cell_len <= 60
    assert "語" * 100 in show(tmp_path / "journal.db", "s", "--full")


async def test_errors_name_their_cause(tmp_path, show):
    path = tmp_path / "journal.db"
    assert "No such file" in show(path, status=1)
    assert "No such file" in show(path, "--answer", "q", "true", status=1)
    assert not path.exists()
    async with journalled(path):
        pass
    assert "has no session 'other'" in show(path, "other", status=1)
    path.write_text("some notes")
    assert "not an SQLite database" in show(path, status=1)
