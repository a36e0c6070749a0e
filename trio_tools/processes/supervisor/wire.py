"""What the host and its helpers share. Both are this library on one interpreter, so marshal will do."""

from __future__ import annotations

import fcntl
import marshal
import os
import struct
import subprocess
import sys
import termios
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform != "win32"

HEADER = struct.Struct("!I")

# To the server or a forker, with the keeper's socket attached.
FORK = "fork"  # grace
ADOPT = "adopt"  # to the server, from a keeper that a forker made: grace, pid

# To a keeper.
RUN = "run"  # argv, cwd, env, limits, streams: each a `subprocess` constant or, for a descriptor, ATTACHED
ATTACHED = 0
CONFINE = "confine"  # a seccomp filter; attached are a Landlock ruleset and the socket to the server

# To the host.
STARTING = "starting"  # the keeper's pid; sent first, because a command can kill its keeper at once
STARTED = "started"  # pid
REFUSED = "refused"  # errno, message, filename
EXITED = "exited"  # return code, whether no descendant is left
EMPTY = "empty"  # the descendants that outlived the command are gone too
STOPPING = "stopping"  # from the server: (pid, name, command) of what is about to get TERM
ENDED = "ended"  # from the server, once the keeper is gone: (pid, name, command) of what survived


def encode(*message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return HEADER.pack(len(body)) + body


def take_frame(buffer: bytearray) -> bytes | None:
    """Remove the first length-prefixed frame from `buffer`, if all of it has arrived."""
    if len(buffer) < HEADER.size:
        return None
    end = HEADER.size + HEADER.unpack_from(buffer)[0]
    if len(buffer) < end:
        return None
    frame = bytes(memoryview(buffer)[HEADER.size : end])
    del buffer[:end]
    return frame


def spawn(
    argv: list[bytes], cwd: str | bytes, env: dict[bytes, bytes], streams: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own."""
    stdin, stdout, stderr = streams
    return subprocess.Popen(
        argv,
        cwd=cwd,
        env=env,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
        preexec_fn=_take_terminal if os.isatty(stdin) else None,  # It costs a whole fork.
    )


def _take_terminal() -> None:
    with suppress(OSError):  # It belongs to another session.
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
