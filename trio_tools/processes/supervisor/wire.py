"""Messages on a keeper's socket. Both ends are this library on one interpreter, so marshal will do."""

from __future__ import annotations

import marshal
import struct

HEADER = struct.Struct("!I")

# Host to keeper, with descriptors attached: (argv, cwd, env, streams). A stream is a `subprocess`
# constant, or ATTACHED for the next descriptor.
ATTACHED = 0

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
