"""Calls that have no result: which of them can go on, and interrupting the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .database import Database, Reader, chunks, marks
from .rows import Place

_TREES = """WITH RECURSIVE tree (id, session, number) AS (
    SELECT rowid, session, number FROM calls WHERE {}
    UNION SELECT c.rowid, c.session, c.number FROM tree JOIN calls c
        ON c.parent_session = tree.session AND c.parent_number = tree.number
) SELECT session, number, parent_session, parent_number, status, state,
    EXISTS (SELECT 1 FROM questions q WHERE q.session = tree.session AND q.number = tree.number)
FROM tree JOIN calls USING (session, number) LEFT JOIN parked USING (session, number) ORDER BY id"""
_INTERRUPT = """UPDATE calls SET status = 'interrupted',
    messages = (SELECT coalesce(max(number) + 1, 0) FROM messages WHERE session = calls.session)"""


class _Call(NamedTuple):
    place: Place
    root: Place
    parent_session: int | None
    state: str | None
    has_question: bool


class Survey(NamedTuple):
    states: dict[Place, str]
    """The calls that can go on."""
    cut_short: list[Place]
    """Those that cannot."""
    refused: set[Place]
    """The topmost of those, if there is a question in or below them."""


def survey(db: Reader, session: int) -> Survey:
    """Sort what is unfinished in a session, or beneath its calls. A tree goes on whole, or not at all."""
    calls = list(_unfinished(db, "session = ? AND status IS NULL", (session,)))
    stuck = {call.root for call in calls if call.state is None}
    orphans = {call.root for call in calls if call.place == call.root and call.parent_session == session}
    stuck |= orphans
    return Survey(
        {call.place: call.state for call in calls if call.state and call.root not in stuck},
        [call.place for call in calls if call.root in stuck],
        {call.root for call in calls if call.has_question} & stuck,
    )


def interrupt_below(db: Database, places: Sequence[Place]) -> None:
    for condition, parameters in _matching(places, "parent_"):
        interrupt(db, [call.place for call in _unfinished(db, condition, parameters)])


def interrupt(db: Database, places: Sequence[Place]) -> None:
    forget(db, places)
    for condition, parameters in _matching(places):
        db.execute(f"{_INTERRUPT} WHERE {condition}", parameters)


def forget(db: Database, places: Sequence[Place]) -> None:
    """Remove the questions, answers and states of these calls."""
    delete(db, "questions", places)
    delete(db, "parked", places)


def delete(db: Database, table: str, places: Sequence[Place]) -> None:
    for condition, parameters in _matching(places):
        if db.execute(f"DELETE FROM {table} WHERE {condition}", parameters).rowcount:
            db.erase_soon()


def _unfinished(db: Reader, condition: str, parameters: Sequence[object]) -> Iterator[_Call]:
    """Among and below the calls that meet the condition. The topmost of those is each one's `root`."""
    roots: dict[Place, Place] = {}
    for row in db.execute(_TREES.format(condition), parameters).fetchall():
        session, number, parent_session, parent_number, status, state, has_question = row
        place = session, number
        roots[place] = roots.get((parent_session, parent_number), place)
        if status is None:
            yield _Call(place, roots[place], parent_session, state, has_question)


def _matching(places: Sequence[Place], prefix: str = "") -> Iterator[tuple[str, Sequence[int]]]:
    """Conditions, with their parameters, that together select these calls."""
    numbers = defaultdict(list)
    for session, number in places:
        numbers[session].append(number)
    for session in numbers:
        for chunk in chunks(numbers[session]):
            yield f"{prefix}session = ? AND {prefix}number IN {marks(chunk)}", (session, *chunk)
