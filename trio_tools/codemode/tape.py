"""The record from which a parked program is replayed."""

import hashlib
from collections.abc import Iterable, Iterator

MAX_TAPE = 64 * 2**20
_BATCH_SIZE = 2**20
_BATCH_TURNS = 100


class Tape:
    """All that a program was given, turn by turn, and a digest of all that it asked for and printed.

    A program learns of the world only through its turns, so a new worker that is given the same ones comes
    to the same place. The digest shows whether it did. A turn is UTF-8 text that only its engine reads.
    """

    def __init__(self, turns: Iterable[bytes] = ()) -> None:
        self.turns = list(turns)
        self._size = sum(map(len, self.turns))
        self._asked = hashlib.sha256()
        self._printed = hashlib.sha256()

    @property
    def is_too_large(self) -> bool:
        return self._size > MAX_TAPE

    @property
    def digest(self) -> str:
        return self._asked.hexdigest() + self._printed.hexdigest()

    def add_step(self, turn: bytes, asked: bytes | bytearray) -> None:
        self._size += len(turn)
        self.turns.append(turn)
        if self.is_too_large:
            self.turns.clear()
        self.add_asked(asked)

    def add_asked(self, asked: bytes | bytearray) -> None:
        self._asked.update(asked)

    def add_printed(self, text: str) -> None:
        self._printed.update(text.encode(errors="replace"))

    def batches(self) -> Iterator[list[bytes]]:
        """The turns, in runs that a worker can hold at once."""
        batch: list[bytes] = []
        size = 0
        for turn in self.turns:
            if batch and (size + len(turn) > _BATCH_SIZE or len(batch) == _BATCH_TURNS):
                yield batch
                batch = []
                size = 0
            batch.append(turn)
            size += len(turn)
        yield batch
