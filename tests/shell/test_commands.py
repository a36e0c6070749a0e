import shutil
import time
import tracemalloc
from contextlib import ExitStack

import psutil
import pytest
import trio

from tests.support.processes import CAN_CONFINE, is_alive, linux_only, running_in
from tests.support.waiting import until
from trio_tools import Call, CodeMode, Denied, Shell, Timeouts
from trio_tools.testing import open_test_session


async def run(session, command, **arguments):
    return await session.call("shell", {"command": command, **arguments})


def jump_at_output(clock):
    """A listener that lets 30 s pass when a command prints, so that no test waits for a limit."""
    return lambda event: event.kind == "output" and clock.jump(30)


async def test_output_in_order_and_the_exit_code(open_shell):
    async with open_shell() as session:
        ok = await run(session, "echo a; echo b >&2; echo c")
        failed = await run(session, "echo why; exit 3")
        crashed = await run(session, "kill -9 $$")
    assert ok.value == {"output": "a\nb\nc\n", "exit_code": 0, "job": None}
    assert ok.text.count("a\nb\nc") == 1
    assert "code 0" in ok.text
    assert (failed.status, failed.value["exit_code"]) == ("failed", 3)
    assert "code 3" in failed.text
    assert "why" in failed.text
    assert "killed by SIGKILL" in crashed.text


async def test_it_returns_on_exit_and_says_what_it_stopped(open_shell, tmp_path):
    until_exec = "while grep -qsvx sleep /proc/$!/comm; do :; done"  # Until then it has the shell's name.
    async with open_shell() as session:
        result = await run(session, f"sleep 300 & {until_exec}; echo hi")
        assert running_in(tmp_path) == []
    assert (result.status, result.output, result.still_running) == ("ok", "hi\n", False)
    assert "Stopped" in result.text
    assert "`sleep`" in result.text
    assert "background=true" in result.text


STUBBORN = "(trap '' TERM; echo partial; sleep 5; touch marker) & wait"


@pytest.mark.parametrize(
    "command", [STUBBORN, pytest.param(f'setsid -f bash -c "{STUBBORN}"; sleep 300', marks=linux_only)]
)
@pytest.mark.parametrize("limit", ["host", "model"])
@pytest.mark.slow
async def test_a_tree_that_ignores_term_is_killed_never_early(
    open_shell, tmp_path, autojump_clock, command, limit
):
    async with open_shell({"timeout": 1 if limit == "host" else 60}, timeouts=Timeouts(grace=3)) as session:
        await session.call("shell", {"command": "true"}, timeout=60)
        began = time.monotonic()
        result = await run(session, command, timeout_seconds=1 if limit == "model" else None)
        assert time.monotonic() - began >= 1
        assert running_in(tmp_path) == []
    assert (result.status, result.output, result.still_running) == ("timeout", "partial\n", False)
    assert result.metadata["timeout"] is True
    assert "partial" in result.text
    assert not (tmp_path / "marker").exists()


async def test_a_slow_command_is_ok_under_autojump_and_the_clock_jumps_again(open_shell, autojump_clock):
    async with open_shell(timeouts=Timeouts(stall_after=0.05)) as session:
        assert (await run(session, "sleep 0.1", timeout_seconds=100)).ok
        await trio.sleep(3600)


async def test_output_streams_and_survives_an_interrupt_with_the_commands_last_words(open_shell):
    def on_event(event):
        if event.kind == "output" and "ready" in event.text:
            session.interrupt()

    async with open_shell(on_event=on_event, timeouts=Timeouts(grace=60)) as session:
        result = await run(session, "trap 'seq 50000; exit' TERM; (echo ready; exec sleep 300) & wait")
    assert result.status == "interrupted"
    assert result.output.split() == ["ready", *map(str, range(1, 50001))]


@pytest.mark.slow
async def test_a_flood_is_held_in_constant_memory(open_shell):
    async with open_shell() as session:
        tracemalloc.start()
        try:
            result = await run(session, "echo FIRST; yes | head -c 200000000; echo FAILED; exit 1")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 20_000_000
    assert len(result.text.encode()) <= 50 * 1024
    for part in ("FIRST", "FAILED", "omitted", "code 1"):
        assert part in result.text


async def test_an_endless_flood_still_times_out(open_shell):
    async with open_shell() as session:
        assert (await run(session, "true")).ok  # Starts the helpers, so that the flood has all the time.
        assert (await run(session, "yes", timeout_seconds=0.05)).status == "timeout"


async def test_bytes_that_are_not_utf8_become_valid_text(open_shell):
    async with open_shell() as session:
        assert (await run(session, r"printf 'a\377b'")).output == "a\ufffdb"


async def test_the_model_can_neither_extend_nor_switch_off_the_limit(open_shell, tmp_path, mock_clock):
    async with open_shell(
        timeouts=Timeouts(tool=30, grace=60), on_event=jump_at_output(mock_clock)
    ) as session:
        capped = await run(session, "echo; exec sleep 300", timeout_seconds=120000)
        refused = [await run(session, "touch ran", timeout_seconds=each) for each in (0, -1, "nan")]
    assert capped.status == "timeout"
    assert "30 s" in capped.text
    for result in refused:
        assert (result.status, result.started) == ("failed", False)
        assert "timeout_seconds" in result.text
    assert not (tmp_path / "ran").exists()


async def test_the_environment_is_filtered_and_unattended(open_shell, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    monkeypatch.setenv("PAGER", "less")
    async with open_shell({"env": {"MINE": "1", "TERM": "vt100"}}) as session:
        assert (await run(session, 'echo "$API_KEY/$PAGER/$MINE/$TERM"')).output == "/cat/1/vt100\n"


@pytest.mark.parametrize("executable", ["bash", "sh"])
async def test_a_command_longer_than_an_argument_may_be(open_shell, tmp_path, executable):
    body = "it's $HOME `x` \\n\n" * 30_000
    async with open_shell({"executable": executable}) as session:
        result = await run(session, f"cat > file <<'END'\n{body}END\nread x || exit 4")
    assert result.value["exit_code"] == 4
    assert (tmp_path / "file").read_text() == body


async def test_what_cannot_run_is_explained(open_shell, tmp_path):
    async with open_shell() as session:
        assert "empty" in (await run(session, " ")).text
        assert "NUL" in (await run(session, "echo \0")).text
        assert "surrogates" in (await run(session, "echo \ud800")).text
        assert "background=true" in (await run(session, "true", tty=True)).text
        for workdir in ("absent", "~\0"):
            assert "is not a directory" in (await run(session, "touch ran", workdir=workdir)).text
        assert not (tmp_path / "ran").exists()


async def test_the_model_is_told_what_the_options_mean(open_shell):
    async with open_shell() as session:
        properties = session.tools[0].input_schema["properties"]
    assert "host's limit" in properties["timeout_seconds"]["description"]
    assert "job number" in properties["background"]["description"]


async def test_a_batch_runs_in_order(open_shell):
    commands = ["sleep 0.1; echo 1 >> log", "echo 2 >> log", "cat log"]
    async with open_shell() as session:
        results = await session.run([Call(each, "shell", {"command": each}) for each in commands])
    assert results[-1].output == "1\n2\n"


async def test_a_hook_can_refuse_a_command(open_shell, tmp_path):
    async def approve(call, ctx):
        raise Denied(f"Not {call.arguments['command']}.")

    async with open_shell(before=[approve]) as session:
        assert (await run(session, "touch ran")).status == "denied"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
async def test_many_commands_interrupted_together_leave_no_process(open_shell, tmp_path):
    ready = set()

    def on_event(event):
        if event.kind == "output":
            ready.add(event.call_id)

    options = {"on_event": on_event, "max_concurrency": 100, "timeouts": Timeouts(grace=60)}
    async with open_shell({"sequential": False}, **options) as session:
        async with session.turn() as turn:
            for index in range(100):
                turn.start(Call(str(index), "shell", {"command": "(echo; exec sleep 300) & wait"}))
            await until(lambda: len(ready) == 100)
            session.interrupt()
        assert running_in(tmp_path) == []
    assert [(each.status, each.still_running) for each in turn.results] == [("interrupted", False)] * 100


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"timeout": "60"}, "timeout"),
        ({"cwd": "/no/such/place"}, "cwd"),
        ({"executable": "no-such-shell"}, "no-such-shell"),
        ({"env": {"PORT": 80}}, "PORT"),
        ({"max_jobs": -1}, "max_jobs"),
        ({"writable": "~/.npm"}, "list of paths"),
        ({"network": "no"}, "network"),
        ({"network": False, "confine": False}, "needs confine"),
    ],
)
def test_bad_settings_are_named_at_set_up(options, named):
    with pytest.raises((TypeError, ValueError, OSError), match=named):
        Shell(**options)


async def test_a_command_is_never_taken_for_an_option_of_the_shell(open_shell):
    async with open_shell() as session:
        result = await run(session, "-x; echo next")
    assert result.ok
    assert result.output.endswith("not found\nnext\n")


@linux_only
async def test_trees_too_slow_for_the_grace_are_reported_and_still_die(open_shell, tmp_path):
    daemons, alive_when_delivered = {}, set()

    def on_event(event):
        if event.kind == "output":
            daemons[event.call_id] = int(event.text)
        elif event.kind == "finished" and is_alive(daemons[event.call_id]):
            alive_when_delivered.add(event.call_id)

    command = "trap '' TERM; setsid -f sh -c 'echo $$; exec sleep 300'; exec sleep 300"
    options = {"on_event": on_event, "timeouts": Timeouts(grace=0.001)}
    async with open_shell({"sequential": False}, **options) as session:
        with ExitStack() as paused:
            async with session.turn() as turn:
                for index in range(10):
                    turn.start(Call(str(index), "shell", {"command": command}))
                await until(lambda: len(daemons) == 10)
                [server] = set(psutil.Process(daemons["0"]).parents()) & set(psutil.Process().children())
                server.suspend()  # Or on a busy machine it could end them all before the host looks.
                paused.callback(server.resume)
                session.interrupt()
        await until(lambda: not running_in(tmp_path))
    reported = {result.id for result in turn.results if result.still_running}
    assert reported
    assert reported >= alive_when_delivered


async def test_a_workdir_is_relative_to_cwd_and_does_not_carry_over(open_shell, tmp_path):
    (tmp_path / "sub dir").mkdir()
    async with open_shell() as session:
        for workdir in ("sub dir", str(tmp_path / "sub dir")):
            assert (await run(session, "pwd -P", workdir=workdir)).output == f"{tmp_path}/sub dir\n"
        assert (await run(session, "pwd -P")).output == f"{tmp_path}\n"


@pytest.mark.parametrize("background", [False, True])
async def test_with_its_directory_gone_a_command_starts_elsewhere_and_says_so(
    open_shell, tmp_path, background
):
    async with open_shell() as session:
        shutil.rmtree(tmp_path)
        result = await run(session, f"ls > /dev/null && mkdir {tmp_path}", background=background)
        assert result.ok
        assert f"{tmp_path} is gone" in result.text
        assert f"started in {tmp_path.parent}." not in result.text
        await until(tmp_path.exists)
        assert (await run(session, "pwd -P")).output == f"{tmp_path}\n"


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
@pytest.mark.parametrize("executable", ["bash", "sh"])
async def test_a_search_of_command_lines_does_not_find_its_own_shell(open_shell, tmp_path, executable):
    async with open_shell({"executable": executable}) as session:
        for template in ("while pgrep -f {}; do sleep 1; done", "! pgrep -f {}", "pgrep -f '{}'"):
            command = template.format(f"no-such-job{tmp_path}")
            result = await run(session, command, timeout_seconds=30, check=False)
            assert (result.status, result.output) == ("ok", ""), command


async def test_how_a_command_reaches_its_shell_does_not_show(open_shell):
    async with open_shell() as session:
        assert (await run(session, "env | grep -c 'some marker'; echo $#")).output == "0\n0\n"
        if shutil.which("bash"):
            assert (await run(session, "sh -c 'kill -9 $$; :'")).value["exit_code"] == -9


@linux_only
async def test_a_program_is_told_how_to_get_an_exit_code():
    async with open_test_session(Shell(confine=CAN_CONFINE), CodeMode()) as session:
        raised = await session.call("execute", {"code": "(await tools.shell('exit 3'))['exit_code']"})
        code = "(await tools.shell('exit 3', check=False))['exit_code']"
        assert (await session.call("execute", {"code": code})).value == 3
        stub = await session.call("execute", {"code": "await search_tools('shell')"})
        assert "check=False" not in (await run(session, "exit 3")).text
    assert raised.status == "failed"
    assert "check=False" in raised.text
    assert "raises in a program" in stub.text


async def test_a_timeout_comes_with_one_piece_of_advice(open_shell, mock_clock):
    options = {"timeouts": Timeouts(grace=60), "on_event": jump_at_output(mock_clock)}
    async with open_shell({"timeout": 30}, **options) as session:
        hosts = await run(session, "echo; exec sleep 300", timeout_seconds=600)
        models = await run(session, "sleep 300", timeout_seconds=0.01)
        assert (await session.call("shell", {"command": "true"}, timeout=60)).metadata == {}
    assert "timeout_seconds cannot extend" in hosts.text
    for result in (hosts, models):
        assert result.text.count("background=true") == 1
        assert "Do not repeat" not in result.text
