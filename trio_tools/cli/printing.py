"""What `run` writes: a program's prints as they come, then its result."""

import base64
import dataclasses
import json
import os
import sys
from typing import Any, TextIO

from .. import Result
from ..results import as_data


class Printer:
    def __init__(self, stdout: TextIO, *, as_json: bool) -> None:
        self._stdout = stdout
        self.as_json = as_json
        self._mid_line = False

    def write(self, text: str) -> bool:
        """False once the reader has gone, as `head` does."""
        try:
            print(text, end="", file=self._stdout, flush=True)
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:  # or Python would fail to flush it again at exit
                os.dup2(nowhere.fileno(), self._stdout.fileno())
            return False
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        return True

    def show(self, result: Result) -> None:
        if self.as_json:
            self.write(json.dumps(_as_json(result)) + "\n")
        elif not result.ok:
            print(result.text, file=sys.stderr)
        else:
            if result.value is not None:
                self.write("\n" * self._mid_line + result.data.text() + "\n")
            for warning in result.warnings:
                print(f"warning: {warning}", file=sys.stderr)


def _as_json(result: Result) -> dict[str, Any]:
    return {
        "id": result.id,
        "name": result.name,
        "status": result.status,
        "ok": result.ok,
        "value": json.loads(result.data.plain_json, parse_constant=str),
        "text": result.text,
        "output": result.output,
        "error": result.error and dataclasses.asdict(result.error),
        "warnings": result.warnings,
        "images": [
            {"media_type": image.media_type, "data": base64.b64encode(image.data).decode()}
            for image in result.images
        ],
        "elapsed": result.elapsed,
        "started": result.started,
        "still_running": result.still_running,
        "metadata": json.loads(as_data(dict(result.metadata)).plain_json, parse_constant=str),
        "calls": [_as_json(call) for call in result.calls],
    }
