"""The object that a host passes to `open_runtime`."""

import json
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import trio

from ..results import Question, SessionLog, TextLimit
from ..scopes import frozen_time, wall_time
from . import questions
from .database import BUSY_TIMEOUT, chunks
from .errors import JournalError, SessionInUseError, decoding
from .log import JournalLog
from .rows import Release, decode_messages
from .store import Store, logger
from .view import JournalView, StoredSession, locate
from .writer import Writer

_RELEASE_PATIENCE = 1.0


class Journal:
    """Keeps calls and messages in an SQLite file or on PostgreSQL, so that a session outlives its process.

    `path` is a file's, or a `postgresql://` URL. Several processes may share either. Pass the journal as
    `open_runtime(journal=...)`, which enters it. A call's start is on disk before the tool runs, and its
    result before it is delivered. Listing and deleting sessions works from Trio and from asyncio.

    Entering raises `JournalError` for a store that is newer, damaged or not a journal, and leaves it as it
    was. Leaving waits for the last commit even if cancelled, and raises `JournalError` if that fails.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._location = locate(path)
        self._writer: Writer | None = None
        self._open: set[str] = set()

    def __repr__(self) -> str:
        return f"Journal({self._location.name!r})"

    @property
    def path(self) -> Path | None:
        """Its SQLite file, or `None` on PostgreSQL."""
        return self._location.path

    async def __aenter__(self) -> "Journal":
        if self._writer is not None:
            raise JournalError(f"{self!r} is open already: give each runtime a Journal of its own")
        self._writer = Writer(self._location)
        try:
            await self._writer.start()
        except BaseException:
            self._writer = None
            raise
        return self

    async def __aexit__(self, exc_type: object, exc: BaseException | None, traceback: object) -> None:
        try:
            await self._running().stop()
        except JournalError as error:
            if exc is None:
                raise
            logger.error("The last records were not stored: %s", error)
        finally:
            self._writer = None

    async def sessions(self) -> list[StoredSession]:
        """Every stored session, oldest first. Cancelling it changes nothing."""
        return await self._running().run(lambda store: JournalView(store.db).sessions())

    async def delete_session(self, id: str) -> bool:
        """Remove a session and its child sessions, and say whether there was one.

        Raises `SessionInUseError` if any of them is open. If cancelled, the removal still goes ahead.
        """
        return await self._running().run(lambda store: store.delete(id), after=id)

    async def delete_sessions(self, *, older_than: float | timedelta) -> list[str]:
        """Remove the sessions that have not been used for so many seconds, and return their ids.

        Child sessions go with them. It spares those that are open, or have an open or answered question.
        If cancelled, it stops early.
        """
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if not seconds >= 0:
            raise ValueError(f"older_than must be zero or more seconds, not {older_than!r}")
        before = time.time() - seconds
        unused = await self._running().run(lambda store: store.find_unused(before))
        deleted = []
        for ids in chunks(unused):  # so that other sessions' commits come between
            work = partial(Store.delete_unused, ids=ids, before=before, now=wall_time())
            deleted += await self._running().run(work)
        return deleted

    async def questions(self) -> list[Question]:
        """The questions that have no answer and have not expired, oldest first."""
        now = wall_time()
        return await self._running().run(lambda store: questions.find_open(store.db, now))

    async def answer(self, id: str, value: str) -> None:
        """Store an answer, given as JSON, or raise `AnswerError`. If cancelled, it still goes ahead."""
        # In ASCII, since no database takes a lone surrogate.
        await self._running().answer(id, json.dumps(json.loads(value)))

    @asynccontextmanager
    async def open_session(
        self,
        id: str,
        *,
        agent: str | None = None,
        parent_id: str | None = None,
        parent_key: int | None = None,
        text_limit: TextLimit = TextLimit(),  # noqa: B008
    ) -> AsyncIterator[SessionLog]:
        """Hold a session, new or stored. The runtime calls this.

        Leaving waits, even if cancelled, until its records are stored and other processes may open it. It
        waits 11 s at most, and for another's lock a second, or not if cancelled. The rest then happens later.
        """
        writer = self._running()
        if id.encode(errors="replace").decode() != id:  # its release would fail every session's commit
            raise ValueError(f"a journalled session's id must be valid Unicode, not {id!a}")
        if id in self._open:
            raise SessionInUseError(f"session {id!r} is open in this process")
        self._open.add(id)
        try:
            claim = await writer.claim(id, lambda store: store.claim(id, agent, parent_id, text_limit))
            if parent_key is not None:
                writer.note_child(parent_key, id)
            log = JournalLog(writer, id, claim, await self._decode(claim.messages))
            del claim  # or the session would hold its messages twice
            with closing(log):
                yield log
        finally:
            await self._release(writer, id)

    async def _decode(self, bodies: Sequence[str]) -> list[dict[str, Any]]:
        """Not in the writer's thread, where a long session would hold up every other session's commits."""
        if not bodies:
            return []
        with decoding(self._location.name), frozen_time():
            return await trio.to_thread.run_sync(decode_messages, bodies, limiter=trio.CapacityLimiter(1))

    async def _release(self, writer: Writer, id: str) -> None:
        # A new claim may be made at once: it will come after the release.
        self._open.discard(id)
        try:
            writer.add(id, Release())
            release = writer.next_batch()
            with trio.move_on_after(BUSY_TIMEOUT, shield=True):
                await release.wait_for_disk()
            with trio.move_on_after(_RELEASE_PATIENCE):
                await release.wait()
                release.check(id)
        except JournalError as error:
            logger.warning("Session %r stays held until its records can be stored: %s", id, error)

    def _running(self) -> Writer:
        if self._writer is None:
            raise JournalError(
                f"{self!r} is not open: pass it to open_runtime, or enter it with `async with`"
            )
        return self._writer
