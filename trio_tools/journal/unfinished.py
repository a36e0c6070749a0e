"""Calls that have no result: which of them can go on, and interrupting the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
    parent_session: int | None
    state: str | None
    has_question: bool


@dataclass
class Survey:
    states: dict[Place, str]
    """The calls that can go on."""
    cut_short: list[Place]
    """Those that cannot."""
    refused: set[Place]
    """The topmost of those, if there is a question in or below them."""


def survey(db: Reader, session: int) -> Survey:
    """Sort what is unfinished in a session, or beneath its calls."""
    found = Survey({}, [], set())
    for calls in _trees(db, "session = ? AND status IS NULL", (session,)):
        top = calls[0]
        states = {call.place: call.state for call in calls if call.state is not None}
        if len(states) == len(calls) and top.parent_session != session:
            found.states.update(states)
        else:
            found.cut_short += [call.place for call in calls]
            if any(call.has_question for call in calls):
                found.refused.add(top.place)
    return found


def below(db: Reader, place: Place) -> list[Place]:
    trees = _trees(db, "parent_session = ? AND parent_number = ?", place)
    return [call.place for tree in trees for call in tree]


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


def _trees(db: Reader, condition: str, parameters: Sequence[object]) -> Iterable[list[_Call]]:
    """The unfinished calls among and below those that meet the condition, a list for each topmost one."""
    roots: dict[Place, Place] = {}
    trees: defaultdict[Place, list[_Call]] = defaultdict(list)
    for row in db.execute(_TREES.format(condition), parameters).fetchall():
        session, number, parent_session, parent_number, status, state, has_question = row
        place = session, number
        roots[place] = roots.get((parent_session, parent_number), place)
        if status is None:
            trees[roots[place]].append(_Call(place, parent_session, state, has_question))
    return trees.values()


def _matching(places: Sequence[Place]) -> Iterator[tuple[str, Sequence[int]]]:
    """Conditions, with their parameters, that together select these calls."""
    numbers = defaultdict(list)
    for session, number in places:
        numbers[session].append(number)
    for session in numbers:
        for chunk in chunks(numbers[session]):
            yield f"session = ? AND number IN {marks(chunk)}", (session, *chunk)
