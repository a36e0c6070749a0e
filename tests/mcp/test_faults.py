"""Servers that die, wedge, stall and babble."""

import json
import os
import random
import signal
import sys
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked
from trio_util import run_and_cancelling

from tests.mcp.servers import names, open_checked_session
from tests.support.processes import is_alive, open_host
from tests.support.waiting import read_until, until
from trio_tools import Call
from trio_tools.mcp import McpServer
from trio_tools.mcp.connection import backoff
from trio_tools.testing import assert_no_leaks


@asynccontextmanager
async def hurried(clock):
    """Make seconds pass ten times as fast. A rate would not do, as waits for a server reset it."""

    async def hurry():
        while True:
            await trio.sleep(0.01)
            clock.jump(0.09)

    async with run_and_cancelling(hurry):
        yield


@pytest.mark.parametrize("heir", [False, True], ids=["alone", "child holds stdout"])
async def test_exit_mid_call_fails_with_stderr_and_the_next_call_reconnects(unruly, heir):
    server = unruly.server()
    async with open_checked_session(server, show_errors=True) as session:
        first = (await session.call("u.pid")).value
        result = await session.call("u.crash", {"heir": heir}, timeout=60)
        assert (result.status, result.error.kind) == ("failed", "mcp_disconnected")
        assert "exited with code 3" in result.text
        assert "disk on fire" in result.text
        assert "may or may not have taken effect" in result.text
        assert len(result.text) < 3000
        assert server.state == "failed"

        assert (await session.call("u.pid")).unwrap() != first
        assert (server.state, server.error) == ("ready", None)
        assert unruly.calls() == ["pid", "crash", "pid"]
        heirs = [entry["heir"] for entry in unruly.entries() if "heir" in entry]
        assert [is_alive(pid) for pid in heirs] == [False] * heir


async def test_every_call_in_flight_fails_and_waiting_calls_share_one_replacement(unruly):
    async with open_checked_session(unruly.server()) as session:
        async with session.turn() as turn:
            for index in range(5):
                turn.start(Call(f"p{index}", "u.park", {}))
            await until(lambda: len(unruly.calls()) == 5)
            os.kill(unruly.received("launched")[0]["pid"], signal.SIGKILL)
            await turn.wait()
        assert ["killed by SIGKILL" in result.text for result in turn.results] == [True] * 5

        results = await session.run([Call(f"c{index}", "u.pid", {}) for index in range(5)])
        assert len({result.unwrap() for result in results}) == 1
        assert len(unruly.received("launched")) == 2
        assert unruly.calls() == ["park"] * 5 + ["pid"] * 5


async def test_a_reply_written_just_before_exit_arrives(unruly):
    server = unruly.server()
    async with open_checked_session(server) as session:
        for _ in range(3):
            assert (await session.call("u.retire")).unwrap() == "goodbye"
            await until(lambda: server.state == "failed")


async def test_a_server_that_closes_stdout_and_lives_on_is_replaced(unruly, mock_clock):
    mock_clock.rate = 1
    async with open_checked_session(unruly.server()) as session:
        first = (await session.call("u.pid")).value
        async with hurried(mock_clock):
            assert "closed its stdin or stdout" in (await session.call("u.hang_up")).text
        assert (await session.call("u.echo")).ok
        assert not is_alive(first)


@pytest.mark.slow
async def test_calls_end_on_time_when_stdin_is_full_and_the_server_is_restarted(unruly):
    async with open_checked_session(unruly.server(probe_timeout=0.5)) as session:
        wedged = (await session.call("u.wedge")).value
        calls = [Call(f"c{index}", "u.echo", {"pad": "x" * 200_000}, timeout=0.3) for index in range(8)]
        results = await session.run(calls)
        # A call held by the SDK's shielded write would outlast its grace and be `still_running`.
        assert [(result.status, result.still_running) for result in results] == [("timeout", False)] * 8

        assert (await session.call("u.pid")).unwrap() != wedged
        assert not is_alive(wedged)
        assert unruly.calls() == ["wedge", "pid"]


async def test_a_call_that_timed_out_in_the_queue_never_reaches_the_server(unruly, tmp_path, mock_clock):
    async def jump_once_blocked():
        await wait_all_tasks_blocked(0.05)
        mock_clock.jump(30)

    mock_clock.rate = 1
    gate = tmp_path / "gate"
    async with open_checked_session(unruly.server(probe_timeout=60)) as session:
        async with session.turn() as turn:
            turn.start(Call("busy", "u.block", {"until": str(gate)}))
            await until(lambda: unruly.calls() == ["block"])
            pad = {"pad": "x" * 2_000_000}
            async with run_and_cancelling(jump_once_blocked):
                queued = await session.run([Call(f"c{n}", "u.echo", pad, timeout=30) for n in range(4)])
            held = await session.call("u.pid", timeout=0.1)
            gate.touch()
            await turn.wait()
        assert [result.status for result in queued] == ["timeout"] * 4
        assert "never sent" in held.text
        assert (await session.call("u.sleep", {"seconds": 0})).ok
        assert unruly.calls() == ["block", "echo", "sleep"]  # the one that was half written


async def test_a_busy_server_is_not_taken_for_a_wedged_one(unruly, tmp_path, mock_clock):
    mock_clock.rate = 1
    gate = tmp_path / "gate"
    async with open_checked_session(unruly.server(probe_timeout=60)) as session, session.turn() as turn:
        turn.start(Call("busy", "u.block", {"until": str(gate)}))
        await until(lambda: unruly.calls() == ["block"])
        assert (await session.call("u.echo", timeout=0.1)).status == "timeout"
        await wait_all_tasks_blocked()
        mock_clock.jump(120)
        await wait_all_tasks_blocked()
        gate.touch()
        await turn.wait()
        assert turn.results[0].unwrap() == "released"


async def test_a_failing_probe_does_not_cost_a_call_in_flight(unruly):
    async with open_checked_session(unruly.server("overloaded")) as session, session.turn() as turn:
        turn.start(Call("slow", "u.park", {}))
        await until(unruly.calls)
        await session.call("u.reply", {"error": {"code": -32603, "message": "Try later"}})
        await turn.wait()
        assert turn.results[0].unwrap() == "at last"


async def test_a_silent_handshake_has_a_deadline_and_healthy_servers_are_kept(unruly, caplog):
    silent, healthy = unruly.server("silent", name="mute", startup_timeout=0.5), unruly.server()
    async with open_checked_session(silent, healthy) as session:
        assert (silent.state, healthy.state) == ("failed", "ready")
        assert silent.error == "MCP server 'mute' did not start within 0.5 s."
        assert caplog.messages == [silent.error]
        assert {name.partition(".")[0] for name in names(session)} == {"u"}
        assert (await session.call("u.echo")).ok
    assert (silent.state, healthy.state) == ("closed", "closed")


async def test_servers_start_side_by_side(unruly):
    servers = [unruly.server("sociable", name=name) for name in "abc"]  # each waits for the other two
    async with open_checked_session(*servers):
        assert [server.state for server in servers] == ["ready"] * 3


async def test_cancelling_start_up_ends_the_server(unruly):
    async def open_for_ever():
        async with open_checked_session(unruly.server("silent")):
            pytest.fail("a silent server cannot have started")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_for_ever)
        await until(lambda: unruly.received("launched"))
        nursery.cancel_scope.cancel()
    assert not is_alive(unruly.received("launched")[0]["pid"])


async def test_a_missing_program_is_reported(tmp_path):
    server = McpServer.stdio("ghost", tmp_path / "no-such-program")
    async with open_checked_session(server) as session:
        assert names(session) == []
        assert "did not start" in server.error
        assert "no-such-program" in server.error


async def test_a_server_that_never_started_can_be_tried_again(unruly):
    unruly.refuse_to_start()
    server = unruly.server()
    async with open_checked_session(server) as session:
        assert server.error == "MCP server 'u' exited with code 1. Its stderr ended with:\nno licence key"
        assert not await server.connect()
        unruly.repair()
        assert await server.connect()
        assert (await session.call("u.echo")).ok


@pytest.mark.slow
async def test_a_server_that_never_started_is_retried_ever_less_often(unruly, autojump_clock):
    unruly.refuse_to_start()
    server = unruly.server()
    async with open_checked_session(server) as session:
        for _ in range(300):
            await trio.sleep(0.02)
            assert server.state == "failed"  # during an attempt too
            assert "no licence key" in server.error
        await trio.sleep(500)
        assert 7 <= len(unruly.received("launched")) / 2 <= 9  # each attempt tries both handshakes

        unruly.repair()
        await trio.sleep(1000)
        assert (server.state, server.error) == ("ready", None)
        assert (await session.call("u.echo")).ok
        launches = len(unruly.received("launched"))
        await session.call("u.crash")
        await trio.sleep(10**6)
        assert len(unruly.received("launched")) == launches


async def test_settings_that_a_dying_server_prints_reach_the_host_but_not_the_model(unruly):
    arguments = [*unruly.arguments(), "--key=first-secret", "postgres://me:second-secret@db/shop"]
    server = McpServer.stdio("u", sys.executable, arguments, env={"AUTH": "Bearer third-secret"})
    async with open_checked_session(server, show_errors=True) as session:
        result = await session.call("u.blurt")
        assert server.error.count("secret") == 3
    assert "cannot log in with" in result.text
    assert "secret" not in result.text


async def test_by_default_only_the_host_reads_a_dying_servers_stderr(unruly):
    server = unruly.server()
    async with open_checked_session(server) as session:
        unruly.refuse_to_start()
        crashed = await session.call("u.crash")
        assert "disk on fire" in server.error
        unsent = await session.call("u.echo")
        assert "no licence key" in server.error
    assert ("exited with code 3" in crashed.text, "disk on fire" in crashed.text) == (True, False)
    assert ("licence" in unsent.text, unsent.started) == (False, False)


async def test_a_server_that_exits_on_the_version_probe_is_started_again_without_it(unruly, caplog):
    server = unruly.server("brittle")
    async with open_checked_session(server) as session:
        assert (server.state, caplog.messages) == ("ready", [])
        await session.call("u.crash")
        assert (await session.call("u.echo")).ok
    assert (len(unruly.received("launched")), len(unruly.received("server/discover"))) == (3, 1)


async def test_restarts_back_off_and_happen_only_for_a_call(unruly, autojump_clock):
    async with open_checked_session(unruly.server(), show_errors=True) as session:
        unruly.refuse_to_start()
        await session.call("u.crash")
        start = trio.current_time()
        for _ in range(3):
            result = await session.call("u.echo")
            assert result.error.kind == "mcp_unavailable"
            assert "never sent" in result.text
            assert "no licence key" in result.text
        assert trio.current_time() - start >= 0.25 + 0.5
        assert len(unruly.received("launched")) == 4

        await trio.sleep(3600)
        assert len(unruly.received("launched")) == 4
        unruly.repair()
        assert (await session.call("u.echo")).ok


def test_backoff_doubles_up_to_a_limit():
    assert [backoff(failures) for failures in (1, 2, 3, 4, 9, 10_000)] == [0, 0.25, 0.5, 1, 30, 30]


@pytest.mark.slow
async def test_progress_is_activity_and_becomes_events(unruly):
    events = []
    async with open_checked_session(unruly.server(stall_after=1), on_event=events.append) as session:
        assert (await session.call("u.tick", {"count": 15, "interval": 0.2})).unwrap() == "done"
    reports = [(event.completed, event.total, event.text) for event in events if event.kind == "progress"]
    assert reports == [(step, 15, f"step {step}") for step in range(1, 16)]


async def test_progress_for_ever_times_out(unruly, mock_clock):
    def pass_time(event):
        if event.kind == "progress":
            mock_clock.jump(10)

    mock_clock.rate = 1
    server = unruly.server(stall_after=40, timeout=60, probe_timeout=0.1)
    async with open_checked_session(server, on_event=pass_time) as session:
        assert (await session.call("u.tick", {"count": 10**6, "interval": 0.02})).status == "timeout"
        assert (await session.call("u.pid", timeout=60)).ok


async def test_no_progress_is_a_stall(unruly):
    async with open_checked_session(unruly.server(stall_after=0.2)) as session:
        result = await session.call("u.park")
        assert result.status == "stalled"
        assert "MCP server 'u' was silent for 0.2 s." in result.text
        assert ".py" not in result.text


async def test_the_server_hears_of_a_cancelled_call_and_its_late_reply_is_ignored(unruly):
    async with open_checked_session(unruly.server()) as session:
        async with session.turn() as turn:
            turn.start(Call("c", "u.park", {}))
            await until(unruly.calls)
            session.interrupt()
        (result,) = turn.results
        assert (result.status, result.still_running) == ("interrupted", False)
        assert "told to cancel" in result.text

        assert (await session.call("u.echo", {"n": 1})).unwrap() == '{"n": 1}'
        (cancellation,) = unruly.received("notifications/cancelled")
        assert cancellation["params"]["requestId"] == unruly.received("tools/call")[0]["id"]
        assert len(unruly.received("launched")) == 1


async def test_the_reply_arrives_through_noise(unruly):
    async with open_checked_session(unruly.server()) as session:
        assert (await session.call("u.noisy", timeout=60)).unwrap() == "heard"
        assert (await session.call("u.garbled", timeout=60)).text.startswith("a\ufffdb ")


@pytest.mark.slow
async def test_a_large_reply_arrives_and_an_enormous_one_is_refused(unruly):
    async with open_checked_session(unruly.server()) as session:
        assert len((await session.call("u.flood", {"mebibytes": 8})).unwrap()) == 8 * 2**20
        assert "more than 64 MiB" in (await session.call("u.flood", {"mebibytes": 65})).text
        assert (await session.call("u.echo")).ok


async def test_closing_asks_first_then_ends_the_whole_tree(unruly):
    async with open_checked_session(unruly.server()) as session:
        daemon = (await session.call("u.spawn")).value
    assert unruly.received("end of input")
    assert not is_alive(daemon)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
async def test_no_mix_of_crashes_and_timeouts_replays_a_call_or_swaps_a_reply(unruly, seed):
    chance = random.Random(seed)

    async def caller(session, numbers):
        for number in numbers:
            timeout = chance.choice([0.001, 0.005, 60, 60])
            if chance.random() < 0.03:
                await session.call(chance.choice(["u.crash", "u.retire"]), timeout=timeout)
            result = await session.call("u.echo", {"n": number}, timeout=timeout)
            if result.ok:
                assert json.loads(result.value) == {"n": number}
            elif "never sent" in result.text:
                unsent.add(number)
            elif timeout == 60:
                assert result.error.kind == "mcp_disconnected"

    unsent = set()
    async with open_checked_session(unruly.server()) as session, trio.open_nursery() as nursery:
        for first in range(0, 160, 40):
            nursery.start_soon(caller, session, range(first, first + 40))
    arguments = [entry["params"]["arguments"] for entry in unruly.received("tools/call")]
    seen = [each["n"] for each in arguments if each]
    assert len(seen) == len(set(seen)) > 20
    assert unsent.isdisjoint(seen)


async def test_virtual_time_does_not_jump_during_real_work(unruly, autojump_clock):
    async with open_checked_session(unruly.server()) as session:
        slow = await session.call("u.sleep", {"seconds": 0.3}, timeout=60)
        assert slow.ok
        assert 0.3 <= slow.elapsed < 60

        start = os.times().elapsed
        hung = await session.call("u.park", timeout=0.5)
        assert hung.status == "timeout"
        assert os.times().elapsed - start >= 0.48  # it counts in hundredths

        assert (await session.call("u.echo")).ok
        await trio.sleep(10**6)  # an idle connection neither holds the clock nor expires
        assert (await session.call("u.echo")).ok
        assert len(unruly.received("launched")) == 1


HOST = """
import json, sys, trio
from trio_tools import open_runtime
from trio_tools.mcp import McpServer

async def main():
    async with open_runtime([McpServer.stdio("u", sys.executable, sys.argv[1:])]) as runtime:
        async with runtime.open_session() as session:
            pids = [(await session.call(name)).unwrap() for name in ("u.spawn", "u.wedge")]
            print(json.dumps(pids), flush=True)
            await trio.sleep_forever()

trio.run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems get process groups only")
@pytest.mark.slow
async def test_servers_end_when_the_host_is_killed(unruly):
    command = [sys.executable, "-c", HOST, *unruly.arguments()]
    async with assert_no_leaks(), open_host(command) as host:
        pids = json.loads(await read_until(host.stdout, b"\n"))
        assert [is_alive(pid) for pid in pids] == [True, True]
        host.kill()
        await host.wait()
        await until(lambda: not any(map(is_alive, pids)))
