import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
import trio

from trio_tools.testing import assert_no_leaks


async def test_it_names_each_kind_of_leak(nursery, tmp_path):
    stop = threading.Event()
    with ExitStack() as cleanup, pytest.raises(AssertionError) as caught:
        async with assert_no_leaks(settle=0.05):
            nursery.start_soon(trio.sleep_forever, name="stray")
            threading.Thread(target=stop.wait, name="idler").start()
            cleanup.callback(stop.set)
            command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
            child = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))  # noqa: ASYNC220
            cleanup.enter_context((tmp_path / "forgotten").open("w"))
    for leak in ("task stray", "thread 'idler'", f"process {child.pid}", "forgotten"):
        assert leak in str(caught.value)


async def test_an_abandoned_trio_thread_is_a_leak_and_an_idle_one_is_not():
    def linger():
        trio.from_thread.run_sync(scope.cancel)
        stop.wait(60)

    stop = threading.Event()
    async with assert_no_leaks():
        await trio.to_thread.run_sync(int)
    with pytest.raises(AssertionError, match="thread"):
        async with assert_no_leaks(settle=0.05):
            with trio.CancelScope() as scope:
                await trio.to_thread.run_sync(linger, abandon_on_cancel=True)
    stop.set()
