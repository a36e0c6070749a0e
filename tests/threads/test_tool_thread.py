"""What `ToolThread` promises the core, on every platform."""

import contextvars
import sys
import threading
import time

import pytest
import trio

from trio_tools.threads import ThreadCancelled, ToolThread
from trio_tools.threads.trap import Trap, can_trap


def thread_of(work, *, grace=20, shield=False):
    return ToolThread(work, name="tool", grace=grace, shield=shield)


async def test_it_returns_or_raises_what_the_work_does():
    variable = contextvars.ContextVar("variable")
    variable.set(7)
    thread = thread_of(lambda: (variable.get(), trio.from_thread.run_sync(threading.get_ident)))
    assert await thread.run() == (7, threading.get_ident())
    assert thread.started and not thread.running
    with pytest.raises(ZeroDivisionError):
        await thread_of(lambda: 1 / 0).run()


async def test_a_mock_clock_does_not_jump_over_it(autojump_clock):
    with trio.fail_after(60):
        assert await thread_of(lambda: time.sleep(0.05)).run() is None


async def test_no_limiter_bounds_it():
    barrier = threading.Barrier(60)
    async with trio.open_nursery() as nursery:
        for _ in range(60):
            nursery.start_soon(thread_of(lambda: barrier.wait(30)).run)


async def test_work_that_is_cancelled_first_never_begins():
    ran = []
    thread = thread_of(lambda: ran.append(1))
    with trio.CancelScope() as scope:
        scope.cancel()
        await thread.run()
    assert scope.cancelled_caught and not (thread.started or thread.running or ran)


async def test_work_that_soon_ends_by_itself_keeps_its_value():
    def work():
        trio.from_thread.run_sync(scope.cancel)
        time.sleep(0.05)
        return "done"

    with trio.CancelScope() as scope:
        assert await thread_of(work).run() == "done"
    assert not scope.cancelled_caught


async def test_check_cancelled_ends_a_computing_loop():
    def work():
        trio.from_thread.run_sync(scope.cancel)
        while True:
            trio.from_thread.check_cancelled()

    thread = thread_of(work)
    with trio.CancelScope() as scope:
        await thread.run()
    assert scope.cancelled_caught and not thread.running
    assert isinstance((await thread.wait()).error, ThreadCancelled)


@pytest.mark.parametrize("shield", [False, True])
async def test_a_wait_for_a_lock_lingers_at_the_users_line(shield):
    release = threading.Event()

    def work():
        return trio.from_thread.run_sync(scope.cancel) or release.wait(30)

    thread = thread_of(work, grace=1000 if shield else 0.1, shield=shield)
    with trio.CancelScope() as scope:
        await thread.run()
    assert scope.cancelled_caught and thread.running
    assert thread.where() == f"{__file__}:{work.__code__.co_firstlineno + 1} in work"
    release.set()
    assert (await thread.wait()).unwrap() is True
    assert not thread.running


@pytest.mark.skipif(not can_trap(), reason="needs CPython's GIL")
def test_a_trap_that_was_set_in_two_frames_springs_without_harm():
    gate, traps, ended = threading.Lock(), [], []

    def work():
        traps.append(Trap())
        ended[:] = [
            gate.acquire(),
            len(traps),  # a new line, so the next instruction is reported twice
        ]

    with gate:
        (thread := threading.Thread(target=work)).start()
        while not traps or (frame := sys._current_frames()[thread.ident]).f_code is not work.__code__:
            time.sleep(0.001)
        with traps[0].lock:
            assert traps[0].set(frame) and traps[0].set(frame.f_back)
    thread.join()
    assert ended == [True, 1]
