"""Whatever a strategy leaks, the harness ends."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import trio

from tests.support.processes import ROOT, is_alive
from tests.support.waiting import block_until
from trio_tools.compare import STRATEGIES, Answer, Env, Scenario, Strategy, Work, compare

RACE = STRATEGIES[2]


def leaves_a_daemon(record, **options):
    """It ignores TERM, leaves its session and loses its parent. `record` gets its id and its folder."""
    note = f'echo $$ "$EFFECTS" > {record}.new && mv {record}.new {record}; exec sleep 600'

    async def body(env):
        await env.run(f"trap '' TERM; (setsid sh -c {shlex.quote(note)} &)")

    return Scenario("daemon", [Work("shell", body)], real_time=True, **options)


@pytest.mark.slow
def test_nothing_is_left_after_a_comparison(tmp_path):
    me = psutil.Process()
    children, descriptors = set(me.children(recursive=True)), me.num_fds()
    seen = compare([leaves_a_daemon(tmp_path / "record", watch=3)], [RACE])
    pid, folder = (tmp_path / "record").read_text().split()
    assert seen["daemon", "race"].left_running["process"] == 1
    assert seen["daemon", "race"].active_until is None
    assert not psutil.pid_exists(int(pid))
    assert not os.path.exists(folder)
    assert set(me.children(recursive=True)) <= children
    assert me.num_fds() <= descriptors


def test_an_error_in_the_callback_ends_the_trials_under_way():
    async def returns(env):
        return "done"

    def fail(cell):
        raise LookupError

    brief, long = (
        Scenario(f"watch {watch}", [Work("job", returns)], real_time=True, watch=watch) for watch in (2, 1e5)
    )
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(LookupError):
        compare([brief, long], [RACE], real_limit=0.05, on_cell=fail)
    assert set(psutil.Process().children(recursive=True)) <= children


@pytest.mark.slow
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_nothing_is_left_if_the_command_is_stopped(tmp_path, signum, status):
    record = tmp_path / "record"
    (tmp_path / "mine.py").write_text(
        "import signal\nfrom tests.compare.test_cleanup import leaves_a_daemon\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits SIG_IGN
        f"daemon = leaves_a_daemon({str(record)!r}, watch=600)\n"
    )
    command = [sys.executable, "-m", "trio_tools", "compare", "--strategy=race", f"--load={tmp_path}/mine.py"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as harness:
        try:
            block_until(record.exists)
            pid, folder = record.read_text().split()
            started = psutil.Process(harness.pid).children(recursive=True)
            assert int(pid) in [each.pid for each in started]
            harness.send_signal(signum)
            assert harness.communicate(timeout=60)[1] == b""
            assert harness.returncode == status
        finally:
            harness.kill()
    block_until(lambda: not any(map(is_alive, started)) and not os.path.exists(folder))


CTRL_C_WHILE_FORKING = """
import os, signal, psutil
from trio_tools.compare import SCENARIOS, compare

harness = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: os.getpid() == harness and signal.raise_signal(signal.SIGINT))
try:
    compare(SCENARIOS[:1])
except KeyboardInterrupt:
    print("interrupted", psutil.Process().children())
"""


@pytest.mark.slow
def test_ctrl_c_while_a_trial_starts_is_not_lost_and_leaves_nothing():
    ran = subprocess.run([sys.executable, "-c", CTRL_C_WHILE_FORKING], capture_output=True, timeout=60)
    assert (ran.stdout, ran.stderr) == (b"interrupted []\n", b"")


def test_a_trial_does_not_inherit_the_held_ctrl_c():
    async def looks(env):
        env.effect(str(signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])))

    seen = compare([Scenario("mask", [Work("job", looks)])], [RACE])
    assert seen["mask", "race"].effects[0].label == "False"


def test_a_command_that_signals_its_own_group_does_not_stop_the_cleanup(tmp_path):
    class SameGroup(Env):
        async def run_arguments(self, arguments):
            await trio.run_process(arguments)

    async def call(trial, work):
        return Answer("ok", await SameGroup(trial).perform(work))

    async def body(env):
        await env.run(f"trap 'kill 0' EXIT; echo $EFFECTS > {tmp_path}/record")

    compare([Scenario("kill 0", [Work("shell", body)], real_time=True, watch=600)], [Strategy("plain", call)])
    assert not os.path.exists((tmp_path / "record").read_text().strip())
