"""The thread for whichever of Trio and asyncio the host does not run itself."""

import asyncio
import queue
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import sniffio
import trio
from trio_util import move_on_when

from ..scopes import real_time
from .bridge import CLEAN_UP_SECONDS, Bridge, TrioFuture
from .leftovers import make_marked_task


class _LoopThread:
    """An asyncio loop for a Trio host."""

    def __init__(self) -> None:
        self.users = 0
        self._stopping = False
        self._stopped = trio.Event()
        # Made in another thread: in the main one, Windows' loop would take over Trio's signal wake-ups.
        with ThreadPoolExecutor(1) as elsewhere:
            self._loop = elsewhere.submit(asyncio.new_event_loop).result()
        if sys.version_info < (3, 12):
            self._loop.set_task_factory(make_marked_task)
        thread = threading.Thread(target=self._serve, name="trio_tools asyncio", daemon=True)
        self.bridge = Bridge(self._loop, thread)
        thread.start()

    async def aclose(self) -> None:
        self.bridge.post_to_asyncio(self._stop)
        with real_time(), trio.move_on_after(2 * CLEAN_UP_SECONDS, shield=True):
            await self._stopped.wait()
            self.bridge.thread.join()

    def _stop(self) -> None:
        self._stopping = True
        self._loop.stop()

    def _serve(self) -> None:
        loop = self._loop
        sniffio.thread_local.name = "asyncio"  # a context that was copied from under anyio.run says "trio"
        try:
            while not self._stopping:  # one task may exit, or stop the loop; the others go on
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=CLEAN_UP_SECONDS))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            self.bridge.post_to_trio(self._stopped.set)


_hosts_bridge = trio.lowlevel.RunVar[Bridge | None]("trio_tools bridge to the host", default=None)
_loop_thread = trio.lowlevel.RunVar[_LoopThread | None]("trio_tools asyncio thread", default=None)


@asynccontextmanager
async def open_bridge_to_asyncio() -> AsyncIterator[Bridge]:
    """In Trio: the bridge to the host's loop, or else to one that lasts until its last user has left."""
    hosts = _hosts_bridge.get()
    if hosts is not None:
        yield hosts
        return
    thread = _loop_thread.get() or _LoopThread()
    _loop_thread.set(thread)
    thread.users += 1
    try:
        yield thread.bridge
    finally:
        thread.users -= 1
        if thread.users == 0:
            _loop_thread.set(None)
            await thread.aclose()


@asynccontextmanager
async def open_bridge_to_trio() -> AsyncIterator[Bridge]:
    """For an asyncio host: a Trio run in a thread, which ends with the block or when the loop is closed."""
    loop = asyncio.get_running_loop()
    hosts_thread = threading.current_thread()
    handover = queue.SimpleQueue[Bridge | BaseException]()
    stop = trio.Event()
    stopped = TrioFuture[None](loop=loop)

    async def main() -> None:
        bridge = Bridge(loop, hosts_thread)
        _hosts_bridge.set(bridge)
        handover.put(bridge)
        async with move_on_when(stop.wait):
            await bridge.wait_loop_closed()

    def serve() -> None:
        try:
            trio.run(main)
        except BaseException as error:
            handover.put(error)
            raise
        finally:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(stopped.set_result, None)

    thread = threading.Thread(target=serve, name="trio_tools runtime", daemon=True)
    thread.start()
    bridge = handover.get()
    if isinstance(bridge, BaseException):
        raise bridge
    try:
        yield bridge
    finally:
        bridge.post_to_trio(stop.set)
        try:
            await stopped
        finally:
            if stopped.done():
                thread.join()
