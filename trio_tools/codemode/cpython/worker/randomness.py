"""Draws all of a program's randomness from a secret seed of the host's, so that it can be replayed."""

import hashlib
import itertools
import os
import random
import sys
import weakref
from typing import Any


class Randomness:
    """Takes the place of the system's source, on which `secrets`, `uuid` and numpy build too.

    Make it before importing packages: every fork would repeat the numbers of a generator that one has made.
    """

    def __init__(self) -> None:
        self._seed = os.urandom(32)
        self._draws = itertools.count()
        self._unseeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()
        vars(os).update(urandom=self._urandom, getrandom=lambda size, flags=0: self._urandom(size))
        vars(random)["_urandom"] = self._urandom
        real_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:  # it would go to the system from C
                a = int.from_bytes(self._urandom(32), "big")
                self._unseeded[id(generator)] = generator
            else:
                self._unseeded.pop(id(generator), None)
            real_seed(generator, a, version)

        random.Random.seed = seed  # type: ignore[assignment, method-assign]
        vars(random)["seed"] = vars(random)["_inst"].seed

    def seed(self, seed: str) -> None:
        self._restart(f"{seed} generators")  # apart, so that their number changes no other draw of a replay
        for generator in list(self._unseeded.values()):
            random.Random.seed(generator)
        self._restart(seed)
        random.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def _restart(self, seed: str) -> None:
        self._seed = seed.encode()
        self._draws = itertools.count()

    def _urandom(self, size: int, /) -> bytes:
        if size < 0:
            raise ValueError("negative argument not allowed")
        return hashlib.shake_256(b"%b %d" % (self._seed, next(self._draws))).digest(size)
