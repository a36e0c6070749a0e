"""Stored questions: listing them, answering one, and hearing of an answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..results import AnswerError, Question
from .database import Database, Reader
from .errors import BusyError, decoding
from .rows import decode_question

_IS_OPEN = "answer IS NULL AND expires > ?"


def find_open(db: Reader, now: float) -> list[Question]:
    query = f"SELECT id, expires, body FROM questions WHERE {_IS_OPEN} ORDER BY asked, rowid"
    with decoding(db.name):
        return [decode_question(*row) for row in db.execute(query, (now,)).fetchall()]


def fetch_open(db: Reader, id: str, now: float) -> Question:
    """Raises `AnswerError` unless it can be answered."""
    row = None
    if id.isprintable():  # Any other is unknown, and a database may refuse even to look for it.
        row = db.execute("SELECT answer, expires, body FROM questions WHERE id = ?", (id,)).fetchone()
    if row is None:
        raise AnswerError(f"question {id!r} is unknown: it was never asked, or its call has ended")
    stored, expires, body = row
    if stored is not None:
        raise AnswerError(f"question {id!r} has been answered already")
    if expires <= now:
        raise AnswerError(f"question {id!r} has expired")
    with decoding(db.name):
        return decode_question(id, expires, body)


def answer(db: Database, id: str, value: str, now: float) -> None:
    with db.transaction():
        fetch_open(db, id, now)
        update = f"UPDATE questions SET answer = ? WHERE id = ? AND {_IS_OPEN}"
        if not db.execute(update, (value, id, now)).rowcount:
            raise BusyError(f"another host has just changed question {id!r}")
        db.announce()


def read_answer(db: Database, id: str, now: float) -> str | None:
    stored, expires = _fetch(db, id)
    if stored is None and expires is not None and expires <= now:
        # Close it for good: an answer may be on its way, or come from a machine whose clock is behind.
        with db.transaction():
            db.execute("UPDATE questions SET expires = 0 WHERE id = ? AND answer IS NULL", (id,))
        stored, _ = _fetch(db, id)
    return stored


def _fetch(db: Reader, id: str) -> tuple[str | None, float | None]:
    return db.execute("SELECT answer, expires FROM questions WHERE id = ?", (id,)).fetchone() or (None, None)


class Listeners:
    """The tasks that wait for answers. They come and go on the loop, and the writer's thread tells them."""

    def __init__(self) -> None:
        self._by_id: dict[str, Callable[[str], None]] = {}
        self.behind = False  # whether there may be an answer that they have not been told

    def __bool__(self) -> bool:
        return bool(self._by_id)

    @contextmanager
    def listening(self, id: str, listener: Callable[[str], None]) -> Iterator[None]:
        """A question has one asker. A resumed call may take over before the parked one has left."""
        self._by_id[id] = listener
        try:
            yield
        finally:
            if self._by_id.get(id) is listener:
                del self._by_id[id]

    def tell(self, id: str, answer: str | None) -> None:
        listener = self._by_id.get(id)
        if listener is not None and answer is not None:
            listener(answer)

    def look_up(self, db: Reader, id: str) -> None:
        stored, _ = _fetch(db, id)
        self.tell(id, stored)

    def hear_others(self, db: Database) -> None:
        """The cost is the same however many listen."""
        if db.has_news():
            self.behind = True
        if self.behind and self._by_id:
            for (id,) in db.execute("SELECT id FROM questions WHERE answer IS NOT NULL").fetchall():
                if id in self._by_id:
                    self.look_up(db, id)
        self.behind = False
