"""What the runtime needs of a journal."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from ..results import Result, TextLimit
from .events import Event


class SessionLog(Protocol):
    """The stored record of one open session."""

    def record(self, event: Event) -> None:
        """Queue an event for storing, in order, without blocking."""

    def add_message(self, message: Mapping[str, Any]) -> None:
        """Queue a JSON object for storing, in order with the events."""

    async def flush(self) -> None:
        """Return once all that was queued is durable, or raise."""

    @property
    def messages(self) -> Sequence[Mapping[str, Any]]:
        """Every message so far, stored earlier or added since."""

    @property
    def recovered(self) -> Sequence[Result]:
        """As of opening: the results of the top-level calls made since the last stored message."""


class Recorder(AbstractAsyncContextManager[object], Protocol):
    """A journal. The runtime enters it first and exits it last."""

    def open_session(
        self,
        id: str,
        *,
        agent: str | None,
        parent_id: str | None,
        parent_key: int | None,
        text_limit: TextLimit,
    ) -> AbstractAsyncContextManager[SessionLog]:
        """For a child session, `parent_id` is its parent session's id and `parent_key` the opening call's."""
