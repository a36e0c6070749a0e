"""One open session's side of the journal."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import trio

from ..results import Event, OutputBuffer, ParkedCall, Question, Result
from ..scopes import wall_time
from . import questions
from .errors import JournalError
from .rows import (
    CallInFlight,
    CallRow,
    EndingRow,
    FinishedWaiting,
    MessageRow,
    QuestionRow,
    StateRow,
    Withdrawal,
    decode,
    encode,
    encode_call,
    encode_message,
    encode_question,
    encode_result,
)
from .store import Claim
from .trees import Review
from .writer import Writer

_OUTPUT_KEPT = 48 * 1024


class RecoveredResults(Sequence[Result]):
    """Each is decoded when it is asked for."""

    def __init__(self, rows: list[CallRow], result_of: Callable[[CallRow], Result]) -> None:
        self.rows = rows
        self._result_of = result_of

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return list(map(self._result_of, self.rows[index]))
        return self._result_of(self.rows[index])

    def __repr__(self) -> str:
        return f"<{len(self)} recovered results>"


class JournalLog:
    """The `SessionLog` that a `Journal` gives a session."""

    def __init__(self, writer: Writer, id: str, claim: Claim, messages: Sequence[Mapping[str, Any]]) -> None:
        self._writer = writer
        self._id = id
        self._session = claim.key
        self._next_call = claim.next_call
        self.messages = list(messages)
        self._in_flight = writer.in_flight
        self._closed = False
        self._lingering: dict[int, tuple[int, float, tuple[str, ...]]] = {}  # number, queued, sessions
        self._resuming: dict[int, CallRow] = {}
        self._answers = dict(claim.answers)
        self._trees = claim.trees
        self.parked = claim.parked
        ended = [row for row in claim.trees.top if row.status is not None]
        self.recovered = RecoveredResults(ended, claim.trees.result)
        self._refused = [row for row in ended if row.result is None and row.place in claim.refused]
        self.earlier_calls = claim.next_call

    async def review_recovered(self, review: Review) -> None:
        for row in self.recovered.rows:
            if row.result is None:
                self._trees.reviewed[row.place] = await self._trees.review(row, review)

    @property
    def refused(self) -> Sequence[Result]:
        return list(map(self._trees.result, self._refused))

    def add_message(self, message: Mapping[str, Any]) -> None:
        self._check_open()
        self._writer.add(self._id, MessageRow(self._session, len(self.messages), encode_message(message)))
        self.messages.append(message)

    async def flush(self) -> None:
        self._check_open()
        commit = self._writer.next_batch()
        await commit.wait()
        commit.check(self._id)

    def record(self, event: Event) -> None:
        if event.kind == "ended":
            self._record_ending(event)
            return
        if event.kind in ("finished", "parked"):
            call = self._in_flight.pop(event.key, None)
        elif event.kind == "queued" and not self._closed:
            call = self._in_flight[event.key] = self._new_call(event)
        else:
            call = self._in_flight.get(event.key)
        # Once closed, the session may be another process's to write.
        if call is not None and not self._closed and event.kind not in ("progress", "parked"):
            with self._writer.lock:
                self._apply(event, call)
                self._writer.change_call(call)

    def ask(self, key: int, question: Question) -> None:
        self._check_open()
        call = self._in_flight.get(key)
        if call is None:
            raise JournalError("a call that has its result cannot ask")
        call.has_waited = True
        body = encode_question(question)
        self._writer.add(
            self._id, QuestionRow(question.id, *call.row.place, time.time(), question.expires, body)
        )

    def withdraw(self, id: str) -> None:
        if not self._closed:
            self._writer.add(self._id, Withdrawal(id))

    async def read_answer(self, id: str) -> str | None:
        """An answer never changes, so one that came before the opening needs no query."""
        answer = self._answers.pop(id, None)
        if answer is not None:
            await trio.lowlevel.checkpoint()
            return answer
        now = wall_time()
        return await self._writer.run(lambda store: questions.read_answer(store.db, id, now), self._id)

    async def wait_for_answer(self, id: str) -> str:
        return await self._writer.wait_for_answer(id)

    def park(self, key: int, state: Mapping[str, Any] | None) -> CallRow | None:
        call = self._in_flight.get(key)
        if call is None:
            return None
        if not self._closed and (state is not None or call.has_waited):
            stored = None if state is None else encode_message(state)
            call.has_waited = True
            self._writer.add(self._id, StateRow(*call.row.place, stored))
        return call.snapshot() if call.sessions else call.row  # Only they are kept of its progress.

    def resume(self, key: int, call: ParkedCall) -> None:
        self._resuming[key] = call.place

    def close(self) -> None:
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise JournalError("the session is closed")

    def _record_ending(self, event: Event) -> None:
        """Even once closed: a lingering call often outlives its session, and its row is nobody else's."""
        if event.result is not None and event.key in self._lingering:
            number, queued, sessions = self._lingering.pop(event.key)
            ended = {
                "time": time.time(),
                "status": event.result.status,
                "result": encode_result(event.result),
            }
            progress = encode({"sessions": sessions, "ended": ended})
            self._writer.add(self._id, EndingRow(self._session, number, queued, progress))

    def _new_call(self, event: Event) -> CallInFlight:
        if event.key in self._resuming:
            row = self._resuming.pop(event.key)
            call = CallInFlight(self._id, row._replace(progress=None), has_waited=True)
            if row.progress:  # Its output and notes are the tool's to say again.
                call.sessions = tuple(decode(row.progress)["sessions"])
            return call
        parent = None if event.parent_key is None else self._in_flight.get(event.parent_key)
        parent_session, parent_number = parent.row.place if parent else (None, None)
        stored = encode_call(event.call_id, event.name, event.tool_kind or "tool", event.arguments)
        row = CallRow(
            self._session,
            self._next_call,
            parent_session,
            parent_number,
            len(self.messages),
            time.time(),
            stored,
        )
        self._next_call += 1
        return CallInFlight(self._id, row)

    def _apply(self, event: Event, call: CallInFlight) -> None:
        if event.kind == "started":
            # With a state, a crash would let it start again.
            if call.row.started is None and call.has_waited:
                self._writer.add(self._id, StateRow(*call.row.place, None))
            call.row = call.row._replace(started=call.row.started or time.time())
        elif event.kind == "finished" and event.result is not None:
            call.row = call.row._replace(
                messages=len(self.messages),
                status=event.result.status.value,
                result=encode_result(event.result),
            )
            call.output, call.notes, call.paused = None, [], False  # The result has them.
            if call.has_waited:
                self._writer.add(self._id, FinishedWaiting(*call.row.place))
            if event.result.still_running:
                self._lingering[event.key] = call.row.number, call.row.queued, call.sessions
        elif event.kind in ("paused", "resumed"):
            call.paused = event.kind == "paused"
        elif event.kind == "output" and event.text:
            call.output = call.output or OutputBuffer(keep=_OUTPUT_KEPT)
            call.output.write(event.text)
        elif event.kind == "note" and event.text:
            call.notes.append(event.text)
