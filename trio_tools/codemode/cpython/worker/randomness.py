"""Draws all of a program's randomness from a secret seed of the host's, so that it can be replayed."""

import hashlib
import itertools
import os
import random
import sys
from typing import Any


class Randomness:
    def __init__(self) -> None:
        self._seed = b""
        self._draws = itertools.count()

    def install(self) -> None:
        """Take the place of the system's source, on which `secrets`, `uuid` and numpy build too."""
        vars(os).update(urandom=self._urandom, getrandom=lambda size, flags=0: self._urandom(size))
        vars(random)["_urandom"] = self._urandom
        real_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            # Given `None`, it would go to the system from C.
            real_seed(generator, int.from_bytes(self._urandom(32), "big") if a is None else a, version)

        random.Random.seed = seed  # type: ignore[assignment, method-assign]
        vars(random)["seed"] = vars(random)["_inst"].seed

    def seed(self, seed: str) -> None:
        self._seed = seed.encode()
        self._draws = itertools.count()
        random.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def _urandom(self, size: int, /) -> bytes:
        if size < 0:
            raise ValueError("negative argument not allowed")
        return hashlib.shake_256(b"%b %d" % (self._seed, next(self._draws))).digest(size)
