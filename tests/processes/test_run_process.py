import os

import psutil
import trio

from tests.support.processes import descendants_named, linux_only, running_in
from tests.support.waiting import until
from trio_tools import Context, Timeouts
from trio_tools.processes import commands
from trio_tools.testing import assert_no_leaks, open_test_session


async def call(command, *, timeout=None, **options):
    async def run(ctx: Context):
        return await ctx.run_process(command, **options)

    async with assert_no_leaks(), open_test_session(run, timeouts=Timeouts(stall_after=0.05)) as session:
        return await session.call("run", timeout=timeout)


async def test_it_captures_both_streams_and_echoes_them():
    result = await call(["sh", "-c", "cat; echo err >&2"], stdin="é\n")
    done = result.unwrap()
    assert (done.returncode, done.stdout, done.stderr, done.truncated) == (0, "é\n", "err\n", False)
    assert sorted(result.output.split()) == ["err", "é"]


async def test_input_and_output_larger_than_a_pipe_do_not_deadlock():
    result = await call(["cat"], stdin=b"x" * 3_000_000, echo=False)
    assert (result.unwrap().stdout, result.output) == ("x" * 3_000_000, "")
    assert (await call(["true"], stdin=b"x" * 3_000_000)).ok


async def test_output_past_the_limit_keeps_head_and_tail_and_says_so():
    done = (await call(["seq", "10000"], max_output=100)).unwrap()
    assert done.truncated
    assert done.stdout.startswith("1\n2\n")
    assert done.stdout.endswith("9999\n10000\n")
    assert "omitted" in done.stdout


async def test_a_failure_fails_the_call_unless_unchecked():
    result = await call(["sh", "-c", "echo why; exit 2"])
    assert (result.status, result.error.message, result.output) == (
        "failed",
        "sh exited with code 2.",
        "why\n",
    )
    assert (await call(["sh", "-c", "kill -9 $$"], check=False)).value.returncode == -9


async def test_a_quiet_command_neither_stalls_nor_times_out_early(autojump_clock):
    result = await call(["sleep", "0.1"], timeout=60)
    assert result.ok
    assert 0.1 <= result.elapsed < 60


async def test_a_filter_that_ends_just_after_the_command_is_heard(monkeypatch):
    monkeypatch.setattr(commands, "_DRAIN", 60)  # So that a loaded machine is not what is tested.
    done = (await call(["bash", "-c", "printf 'b\\na\\n' > >(sleep 0.1; sort)"])).unwrap()
    assert (done.stdout, done.leftovers) == ("a\nb\n", ())


async def test_a_tree_in_the_calls_nursery_ends_when_the_tool_returns(tmp_path):
    async def serve(ctx: Context) -> str:
        ctx.nursery.start_soon(lambda: ctx.run_process(["sleep", "300"], cwd=tmp_path))
        await until(lambda: running_in(tmp_path))
        return "done"

    async with assert_no_leaks(), open_test_session(serve) as session:
        result = await session.call("serve")
        assert (result.value, result.still_running, running_in(tmp_path)) == ("done", False, [])


@linux_only
async def test_a_survivor_is_named_in_the_result(tmp_path):
    """With both helpers dead at once, nothing is left that could end the command."""

    async def orphan(ctx: Context) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: ctx.run_process(["sleep", "60"], cwd=tmp_path, check=False))
            await until(lambda: running_in(tmp_path) == ["sleep 60"])
            [command] = descendants_named("sleep", os.getpid())
            keeper, server, host = command.parents()[:3]
            assert host == psutil.Process()
            started.append(command)
            await until(lambda: keeper.status() == psutil.STATUS_SLEEPING)
            server.suspend()
            keeper.kill()
            server.kill()

    started = []
    async with assert_no_leaks(), open_test_session(orphan) as session:
        result = await session.call("orphan")
    started[0].kill()
    assert result.still_running
    assert f"`sleep` (pid {started[0].pid})" in result.text


async def test_the_model_learns_a_leftovers_name_but_not_its_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_DRAIN", 0.01)

    async def connect(ctx: Context) -> None:
        done = await ctx.run_process(["sh", "-c", "(sleep 300; : --token hunter2) &"], cwd=tmp_path)
        lines.extend(process.command for process in done.leftovers)

    lines = []
    async with assert_no_leaks(), open_test_session(connect) as session:
        result = await session.call("connect")
    assert "sh` (pid" in result.text
    assert "hunter2" not in result.text
    assert any("hunter2" in line for line in lines)


@linux_only
async def test_a_sync_tools_command_ends_with_its_call(tmp_path):
    def build(ctx: Context) -> None:
        script = f"cd {tmp_path}; setsid -f sleep 300; echo building; sleep 300"
        trio.from_thread.run(ctx.run_process, ["sh", "-c", script])

    def on_event(event):
        if event.kind == "output":
            session.interrupt()

    options = {"on_event": on_event, "timeouts": Timeouts(grace=30)}
    async with assert_no_leaks(), open_test_session(build, **options) as session:
        result = await session.call("build")
        assert (result.status, result.output, result.still_running) == ("interrupted", "building\n", False)
        assert running_in(tmp_path) == []
