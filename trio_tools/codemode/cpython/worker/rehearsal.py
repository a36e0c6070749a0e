"""A stand-in for the host, for running one small program before any real one."""

import json
from typing import Any

_PROGRAM = """
first = await tools.echo(value=1)
rest = await asyncio.gather(tools.echo(2), tools.echo(value=[first]))
{"all": [first, *rest]}
"""


class PretendHost:
    def __init__(self) -> None:
        self._next: list[Any] = [0.0, False, _PROGRAM, ["echo"], ["search_tools"]]

    def send(self, kind: bytes, payload: bytes) -> None:
        calls = json.loads(payload)[0]
        self._next = [0.0, False, [[id, None, 1] for id, *_ in calls]]

    def receive_json(self) -> Any:
        return self._next
