"""A real terminal's Ctrl-C, which reaches a sync tool's child as well as the host."""

import os
import subprocess
import sys

import pytest
import trio

from tests.processes.watching import ROOT, linux_only, read_until
from trio_tools.processes import open_process_tree
from trio_tools.testing import open_test_session

pytestmark = linux_only

HOST = """
import asyncio, signal, subprocess, sys, time, trio
from trio_tools import aio, open_runtime

def runs(command):
    subprocess.run(command, shell=True)

def reads(command):
    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            print(line, end="")

def polls(command):
    child = subprocess.Popen(command, shell=True)
    while child.poll() is None:
        time.sleep(0.001)

def build():
    try:
        globals()[sys.argv[2]](sys.argv[3])
        print("deploy")
    finally:
        print("finally")

async def default(open_runtime=open_runtime):
    async with open_runtime([build]) as runtime, runtime.open_session() as session:
        await session.call("build")

async def interrupt():
    async with open_runtime([build]) as runtime, runtime.open_session() as session:
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(session.call, "build")
                await anext(signals)
                session.interrupt()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    asyncio.run(default(aio.open_runtime)) if sys.argv[1] == "asyncio" else trio.run(globals()[sys.argv[1]])
except KeyboardInterrupt:
    pass
print("end")
"""

DIES = "echo ready; read line"
EXITS = f"trap 'exit 1' INT; {DIES}"


@pytest.mark.parametrize(
    ("host", "tool", "command"),
    [
        ("default", "runs", DIES),
        ("default", "runs", EXITS),
        ("default", "reads", DIES),
        ("default", "polls", DIES),
        ("interrupt", "runs", DIES),
        ("interrupt", "runs", EXITS),
        ("asyncio", "runs", DIES),
    ],
)
async def test_the_next_line_does_not_run(host, tool, command):
    keyboard, terminal = os.openpty()
    try:
        argv = [sys.executable, "-uc", HOST, host, tool, command]
        async with open_process_tree(argv, cwd=ROOT, stdin=terminal, stderr=subprocess.STDOUT) as tree:
            await read_until(tree.stdout, b"ready\n")
            await trio.sleep(0.1)
            os.write(keyboard, b"\x03")
            assert await read_until(tree.stdout, b"end\n") == b"finally\nend\n"
    finally:
        os.close(keyboard)
        os.close(terminal)


async def test_a_call_that_is_not_cancelled_gets_its_childs_code():
    def codes() -> list[int]:
        return [subprocess.run(each, shell=True).returncode for each in ("exit 1", "exit 130", "kill -9 $$")]

    async with open_test_session(codes) as session:
        assert (await session.call("codes")).value == [1, 130, -9]


# Either tool would spend 200 s in waits for the loop, which is blocked or, in a fork, gone.
WITHOUT_A_LOOP = """
import multiprocessing, subprocess, threading, trio
from trio_tools import Timeouts, open_runtime

def fail(code):
    for _ in range(100):
        subprocess.run(f"exit {code}", shell=True)

def blocks() -> None:
    done = threading.Event()
    trio.from_thread.run_sync(trio.lowlevel.current_trio_token).run_sync_soon(done.wait)
    fail(1)
    done.set()

def forks() -> None:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(fail, [130])

async def main():
    async with open_runtime([blocks, forks], timeouts=Timeouts(grace=10)) as runtime:
        async with runtime.open_session() as session:
            assert (await session.call("blocks")).ok and (await session.call("forks")).ok

trio.run(main)
"""


async def test_a_failure_waits_for_no_loop_without_a_terminal_or_in_a_fork():
    with trio.fail_after(60):
        async with open_process_tree([sys.executable, "-c", WITHOUT_A_LOOP], cwd=ROOT) as tree:
            assert await tree.wait() == 0
