"""The record from which a parked program is replayed."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

MAX_TAPE = 64 * 2**20
_MAX_SAVED = 4 * MAX_TAPE
_BATCH_SIZE = 2**20
_BATCH_TURNS = 100
_CAUSES = "It may depend on objects' addresses, or on a file or a package that has changed"


class ReplayError(Exception):
    """A parked program cannot go on. The message says why, as a clause."""


class Tape:
    """All that a program was given, turn by turn, and a digest of all that it asked for and printed.

    A program learns of the world only through its turns, so a new worker that is given the same ones comes
    to the same place. The digest shows whether it did. A turn is UTF-8 text that only its engine reads.
    """

    def __init__(self) -> None:
        self.turns: list[bytes] = []
        self._size = 0
        self._saved_size = 0
        self._asked = hashlib.sha256()
        self._printed = hashlib.sha256()

    @property
    def can_be_saved(self) -> bool:
        """Not if the engine records nothing, nor without end for a program that polls while it waits."""
        return self._size > 0 and self._saved_size < _MAX_SAVED

    def save(self) -> dict[str, Any]:
        self._saved_size += sum(map(len, self.turns))
        return {
            "turns": [turn.decode() for turn in self.turns],
            "asked": self._asked.hexdigest(),
            "printed": self._printed.hexdigest(),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        if not saved["turns"]:
            raise ReplayError(f"its calls had returned more than the {MAX_TAPE // 2**20} MiB that is stored")
        self.turns = [turn.encode() for turn in saved["turns"]]
        self._size = sum(map(len, self.turns))

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless the replay did just what the first run did."""
        if self._asked.hexdigest() != saved["asked"]:
            raise ReplayError(f"replayed with the same results, it did not make the same calls. {_CAUSES}")
        if self._printed.hexdigest() != saved["printed"]:
            raise ReplayError(f"replayed with the same results, it printed something else. {_CAUSES}")

    def add_step(self, turn: bytes, asked: bytes | bytearray) -> None:
        self._size += len(turn)
        self.turns.append(turn)
        if self._size > MAX_TAPE:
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
