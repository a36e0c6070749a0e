"""The Linux guarantee: no descendant escapes, whoever dies."""

import ctypes
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import AsyncExitStack

import psutil
import pytest
import trio

from tests.support.processes import (
    ROOT,
    descendants_named,
    is_alive,
    linux_only,
    needs_landlock,
    open_host,
    running_in,
)
from tests.support.waiting import read_until, until
from trio_tools.processes import open_launcher, open_process_tree
from trio_tools.testing import assert_no_leaks

pytestmark = linux_only

DAEMON = "(env -i setsid sh -c \"trap '' TERM; echo ready; sleep 300\" &)"


@pytest.fixture
def sh(tmp_path):
    yield lambda script, **options: open_process_tree(["sh", "-c", script], cwd=tmp_path, **options)
    assert running_in(tmp_path) == []


async def test_a_double_forked_daemon_is_ended(sh):
    async with assert_no_leaks(), sh(DAEMON, grace=0.1) as tree:
        await read_until(tree.stdout, b"ready\n")
        await tree.wait()
    assert tree.leftovers
    assert tree.survivors == ()


async def test_no_command_gets_rights_that_the_host_has_given_up(sh):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    group = os.getegid()
    async with assert_no_leaks(), open_launcher() as launcher:
        async with sh("true", launcher=launcher) as tree:
            await tree.wait()
        os.setegid(group + 1)
        try:
            with pytest.raises(PermissionError, match="user or groups have changed"):
                async with sh("true", launcher=launcher):
                    pass
        finally:
            os.setegid(group)
        async with sh("true", launcher=launcher) as tree:
            assert await tree.wait() == 0


async def test_a_stopped_process_gets_to_handle_term(sh):
    async with assert_no_leaks(), sh("trap 'exit 9' TERM; kill -STOP $$", grace=60) as tree:
        await until(lambda: psutil.Process(tree.pid).status() == psutil.STATUS_STOPPED)
    assert tree.returncode == 9


async def test_a_process_that_keeps_changing_its_pid_is_caught(tmp_path):
    # Bounded in time, so that it ends by itself if this test fails.
    hop = (
        "import os, signal, time\nsignal.signal(15, signal.SIG_IGN)\nend = time.time() + 20\n"
        "while time.time() < end: os.fork() and os._exit(0)\nopen('outlived', 'w')"
    )
    command = [sys.executable, "-Sc", hop]
    async with assert_no_leaks(), open_process_tree(command, cwd=tmp_path, grace=0.05) as tree:
        await tree.wait()
        await tree.end()
        assert await tree.stdout.receive_some() == b""
    assert tree.survivors == ()
    assert not (tmp_path / "outlived").exists()


async def test_keepers_are_reused_and_hand_nothing_on(sh):
    script = "echo $PPID; ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status; echo end"
    outputs = []
    async with assert_no_leaks(), open_launcher() as launcher:
        for _ in range(3):
            async with sh(script, launcher=launcher) as tree:
                outputs.append((await read_until(tree.stdout, b"end\n")).decode().split())
                await tree.wait()
    assert outputs[0] == outputs[1] == outputs[2]
    _, *descriptors, _, blocked, _, ignored, _ = outputs[0]
    assert descriptors == ["0", "1", "2"]
    assert (int(blocked, 16) | int(ignored, 16)) & 0x7FFFFFFF == 0


async def test_the_host_is_not_made_a_subreaper_and_keeps_its_handlers(sh):
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    subreaper = ctypes.c_int(-1)
    async with assert_no_leaks(), sh("sleep 300"):
        ctypes.CDLL(None).prctl(37, ctypes.byref(subreaper), 0, 0, 0)  # PR_GET_CHILD_SUBREAPER
        assert [signal.getsignal(number) for number in signal.valid_signals()] == handlers
    assert subreaper.value == 0


@pytest.mark.parametrize("helper", ["keeper", "server"])
async def test_the_tree_ends_when_a_helper_is_killed_and_the_next_one_runs(sh, tmp_path, helper):
    async with assert_no_leaks(), open_launcher() as launcher:
        async with sh(f"{DAEMON}; sleep 300", grace=0.1, launcher=launcher) as tree:
            await read_until(tree.stdout, b"ready\n")
            keeper = psutil.Process(tree.pid).parent()
            (keeper if helper == "keeper" else keeper.parent()).kill()
            assert await tree.wait() == -signal.SIGKILL
        assert (running_in(tmp_path), tree.survivors) == ([], ())
        async with sh("exit 2", launcher=launcher) as tree:
            assert await tree.wait() == 2


@pytest.mark.parametrize("helper", ["keeper", "server"])
async def test_an_idle_keeper_is_replaced_when_a_helper_has_died(sh, helper):
    async with assert_no_leaks(), open_launcher() as launcher:
        async with sh("echo $PPID", launcher=launcher) as tree:
            keeper = int(await read_until(tree.stdout, b"\n"))
            await tree.wait()
        server = psutil.Process(keeper).parent()
        if helper == "keeper":
            os.kill(keeper, signal.SIGKILL)
            await until(lambda: not psutil.pid_exists(keeper) and server.status() == psutil.STATUS_SLEEPING)
        else:
            server.kill()
            await until(lambda: not is_alive(keeper))
        async with sh("exit 2", launcher=launcher) as tree:
            assert await tree.wait() == 2


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "STOP"])
async def test_a_command_that_signals_its_parent_is_still_reported(sh, name):
    async with assert_no_leaks(), sh(f"kill -{name} $PPID; exit 6") as tree:
        assert await tree.wait() == 6


async def test_a_command_that_kills_its_parent_at_once_has_started(sh):
    async with assert_no_leaks(), open_launcher() as launcher:
        for _ in range(40):
            async with sh("echo ran; kill -9 $PPID", grace=0.01, launcher=launcher) as tree:
                assert await tree.wait() == -signal.SIGKILL
                assert await tree.stdout.receive_some() == b"ran\n"
            assert tree.pid > 0


@pytest.mark.slow
async def test_cancelling_at_any_moment_of_a_launch_leaves_nothing(sh, tmp_path):
    rng = random.Random(4)
    async with assert_no_leaks(), open_launcher() as launcher:
        async with sh("true", launcher=launcher) as tree:
            await tree.wait()
        for _ in range(100):
            with trio.move_on_after(rng.uniform(0, 0.003)):
                async with sh("sleep 300; true", grace=0.1, launcher=launcher) as tree:
                    await tree.wait()
        assert running_in(tmp_path) == []


async def test_the_server_outgrows_the_limit_on_descriptors_but_commands_keep_it(sh):
    limit = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = psutil.Process().num_fds() + 20
    async with assert_no_leaks(), open_launcher() as launcher, AsyncExitStack() as trees:
        resource.setrlimit(resource.RLIMIT_NOFILE, (low, hard))
        try:
            first = await trees.enter_async_context(sh("ulimit -n", launcher=launcher))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        assert int(await read_until(first.stdout, b"\n")) == low
        for _ in range(low):
            await trees.enter_async_context(sh("exec sleep 60", launcher=launcher))


@pytest.mark.slow
async def test_a_fork_of_the_host_keeps_no_sandbox_alive():
    program = (
        "import multiprocessing, os, sys, trio\n"
        "from trio_tools import CodeMode\n"
        "from trio_tools.testing import open_test_session\n"
        "async def main():\n"
        "    async with open_test_session(CodeMode()) as session:\n"
        "        (await session.call('execute', {'code': '1'})).unwrap()\n"
        "        fork = multiprocessing.get_context('fork').Process(target=os.read, args=[os.dup(0), 1])\n"
        "        fork.start()\n"
        "        print(fork.pid, flush=True)\n"
        "        await trio.sleep_forever()\n"
        "trio.run(main)"
    )
    async with open_process_tree([sys.executable, "-c", program], cwd=ROOT, stdin=subprocess.PIPE) as tree:
        fork, host = int(await read_until(tree.stdout, b"\n")), psutil.Process(tree.pid)
        helpers = {each.pid for each in host.children(recursive=True)} - {fork}
        host.kill()
        await until(lambda: not any(map(is_alive, helpers)))
        assert helpers and is_alive(fork)


@needs_landlock
@pytest.mark.slow
async def test_nor_does_it_keep_the_helpers_of_a_session_that_has_closed(tmp_path):
    program = (
        "import multiprocessing, os, sys, trio\n"
        "from trio_tools import Shell, open_runtime\n"
        "forks = multiprocessing.get_context('fork')\n"
        "async def main():\n"
        "    async with open_runtime([Shell(cwd=sys.argv[1])]) as runtime:\n"
        "        async with runtime.open_session() as session:\n"
        "            keeper = (await session.call('shell', {'command': 'echo $PPID'})).output\n"
        "            forks.Process(target=os.read, args=[os.dup(0), 1]).start()\n"
        "        print(keeper, end='', flush=True)\n"
        "        await trio.sleep_forever()\n"
        "trio.run(main)"
    )
    async with open_process_tree([sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE) as tree:
        keeper = int(await read_until(tree.stdout, b"\n"))
        await until(lambda: not is_alive(keeper))
        assert tree.returncode is None


async def test_a_pid_that_has_passed_to_another_process_is_not_signalled():
    from trio_tools.processes.supervisor import kernel

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as newcomer:  # noqa: ASYNC220
        now = kernel.look_up(newcomer.pid)
        kernel.send(now._replace(start_time=now.start_time - 1), signal.SIGKILL)
    assert newcomer.returncode == 0


HOST = """
import os, sys, trio
from trio_tools.processes import open_process_tree

async def main():
    async with open_process_tree(["sh", "-c", sys.argv[1]], cwd=sys.argv[2], grace=0.1) as tree:
        await tree.stdout.receive_some()
        {then}
    print(*(process.pid for process in tree.survivors), flush=True)

trio.run(main)
"""


def host_command(then, script, directory):
    return [sys.executable, "-c", HOST.format(then=then), script, directory]


async def test_the_tree_ends_with_a_killed_host_whose_fork_holds_its_sockets(tmp_path):
    then = "os.fork() and print(flush=True); sys.stdin.read(); os._exit(0)"
    async with assert_no_leaks(), open_host(host_command(then, DAEMON, tmp_path), cwd=ROOT) as host:
        await read_until(host.stdout, b"\n")
        helpers = descendants_named("trio-tools", host.pid)
        assert len(helpers) == 2
        assert running_in(tmp_path)
        host.kill()
        await host.wait()
        await until(lambda: not running_in(tmp_path) and not any(map(is_alive, helpers)))


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs to change user")
@pytest.mark.slow
async def test_a_process_that_we_may_not_signal_is_named(tmp_path):
    script = "exec setpriv --reuid 65534 sh -c 'echo; exec sleep 60'"
    command = ["setpriv", "--bounding-set", "-kill", *host_command("pass", script, tmp_path)]
    async with assert_no_leaks(), open_host(command, cwd=ROOT) as host:
        survivor = psutil.Process(int(await read_until(host.stdout, b"\n")))
        assert await host.wait() == 0
        await until(lambda: survivor.name() == "sleep")
        survivor.kill()
