"""The threads that a worker with packages may have. `_thread` starts them as a package's C code would."""

import os
import subprocess
import sys
import tempfile

import psutil
import pytest
import trio

from tests.codemode.harness import ending_of, open_programs, run_once, value_of, worker_of
from tests.support.processes import ROOT, is_alive, needs_landlock
from tests.support.waiting import until

pytestmark = needs_landlock

WITH_THREADS = {"packages": ["json"]}  # any package will do
MAX_THREADS = 100
NOBODY = 65534
PRELUDE = """import _thread, hashlib, os, queue
_thread.stack_size(2**16)
def start(function): _thread.start_new_thread(function, ())
def spin():
    while True: hashlib.sha256(bytes(2**20))
"""
# The stacks are small, so only the bound on threads can stop this. It gives up by itself if that fails.
WITHOUT_END = f"""{PRELUDE}
never = queue.SimpleQueue()
def multiply():
    started = 0
    for _ in range(200):
        try:
            start(never.get)
            started += 1
        except RuntimeError:
            pass
    return started
"""


async def test_each_worker_has_its_own_bound_on_threads():
    async with open_programs(**WITH_THREADS) as run:
        for _ in range(2):
            assert value_of(await run(f"{WITHOUT_END}multiply()")) == MAX_THREADS - 1


def test_threads_that_race_to_start_threads_are_bounded_too(run_shared):
    race = "done = queue.SimpleQueue()\nfor _ in range(4): start(lambda: done.put(multiply()))\n"
    result = run_shared(f"{WITHOUT_END}{race}sum(done.get() for _ in range(4))", **WITH_THREADS)
    assert MAX_THREADS - 5 <= value_of(result) <= MAX_THREADS + 4


def test_a_thread_that_has_ended_makes_room(run_shared):
    program = "done = queue.SimpleQueue()\nfor n in range(300): start(lambda: done.put(1)); done.get()\nn"
    assert value_of(run_shared(PRELUDE + program, **WITH_THREADS)) == 299


def test_a_program_still_cannot_start_one_itself(run_shared):
    result = run_shared("import threading\nthreading.Thread().start()", **WITH_THREADS)
    assert "cannot start threads" in result.error.message


async def test_no_thread_outlives_its_program():
    async with open_programs(**WITH_THREADS) as run:
        pid = value_of(await run(f"{PRELUDE}start(spin)\nos.getpid()"))
        await until(lambda: not os.path.exists(f"/proc/{pid}"))


async def test_the_threads_of_a_kept_worker_stop_with_it_and_go_on_with_it():
    def states():
        return [psutil.Process(thread.id).status() for thread in worker.threads()]

    async with open_programs(keep_state=True, **WITH_THREADS) as run:
        worker = await worker_of(run)
        await run(f"{PRELUDE}jobs, done = queue.Queue(), queue.Queue()\nstart(lambda: done.put(jobs.get()))")
        await run("start(spin)")
        await until(lambda: states() == [psutil.STATUS_STOPPED] * 3)
        assert value_of(await run("jobs.put(7)\ndone.get()")) == 7
    await until(lambda: not is_alive(worker))


async def test_a_thread_that_computes_while_the_program_waits_is_held_to_the_limit():
    program = f"{PRELUDE}start(spin)\nawait tools.slow(100)"
    result = await run_once(program, compute_time=0.3, **WITH_THREADS)
    assert (result.status, result.error.kind) == ("timeout", "compute_limit")


async def test_threads_share_the_limit_on_memory():
    program = f"""{PRELUDE}
held, done = [], queue.SimpleQueue()
def take():
    try:
        held.append(bytes(40 * 2**20))
    except MemoryError:
        pass
    done.put(len(held))
[start(take) or done.get() for _ in range(4)]
"""
    assert value_of(await run_once(program, memory=100 * 2**20, **WITH_THREADS)) == [1, 2, 2, 2]


def test_the_stacks_of_many_threads_leave_memory_for_the_program(run_shared):
    program = f"{WITHOUT_END}_thread.stack_size(0)\n[multiply(), len(bytes(2**28))]"
    assert value_of(run_shared(program, **WITH_THREADS)) == [MAX_THREADS - 1, 2**28]


async def test_no_thread_goes_on_while_a_stall_waits_to_be_reported():
    async def here(pid: int) -> None:
        pids.append(pid)

    pids = []
    program = f"{PRELUDE}start(spin)\nawait tools.here(os.getpid())\nawait asyncio.Event().wait()"
    async with open_programs(here, stall_after=500, **WITH_THREADS) as run, trio.open_nursery() as nursery:
        nursery.start_soon(run, program)
        await until(lambda: pids and not os.path.exists(f"/proc/{pids[0]}"))
        nursery.cancel_scope.cancel()


async def test_stalls_and_virtual_time_stay_exact_beside_a_busy_thread(autojump_clock):
    async with open_programs(**WITH_THREADS) as run:
        timed = await run(f"{PRELUDE}start(spin)\nawait tools.slow(7)\nawait asyncio.sleep(3)")
        assert (timed.status, timed.elapsed) == ("ok", 10)
        stalled = await run(f"{PRELUDE}start(spin)\nawait asyncio.Event().wait()")
        assert (*ending_of(stalled), stalled.elapsed) == ("stalled", "stalled", 7, 0)


def test_a_thread_may_import_while_the_program_makes_calls(run_shared):
    program = """import _thread, importlib, queue
names, done = ["colorsys", "difflib", "fractions", "netrc", "plistlib", "shlex"], queue.SimpleQueue()
_thread.start_new_thread(lambda: done.put([importlib.import_module(n).__name__ for n in names]), ())
while done.empty():
    assert await tools.slow(0.002) == "slept 0.002"
done.get() == names
"""
    assert value_of(run_shared(program, **WITH_THREADS)) is True


async def test_a_thread_can_neither_move_the_clock_nor_run_the_loop(autojump_clock):
    program = f"""{PRELUDE}import time
done = queue.SimpleQueue()
def callback():
    time.sleep(0.01)
    try:
        done.put(asyncio.run(tools.echo(1)))
    except RuntimeError as error:
        done.put(error)
start(callback)
done.get()
"""
    result = await run_once(program, **WITH_THREADS)
    assert (result.value[:12], result.calls, result.elapsed) == ("RuntimeError", (), 0)


async def test_a_package_that_would_leave_a_thread_unconfined_is_refused(tmp_path, monkeypatch):
    await trio.Path(tmp_path / "eager.py").write_text(
        "import _thread, os, queue\n"
        "os.register_at_fork(after_in_child=lambda: _thread.start_new_thread(queue.Queue().get, ()))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="starts a thread after a fork"):
        await run_once("1", packages=["eager"])


def test_where_the_fork_server_cannot_be_asked_there_are_no_threads():
    host = """import pyseccomp, sys, trio_tools.cli
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.NOTIFY, "acct")  # as a container's runtime may; there can be only one listener
rules.load()
sys.exit(trio_tools.cli.main())
"""
    command = [sys.executable, "-c", host, "run", "-", "--package", "json"]
    program = f"{WITHOUT_END}print('started', multiply())"
    assert "started 0" in subprocess.check_output(command, input=program, text=True)


@pytest.mark.slow
def test_all_this_and_the_confinement_hold_for_an_ordinary_user():
    if os.getuid() != 0:
        pytest.skip("this is an ordinary user already")
    files = [__file__, ROOT / "tests/codemode/test_confinement.py"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        env = {"HOME": home, "TMPDIR": home, "PYTHONPATH": str(ROOT)}
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env}
        try:
            subprocess.run([sys.executable, "-c", f"open({__file__!r})"], check=True, **user)
        except (PermissionError, subprocess.CalledProcessError):
            pytest.skip("only root can reach this Python or this checkout")
        command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files]
        subprocess.run(command, cwd=home, check=True, **user)
