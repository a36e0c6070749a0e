import io
import json
import signal
import subprocess
import sys

import pytest

from tests.support.processes import needs_landlock
from trio_tools.cli import main

COMMAND = [sys.executable, "-m", "trio_tools"]
TOOLS = """
import trio
from trio_tools import Shell, tool

print("importing")

@tool
async def add(a: int, b: int) -> int:
    return a + b

@tool
async def hang():
    await trio.sleep_forever()

def shout(text: str):
    print("noise")
    return text.upper()

everything = [add, shout, Shell(confine=False)]
number = 3
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)

    def run(*arguments, program=""):
        command = [*COMMAND, "run", *arguments]
        return subprocess.run(
            command, input=program, capture_output=True, encoding="utf-8", cwd=tmp_path, timeout=100
        )

    return run


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """As `run`, without the cost of another interpreter."""
    (tmp_path / "mine.py").write_text(TOOLS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments, program=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(program.encode())))
        status = main(["run", *arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    yield run
    for name in ("mine", "awkward"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("spec", ["mine:add", "mine:everything", "mine", "mine.py", "./mine.py:add"])
def test_prints_then_value(run_here, spec):
    done = run_here("-", "--tools", spec, program='print("hi")\n[await tools.add(1, 2)]')
    assert (done.returncode, done.stdout) == (0, "hi\n[3]\n")


def test_the_value_has_a_line_of_its_own(run_here):
    assert run_here("-", program='print("a", end="")\n5').stdout == "a\n5\n"


def test_a_reader_that_leaves_interrupts_the_program(tmp_path):
    (tmp_path / "program.py").write_text("import time\nwhile True: print(1); time.sleep(0.01)")
    command = [*COMMAND, "run", "program.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipe" not in process.stderr.read()
    assert process.returncode == 130


def test_json_is_all_that_reaches_standard_output(run_here):
    done = run_here(
        "-", "--tools", "mine:everything", "--json", program='print("hi")\nawait tools.shout("a")'
    )
    result = json.loads(done.stdout)
    assert (result["status"], result["value"], result["output"]) == ("ok", "A", "hi\n")
    assert [call["name"] for call in result["calls"]] == ["shout"]


def test_json_shows_a_decimal_as_text(run_here):
    done = run_here("-", "--json", program='import decimal\n[decimal.Decimal("9.50")]')
    assert json.loads(done.stdout)["value"] == ["9.50"]


def test_a_failure_goes_to_standard_error_with_a_non_zero_exit(run_here):
    done = run_here("-", "--tools", "mine", program='print("once".upper())\nawait tools.add(1, 2)\n1/0')
    assert (done.returncode, done.stdout) == (1, "ONCE\n")
    assert "ONCE" not in done.stderr
    for words in ("Line 3", "ZeroDivisionError", "Traceback", "add("):
        assert words in done.stderr


@pytest.mark.parametrize(
    "saved",
    [
        "x = 'é'\nx\n".encode("utf-8-sig"),
        "x = 'é'\r\nx\r\n".encode(),
        "# -*- coding: cp1252 -*-\nx = 'é'\nx".encode("cp1252"),
    ],
)
@pytest.mark.slow
def test_a_program_as_editors_save_it(run, tmp_path, saved):
    (tmp_path / "program.py").write_bytes(saved)
    assert run("program.py").stdout == "é\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "cannot read missing.py"),
        (["wide.py"], "Save it as UTF-8"),
        (["-", "--tools", "absent:x"], "cannot import absent"),
        (["-", "--tools", "wide.py"], "cannot import"),
        (["-", "--tools", "mine:ad"], "did you mean 'add'"),
        (["-", "--tools", "mine:number"], "not a tool"),
        (["-", "--mcp", "absent.json"], "absent.json"),
    ],
)
@pytest.mark.slow
def test_bad_usage_names_the_cause(run, tmp_path, arguments, cause):
    (tmp_path / "wide.py").write_text("1", encoding="utf-16")
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "trio_tools/cli" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--timeout -1", "--timeout: give a number of seconds"),
        ("--tool-timeout 5s", "--tool-timeout: give a number of seconds"),
        ("--compute-time nan", "--compute-time: give a number of seconds"),
        ("--stall-after -1", "--stall-after: give a number of seconds"),
        ("--package scikit-learn", "--package: give one name"),
        ("--read-only absent", "--read-only: 'absent' does not exist"),
        ("--workspace program.py", "--workspace: 'program.py' is not a folder"),
        (
            "--engine monty --workspace out",
            "--engine monty has no packages or files, so it cannot take --workspace",
        ),
        pytest.param(
            f"--workspace {sys.prefix}", "--workspace: the workspace cannot be", marks=needs_landlock
        ),
    ],
)
def test_errors_name_flags(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").touch()
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["run", "program.py", *arguments.split()]))
    assert message in capsys.readouterr().err


def test_silence_ends_a_call(run_here):
    done = run_here("-", "--tools", "mine", "--stall-after", "0.1", "--json", program="await tools.hang()")
    assert json.loads(done.stdout)["calls"][0]["status"] == "stalled"


def test_ctrl_c_is_an_interrupt(run, tmp_path):
    (tmp_path / "program.py").write_text('print("ready")\nawait tools.hang()')
    command = [*COMMAND, "run", "program.py", "--tools", "mine"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "interrupted by the user" in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_mcp_servers_from_a_file(run, tmp_path):
    servers = {"mcpServers": {"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}}}
    (tmp_path / "servers.json").write_text(json.dumps(servers))
    done = run(
        "-", "--mcp", "servers.json", program='await tools.time.get_current_time(timezone="Asia/Tokyo")'
    )
    assert done.returncode == 0, done.stderr
    assert "+09:00" in done.stdout


@pytest.mark.slow
def test_the_demo():
    done = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("execute ok", "fetch timeout", "execute stalled", "shell interrupted", "Nothing is left"):
        assert words in done.stdout


AWKWARD = """
import sys, trio
from trio_tools import Context, tool

@tool
async def confirm(ctx: Context):
    return await ctx.ask("Sure?")

@tool(shield=True)
async def immortal():
    print("ready", file=sys.stderr, flush=True)
    await trio.sleep_forever()
"""


def test_a_question_is_declined(run_here, tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    done = run_here("-", "--tools", "awkward", "--json", program="await tools.confirm()")
    assert json.loads(done.stdout)["value"] is False
    assert "answering false to confirm: Sure?" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("reader_leaves", [False, True])
def test_a_second_ctrl_c_gets_past_a_task_that_will_not_stop(tmp_path, reader_leaves):
    (tmp_path / "awkward.py").write_text(AWKWARD)
    (tmp_path / "program.py").write_text("await tools.immortal()")
    command = [*COMMAND, "run", "program.py", "--tools", "awkward"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as host:
        try:
            assert host.stderr.readline() == "ready\n"
            host.send_signal(signal.SIGINT)
            assert any("closing waits for immortal" in line for line in host.stderr)
            if reader_leaves:
                host.stderr.close()
            host.send_signal(signal.SIGINT)
            assert host.wait(60) == 130
        finally:
            host.kill()
