"""A stand-in for the host, for running small programs before any real one."""

import json
import sys
from typing import TYPE_CHECKING

assert sys.platform == "linux" or not TYPE_CHECKING
# ruff: noqa: E402

from . import wire
from .channel import Channel

# One with a top-level loop and one without, as those are compiled in different ways.
PROGRAMS = (
    """
found = []
for n in range(2):
    found += await asyncio.gather(tools.echo(n), tools.echo(value=[n]))
{"all": [each for each in found if each]}
""",
    """
first = await tools.echo(value=1)
await tools.echo(value=first)
""",
)


class PretendHost(Channel):
    def __init__(self, program: str) -> None:
        self._next = [0.0, False, program, ["echo"], ["search_tools"]]

    def send(self, kind: bytes, payload: bytes) -> None:
        calls = json.loads(payload)[0]
        self._next = [0.0, False, [[id, None, 1] for id, *_ in calls]]

    def _first_bytes(self) -> bytes:
        payload = json.dumps(self._next).encode()
        return wire.HEADER.pack(wire.RESUME, len(payload)) + payload
