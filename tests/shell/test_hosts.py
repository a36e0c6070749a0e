"""Cases that need a host of their own: one with a terminal, and one that is killed."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import trio

from tests.support.processes import ROOT, is_alive, linux_only, running_in
from tests.support.waiting import until
from trio_tools.testing import assert_no_leaks

ON_A_TERMINAL = """
import fcntl, json, sys, termios, trio
from tests.support.processes import CAN_CONFINE
from trio_tools import Shell, open_runtime

async def main():
    shell = Shell(cwd=sys.argv[1], confine=CAN_CONFINE, timeout=20)
    async with open_runtime([shell]) as runtime, runtime.open_session() as session:
        results = [await session.call("shell", {"command": command}) for command in sys.argv[2:]]
    print(json.dumps([(result.status, result.output) for result in results]))

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
open("/dev/tty").close()
trio.run(main)
"""


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.slow
async def test_prompts_fail_at_once_even_when_the_host_has_a_terminal(tmp_path):
    commit = "git init -q && git -c user.name=a -c user.email=a@example.com commit --allow-empty"
    async with assert_no_leaks():
        controller, terminal = os.openpty()
        try:
            done = await trio.run_process(
                [sys.executable, "-c", ON_A_TERMINAL, tmp_path, "read x", "read x </dev/tty", commit],
                stdin=terminal,
                capture_stdout=True,
                start_new_session=True,
                cwd=ROOT,
            )
        finally:
            os.close(controller)
            os.close(terminal)
    statuses, outputs = zip(*json.loads(done.stdout), strict=True)
    assert statuses == ("failed",) * 3
    assert "/dev/tty" in outputs[1]
    assert "empty commit message" in outputs[2]


TO_BE_KILLED = """
import sys, trio
from tests.processes.functions import hang_in_c
from tests.support.processes import CAN_CONFINE
from trio_tools import Call, Shell, open_runtime, tool

def stubborn(marker):
    return f"setsid -f sh -c \\"trap '' TERM; touch {marker}; sleep 300\\"; sleep 300"

def on_event(event):
    if event.kind == "output" and event.name == "hang_in_c":
        open("worker", "w").close()

async def main():
    tools = [Shell(confine=CAN_CONFINE, sequential=False), tool(hang_in_c, isolation="process")]
    async with open_runtime(tools, on_event=on_event) as runtime, runtime.open_session() as session:
        await session.call("shell", {"command": stubborn("job"), "background": True})
        deaf = "trap '' HUP; " + stubborn("tty")
        await session.call("shell", {"command": deaf, "background": True, "tty": True})
        await session.run([Call("1", "shell", {"command": stubborn("command")}), Call("2", "hang_in_c", {})])

trio.run(main)
"""


@linux_only
@pytest.mark.parametrize("victim", ["process", "group"])
@pytest.mark.slow
async def test_commands_jobs_and_workers_end_when_the_host_is_killed(tmp_path, victim):
    async with assert_no_leaks():
        host = await trio.lowlevel.open_process(
            [sys.executable, "-c", TO_BE_KILLED],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            await until(lambda: {"job", "tty", "command", "worker"} <= set(os.listdir(tmp_path)))
            started = [each.pid for each in psutil.Process(host.pid).children(recursive=True)]
        finally:
            (os.killpg if victim == "group" else os.kill)(host.pid, 9)
            await host.wait()
        await until(lambda: not running_in(tmp_path) and not any(map(is_alive, started)))
