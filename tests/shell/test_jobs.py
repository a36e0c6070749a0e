import os
import sys

import pytest
import trio

from tests.support.processes import CAN_CONFINE, ROOT, linux_only, running_in
from tests.support.waiting import until
from trio_tools import Call, Context, Shell, open_runtime
from trio_tools.journal import Journal
from trio_tools.testing import assert_no_leaks


async def start(session, command, **arguments):
    result = await session.call("shell", {"command": command, "background": True, **arguments})
    assert f"job {result.unwrap()['job']}" in result.text
    return result.value["job"]


async def manage(session, job, action="read", **arguments):
    return await session.call("shell_job", {"job": job, "action": action, **arguments})


async def read_some(session, job):
    with trio.fail_after(30):
        while not (result := await manage(session, job)).output:  # noqa: ASYNC110
            await trio.sleep(0.01)
    return result


async def test_each_read_gives_what_is_new_and_wait_gives_the_exit_code(open_shell, tmp_path):
    os.mkfifo(tmp_path / "gate")
    async with open_shell() as session:
        job = await start(session, "echo one; cat gate; exit 2")
        first = await read_some(session, job)
        await session.call("shell", {"command": "echo two > gate"})
        last = await manage(session, job, "wait")
    assert first.value == {"output": "one\n", "exit_code": None, "job": job}
    assert "is running" in first.text
    assert last.value == {"output": "two\n", "exit_code": 2, "job": job}
    assert last.status == "failed"


async def test_stop_ends_the_whole_tree_and_may_be_repeated(open_shell, tmp_path, short_waits):
    async with open_shell() as session:
        job = await start(session, "(trap '' TERM; echo ready; sleep 300) & wait")
        await read_some(session, job)
        stopped = await manage(session, job, "stop")
        assert running_in(tmp_path) == []
        assert (await manage(session, job, "stop")).text == stopped.text
    assert stopped.ok
    assert "was stopped" in stopped.text


async def test_a_job_survives_an_interrupt_and_a_wait_that_ends(open_shell, tmp_path):
    def on_event(event):
        if event.kind == "started" and event.call_id == "wait":
            session.interrupt()

    async with open_shell(on_event=on_event) as session:
        async with session.turn() as turn:
            job = await start(session, "sleep 300")
            await session.run([Call("wait", "shell_job", {"job": job, "action": "wait"})])
        assert turn.interrupted
        waited = await manage(session, job, "wait", timeout_seconds=0.05)
        cut_off = await session.call("shell_job", {"job": job, "action": "wait"}, timeout=0.2)
        assert running_in(tmp_path)
    assert (waited.status, cut_off.status) == ("ok", "timeout")
    assert "is running" in waited.text
    assert "is running" in cut_off.text
    assert 'use action="wait"' in cut_off.text
    assert "Do not repeat" not in cut_off.text


@linux_only
async def test_a_daemon_keeps_its_job_alive(open_shell, tmp_path, short_waits):
    async with open_shell() as session:
        job = await start(session, "setsid -f sleep 300 >/dev/null 2>&1")
        while "code 0" not in (result := await manage(session, job, "wait", timeout_seconds=0.05)).text:
            pass
        assert "is running" in result.text
        await until(lambda: running_in(tmp_path) == ["sleep 300"])


async def test_jobs_belong_to_their_session_and_end_with_it(tmp_path):
    async with assert_no_leaks(), open_runtime([Shell(cwd=tmp_path, confine=CAN_CONFINE)]) as runtime:
        async with runtime.open_session() as mine, runtime.open_session() as other:
            job = await start(mine, "sleep 300")
            assert "sleep 300" in (await mine.call("shell_job")).text
            assert "no job 1" in (await manage(other, job, "stop")).text
            assert running_in(tmp_path)
        assert running_in(tmp_path) == []


async def test_an_idle_job_lets_the_clock_jump_to_its_own_limit(open_shell, autojump_clock):
    async with open_shell() as session:
        job = await start(session, "sleep 300", timeout_seconds=1000)
        await trio.sleep(900)
        assert "is running" in (await manage(session, job)).text
        await trio.sleep(101)
        result = await manage(session, job, "wait")
    assert result.status == "timeout"
    assert "limit of 1000 s" in result.text


async def test_waiting_takes_real_time_under_autojump(open_shell, autojump_clock):
    async with open_shell() as session:
        job = await start(session, "sleep 0.05; echo done")
        assert (await manage(session, job, "wait")).value == {"output": "done\n", "exit_code": 0, "job": job}


async def test_a_job_that_nobody_reads_is_not_blocked_by_its_output(open_shell):
    async with open_shell() as session:
        job = await start(session, f"yes | head -c 20000000; echo last # {'long ' * 30_000}")
        result = await manage(session, job, "wait")
    assert result.value["output"].endswith("last\n")
    assert len(result.value["output"]) < 2_000_000


async def test_the_number_of_running_jobs_is_limited(open_shell):
    async with open_shell({"max_jobs": 1}) as session:
        job = await start(session, "sleep 300")
        assert "limit" in (await session.call("shell", {"command": "true", "background": True})).text
        await manage(session, job, "stop")
        assert await start(session, "true") == job + 1


async def test_with_no_jobs_allowed_the_model_is_offered_none(open_shell, short_waits):
    async with open_shell({"max_jobs": 0, "name": "bash"}) as session:
        (offered,) = session.tools
        result = await session.call("bash", {"command": "sleep 300 &"})
    assert list(offered.input_schema["properties"]) == ["command", "timeout_seconds", "workdir", "check"]
    assert "background" not in offered.description + result.text


async def test_the_jobs_forgotten_are_those_that_ended_first(open_shell, tmp_path):
    os.mkfifo(tmp_path / "gate")
    async with open_shell() as session:
        long = await start(session, "cat gate")
        for _ in range(70):
            await manage(session, await start(session, "true"), "wait")
        await session.call("shell", {"command": "echo built > gate"})
        await manage(session, long, "wait")
        await manage(session, await start(session, "true"), "wait")
        listed = (await session.call("shell_job")).text.splitlines()
        forgotten = await manage(session, long + 1)
    assert len(listed) == 64
    assert listed[0] == f"Job {long} (`cat gate`) exited with code 0."
    assert forgotten.error.kind == "invalid_input"


async def test_a_wait_ends_when_a_text_appears_even_in_pieces(open_shell, tmp_path):
    os.mkfifo(tmp_path / "gate")
    async with open_shell() as session:
        job = await start(session, r"printf 'starting\nre'; cat gate; printf '\033[1mady'; sleep 300")
        early = await manage(session, job, "wait", until="re")
        missed = await manage(session, job, "wait", until="absent", timeout_seconds=0.05)
        await session.call("shell", {"command": ": > gate"})
        ready = await manage(session, job, "wait", until="ady")
    assert (early.output, missed.output, ready.output) == ("starting\nre", "", "ady")
    assert "has not appeared" in missed.text
    assert "has appeared" in ready.text


async def test_a_wait_for_a_text_ends_with_the_job(open_shell):
    async with open_shell() as session:
        job = await start(session, "echo crashed; exit 1")
        result = await manage(session, job, "wait", until="ready", check=False)
    assert (result.status, result.value["exit_code"]) == ("ok", 1)
    assert "has not appeared" in result.text


CRASH = """
import os, sys, trio
from trio_tools import Shell, open_runtime
from trio_tools.journal import Journal

async def main():
    async with open_runtime([Shell(confine=False)], journal=Journal(sys.argv[1])) as runtime:
        async with runtime.open_session("kept") as session:
            for _ in range(2):
                result = await session.call("shell", {"command": "sleep 5", "background": True})
                print(result.value["job"], flush=True)
            os._exit(0)

trio.run(main)
"""


@pytest.mark.slow
async def test_numbers_are_not_reused_after_a_crash(tmp_path):
    path = tmp_path / "journal.db"
    crashed = await trio.run_process([sys.executable, "-c", CRASH, path], cwd=ROOT, capture_stdout=True)
    assert crashed.stdout.split() == [b"1", b"2"]
    async with (
        open_runtime([Shell(cwd=tmp_path, confine=CAN_CONFINE)], journal=Journal(path)) as runtime,
        runtime.open_session("kept") as session,
    ):
        job = await start(session, "sleep 300")
        stale = await manage(session, 1, "stop")
        assert job > 2
        assert "is running" in (await manage(session, job)).text
    assert "no job 1" in stale.text
    assert "every job from before that has ended" in stale.text


async def test_a_sub_agents_jobs_are_named_when_they_end_and_numbered_on_when_it_resumes(open_shell):
    async def delegate(ctx: Context) -> int:
        async with ctx.open_session("helper") as child:
            return await start(child, "sleep 300")

    async with open_shell(tools=[delegate]) as session:
        first, second = await session.call("delegate"), await session.call("delegate")
    assert (first.value, second.value) == (1, 2)
    assert "Job 1 (`sleep 300`) was stopped" in first.text
