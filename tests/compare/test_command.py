"""`python -m trio_tools compare`, and what it prints and draws."""

import dataclasses
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from rich.console import Console

from trio_tools.cli import main
from trio_tools.compare import SCENARIOS, STRATEGIES, compare, render_details, render_svg, render_table

MINE = """
import trio
from trio_tools.compare import SCENARIOS, Answer, Env, Scenario, Strategy, Work

async def naps(env):
    print("zzz")
    await env.sleep(env.limit * 0.75)
    return "done"

async def impatient(trial, work):
    with trio.move_on_after(trial.limit_of(work) / 2):
        return Answer("ok", await Env(trial).perform(work))
    return Answer("timeout")

scenarios = [Scenario("nap", [Work("nap", naps)], healthy=True)]
strategy = Strategy("impatient", impatient)
"""


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("COLUMNS", "80")
    yield lambda *arguments: (main(["compare", *arguments]), *capfd.readouterr())
    sys.modules.pop("mine", None)


def printed(renderable, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()


def words_of(text):
    return [line.split() for line in text.splitlines()]


def test_the_table_and_the_details(run):
    status, out, err = run("--scenario", "signal ignored", "--details")
    assert (status, err) == (0, "")
    assert "signal ignored late lingers* lingers* ok ok ok" in map(" ".join, words_of(out))
    assert "timeout at 61s (still running); left task until 180s; write at 180s" in " ".join(out.split())


def test_json_of_a_users_own_scenario_and_strategy(run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    status, out, err = run("--load", "mine.py", "--json", "--svg", "mine.svg")
    cells = {(each["scenario"], each["strategy"]): each for each in json.loads(out)["cells"]}
    assert (status, len(cells), err.count("zzz")) == (0, 7, 7)
    assert (cells["nap", "impatient"]["verdict"], cells["nap", "impatient"]["answered_at"]) == ("killed", 30)
    assert (cells["nap", "trio_tools"]["verdict"], cells["nap", "trio_tools"]["answered_at"]) == ("ok", 45)
    assert "impatient" in ElementTree.parse(tmp_path / "mine.svg").getroot().itertext()


def test_what_a_loaded_file_prints_stays_out_of_the_json(run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE + "print('loading')")
    _, out, err = run("--load", "mine.py", "--json", "--strategy", "race")
    assert len(json.loads(out)["cells"]) == 1
    assert "loading" in err


@pytest.mark.slow
def test_json_for_a_reader_that_has_gone():
    command = [sys.executable, "-m", "trio_tools", "compare", "--json", "--scenario=dead await"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_picture_that_cannot_be_written(run, tmp_path):
    (tmp_path / "link.svg").symlink_to("absent/picture.svg")
    status, _, err = run("--scenario", "dead await", "--strategy", "race", "--svg", "link.svg")
    assert (status, err) == (2, "error: cannot write link.svg: No such file or directory\n")


def test_a_broken_scenario_fails_the_command_and_is_explained_once(run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE.replace("env.limit", "env.limt"))
    status, out, err = run("--load", "mine.py", "--strategy", "race", "--strategy", "watchdog")
    assert status == 1
    assert ["nap", "error", "0s", "error", "0s"] in words_of(out)
    assert err.count("AttributeError") == 1


def test_the_list(run):
    status, out, _ = run("--list")
    assert status == 0
    assert all(f" {each.name} " in out for each in (*SCENARIOS, *STRATEGIES))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--scenario", "dead wait"], "did you mean 'dead await'?"),
        (["--strategy", "xyzzy"], "--list shows them"),
        (["--load", "absent.py"], "cannot import absent.py"),
        (["--load", "json"], "defines no Scenario and no Strategy"),
        (["--svg", "absent/picture.svg"], "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.slow
@pytest.mark.parametrize(("width", "extra"), [(60, 0), (80, 0), (80, 3), (120, 0), (120, 3)])
def test_no_cell_is_cut_or_wrapped(width, extra):
    more = [dataclasses.replace(STRATEGIES[2], name=f"race {n}") for n in range(extra)]
    [scenario] = [each for each in SCENARIOS if each.name == "cancellation swallowed"]
    seen = compare([scenario], [*STRATEGIES, *more])
    rows = [words for words in words_of(printed(render_table(seen, width), width)) if "swallowed" in words]
    verdicts = [word for words in rows for word in words if word in ("late", "lingers*")]
    assert verdicts == [cell.verdict + "*" * bool(cell.late_effects) for cell in seen.row(scenario)]
    assert (len(rows) == 1) == ((width, extra) not in [(60, 0), (80, 3)])
    assert ("180s" in rows[0]) == ((width, extra) == (120, 0))


def test_names_stay_text():
    name = "[red]<b>a&b</b>[/]"
    scenario = dataclasses.replace(SCENARIOS[0], name=name, group=name + "1", about=name + "2")
    seen = compare([scenario], [dataclasses.replace(STRATEGIES[0], name=name + "3")])
    shown = printed(render_table(seen, 120), 120) + printed(render_details(seen), 120)
    drawn = list(ElementTree.fromstring(render_svg(seen)).itertext())
    assert all(name + suffix in shown for suffix in (" ", "1", "2", "3"))
    assert all(name + suffix in drawn for suffix in ("", "1", "3"))


CONTROLS = r"""
from trio_tools.compare import Scenario, Work

ODD = "a\x1b[2J\x00\udc80z"

async def writes(env):
    await env.sleep(2 * env.limit)
    env.effect(ODD)

async def breaks(env):
    raise ValueError(ODD)

scenarios = [Scenario(f.__name__, [Work("job", f)], group=ODD, about=ODD) for f in (writes, breaks)]
"""


def test_control_characters_are_spelled_out(run, tmp_path):
    (tmp_path / "mine.py").write_text(CONTROLS)
    _, out, err = run("--load", "mine.py", "--strategy", "race", "--details", "--svg", "mine.svg")
    _, listed, _ = run("--load", "mine.py", "--list")
    drawn = "".join(ElementTree.parse(tmp_path / "mine.svg").getroot().itertext())
    assert [text.count(r"a\x1b[2J\x00\udc80z") for text in (out, err, listed, drawn)] == [5, 1, 2, 3]
