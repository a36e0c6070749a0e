"""A reply whose calls do not all have a result yet. A provider takes only whole steps."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from ..results import ErrorInfo, Image, Result, Status, TextLimit
from .formats.images import as_base64
from .formats.pairing import NO_RESULT, unique_id

_NEVER_STARTED = "The run ended before this call."


class OpenStep:
    def __init__(self, calls: Sequence[Sequence[str]], start: int, text_limit: TextLimit) -> None:
        self.start = start
        """The index of the reply's first message."""
        self.has_waited = False
        self.prompts: list[Any] = []
        """The content of each prompt that was given while it waited."""
        taken: dict[str, int] = {}
        self.calls = {unique_id(id, taken): (id, name) for id, name in calls}
        """By the ids under which they run. A model may repeat one, and results come in any order."""
        self._text_limit = text_limit
        self._results: dict[str, Result] = {}
        self._unstored: list[Result] = []

    @property
    def is_whole(self) -> bool:
        return len(self._results) == len(self.calls)

    def take(self, results: Iterable[Result]) -> None:
        for result in results:
            is_news = result.id in self.calls and result.id not in self._results
            if is_news and result.status is not Status.WAITING:
                self._results[result.id] = result
                self._unstored.append(result)

    def results(self) -> list[Result]:
        """One for each call, under the model's own id."""
        results = []
        for id, (given_id, name) in self.calls.items():
            result = self._results.get(id) or self._missing(id, name)
            results.append(result if id == given_id else replace(result, id=given_id))
        return results

    def _missing(self, id: str, name: str) -> Result:
        # Every start is reported, so such a call never ran, unless the host has resumed it by itself.
        error = ErrorInfo("interrupted", NO_RESULT if self.has_waited else _NEVER_STARTED)
        return Result(
            id, name, Status.INTERRUPTED, error=error, started=self.has_waited, text_limit=self._text_limit
        )

    def news(self) -> list[dict[str, Any]]:
        """What a model reads of the results that no record holds yet, as JSON data."""
        return [
            {
                "id": result.id,
                "name": result.name,
                "status": result.status.value,
                "text": result.text,
                "error": result.error and astuple(result.error),
                "images": [[as_base64(image), image.media_type] for image in result.images],
            }
            for result in self._unstored
        ]

    def apply(self, record: Mapping[str, Any]) -> None:
        """Take in a record of the kind "waiting"."""
        self.has_waited = True
        self.prompts += record["prompts"]
        self.take(map(self._restore, record["results"]))
        self._unstored.clear()

    def _restore(self, stored: Mapping[str, Any]) -> Result:
        return Result(
            stored["id"],
            stored["name"],
            stored["status"],
            text=stored["text"],
            error=stored["error"] and ErrorInfo(*stored["error"]),
            images=tuple(Image(base64.b64decode(data), media_type) for data, media_type in stored["images"]),
            text_limit=self._text_limit,
        )
