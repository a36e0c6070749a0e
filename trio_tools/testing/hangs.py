"""Tools that hang in each known way. Those that cannot be cancelled end after `seconds`, so that tests do."""

import time
from contextlib import suppress

import trio

from ..runtime import Context
from ..tools import tool


@tool
async def dead_await(ctx: Context) -> None:
    """Write a line, then wait for an event that nobody will set."""
    ctx.write("waiting\n")
    await trio.Event().wait()


@tool
async def swallows_cancellation(seconds: float = 3600) -> str:
    """Sleep, catching every cancellation and going on."""
    until = trio.current_time() + seconds
    while trio.current_time() < until:
        with suppress(trio.Cancelled):
            await trio.sleep_until(until)
    return "done"


@tool
async def shields_cleanup(seconds: float = 30) -> None:
    """Hang until cancelled, then clean up under a shield."""
    try:
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


@tool
def blocks_thread(seconds: float = 30) -> str:
    """Block a thread for real seconds."""
    time.sleep(seconds)
    return "done"


@tool
async def blocks_loop(seconds: float = 1) -> str:
    """Block the event loop for real seconds."""
    time.sleep(seconds)  # noqa: ASYNC251
    return "done"


@tool
async def leaks_task(ctx: Context) -> str:
    """Start a task that never ends, and return."""
    ctx.nursery.start_soon(trio.sleep_forever)
    await trio.lowlevel.checkpoint()
    return "done"
