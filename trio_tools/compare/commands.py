"""Running a command with care, but with no help from this library."""

import math
import os
import signal
import subprocess
import sys
from contextlib import suppress

import trio


async def run_in_group(arguments: list[str], kill_after: float) -> str:
    """Read the output to its end, as `subprocess.run` and `trio.run_process` do.

    Unlike them, on cancellation it signals the whole process group: TERM, and KILL after `kill_after`.
    """
    if sys.platform == "win32":
        raise NotImplementedError("Windows has no process groups")
    process = await trio.lowlevel.open_process(
        arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        output = await _read_to_end(process)
        await process.wait()
    except BaseException:
        # The leader is reaped last, so until then the group's id cannot be anyone else's.
        with trio.CancelScope(shield=True), suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            with trio.move_on_after(kill_after):
                await _read_to_end(process)
            if kill_after < math.inf:
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        raise
    return output.decode(errors="replace")


async def _read_to_end(process: trio.Process) -> bytes:
    assert process.stdout is not None
    return b"".join([chunk async for chunk in process.stdout])
