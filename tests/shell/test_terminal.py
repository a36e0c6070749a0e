import shlex
import shutil
import sys

import pytest

from tests.shell.test_jobs import manage, start
from tests.support.processes import linux_only, running_in

pytestmark = linux_only

PYTHON = shlex.quote(sys.executable)


async def at_prompt(session, command):
    job = await start(session, command, tty=True)
    result = await manage(session, job, "wait")
    assert "is waiting for input" in result.text
    return job, result.output


async def send(session, job, text, **arguments):
    return await manage(session, job, "send", input=text, **{"timeout_seconds": 60, **arguments})


async def test_a_session_in_python(open_shell, tmp_path):
    async with open_shell({"env": {"HOME": str(tmp_path)}}) as session:
        job, greeting = await at_prompt(session, f"{PYTHON} -qi")
        assert greeting.endswith(">>> ")
        assert (await send(session, job, "6 * 7")).output == "6 * 7\n42\n>>> "
        slow = await send(session, job, "import time; time.sleep(0.1); print('é' * 2)\n")
        assert slow.output.endswith("\néé\n>>> ")
        assert (await send(session, job, "for n in (1, 2):\n    print(n * 111)\n\n")).output.endswith(
            "111\n222\n>>> "
        )
        busy = await send(session, job, "print('asleep'); time.sleep(300)", until="asleep")
        assert busy.output.count("asleep") == 2
        assert "is running" in busy.text
        assert "KeyboardInterrupt" in (await send(session, job, "\x03")).output
        assert "\n3\n" in (await send(session, job, "n + 1")).output
        # Some versions of Python remember the Ctrl-C, and exit by that signal.
        assert (await send(session, job, "\x04")).value["exit_code"] in (0, -2)


@pytest.mark.parametrize("cursor", ["", r"\033[?25l"])
@pytest.mark.slow
async def test_a_wait_for_the_next_prompt_is_not_ended_by_the_last(open_shell, cursor):
    script = f"printf '{cursor}hello\\n'; while read -p 'ready> ' n; do sleep 0.2; echo got $n; done"
    async with open_shell({"executable": "bash"}) as session:
        job, _ = await at_prompt(session, script)
        for n in range(12):
            assert (await send(session, job, str(n), until="ready>")).output == f"{n}\ngot {n}\nready> "


async def test_a_session_in_pdb(open_shell, tmp_path):
    (tmp_path / "bug.py").write_text("total = 40\ntotal += 2\nprint('done', total)\n")
    async with open_shell() as session:
        job, greeting = await at_prompt(session, f"cd . && {PYTHON} -m pdb bug.py")
        assert greeting.endswith("-> total = 40\n(Pdb) ")
        await send(session, job, "break 3")
        assert "-> print('done', total)" in (await send(session, job, "continue")).output
        assert (await send(session, job, "p total")).output == "p total\n42\n(Pdb) "
        assert (await send(session, job, "quit")).value["exit_code"] == 0


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
@pytest.mark.slow
async def test_a_prompt_of_a_program_that_polls(open_shell):
    script = "readline.createInterface(process.stdin, process.stdout)"
    script += ".question('Name? ', name => process.exit(name.length))"
    async with open_shell() as session:
        job, greeting = await at_prompt(session, f'node -e "{script}"')
        assert greeting == "Name? "
        assert (await send(session, job, "four", check=False)).value["exit_code"] == 4


@pytest.mark.parametrize("executable", ["bash", "sh"])
async def test_a_password_is_read_from_the_terminal_and_not_shown(open_shell, executable):
    command = f"{PYTHON} -c 'import getpass; print(len(getpass.getpass()))' < /dev/null > /dev/stdout"
    async with open_shell({"executable": executable}) as session:
        job, greeting = await at_prompt(session, command)
        assert (greeting, (await send(session, job, "hunter2")).output) == ("Password: ", "\n7\n")


async def test_a_job_that_only_sleeps_is_not_waiting_for_input(open_shell):
    async with open_shell() as session:
        job = await start(session, "printf 'Building: '; sleep 300", tty=True)
        await manage(session, job, "wait", until="Building")
        assert "is running" in (await manage(session, job, "wait", timeout_seconds=0.1)).text


async def test_a_prompt_ends_a_wait_for_a_text_only_once(open_shell):
    async with open_shell() as session:
        job = await start(
            session, "(until [ -e go ]; do sleep 0.02; done; sleep 0.1; echo ready) & cat", tty=True
        )
        assert "is waiting for input" in (await manage(session, job, "wait", until="ready")).text
        await session.call("shell", {"command": "touch go"})
        assert (await manage(session, job, "wait", until="ready")).output == "ready\n"


async def test_the_prompt_that_ended_a_wait_is_reported_though_the_job_then_stirs(open_shell, monkeypatch):
    looks = iter([True])
    monkeypatch.setattr("trio_tools.shell.terminal.Terminal.is_waiting", lambda self: next(looks, False))
    async with open_shell() as session:
        job, _ = await at_prompt(session, "cat")
        assert "is running" in (await manage(session, job, "read")).text


async def test_a_terminal_job_is_torn_down_like_any_other(open_shell, tmp_path, short_waits):
    stubborn = "trap '' HUP TERM; setsid -f sleep 300; cat"
    async with open_shell() as session:
        job, _ = await at_prompt(session, stubborn)
        assert "was stopped" in (await manage(session, job, "stop")).text
        assert running_in(tmp_path) == []
        await at_prompt(session, stubborn)


async def test_all_that_a_job_wrote_before_it_exited_is_kept(open_shell):
    async with open_shell() as session:
        result = await manage(session, await start(session, "seq 20000", tty=True), "wait")
    assert result.value["output"].split("\n") == [*map(str, range(1, 20001)), ""]


async def test_input_that_cannot_be_delivered_is_explained(open_shell):
    async with open_shell() as session:
        assert "tty=true" in (await send(session, await start(session, "sleep 300"), "x")).text
        job, _ = await at_prompt(session, "read x; stty raw -echo; echo deaf; sleep 300")
        assert "at most 4095 bytes" in (await send(session, job, "x" * 5000)).text
        assert "go together" in (await manage(session, job, input="x")).text
        await send(session, job, "", until="deaf")
        assert "only part" in (await send(session, job, "line\n" * 100_000, timeout_seconds=0.05)).text
        await manage(session, job, "stop")
        assert "Nothing was sent" in (await send(session, job, "x")).text
