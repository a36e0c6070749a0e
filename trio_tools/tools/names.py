"""Selecting tools by name, finding the name that was meant, and names that a stricter audience accepts."""

import difflib
import fnmatch
import functools
import hashlib
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

_NAMESPACE = re.compile(r"[./:]|__")
_PUNCTUATION = re.compile(r"[\W_]+")
_LONGEST_COMPARED = 128
_SHORTLIST = 4
_A_TYPO, _CLOSE = 0.85, 0.6


def is_pattern(text: str) -> bool:
    """Whether `name_matches` reads `text` as a pattern, and not as one name."""
    return "*" in text or "?" in text


def name_matches(name: str, pattern: str) -> bool:
    """Whether `pattern` selects the tool `name`. Without a `*` or a `?`, it is only a name."""
    return name == pattern or (is_pattern(pattern) and fnmatch.fnmatchcase(name, pattern))


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` most likely stands for, if any is close.

    It sees through typos, other case or punctuation, and a namespace that was added or left out.
    """
    return _index(tuple(candidates)).nearest(name[:_LONGEST_COMPARED])


class _NameIndex:
    """difflib takes milliseconds for a thousand names, so it judges only a few that an index has found."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_spelling: dict[str, str] = {}
        self._by_last_part: dict[str, str] = {}
        for name in sorted(names, key=len):
            self._by_spelling.setdefault(_spelling(name), name)
            self._by_last_part.setdefault(_spelling(_NAMESPACE.split(name)[-1]), name)
        self._spellings = list(self._by_spelling)
        self._having: defaultdict[str, int] = defaultdict(int)  # for a pair of letters, one bit to a spelling
        for position, spelling in enumerate(self._spellings):
            for pair in _pairs(spelling):
                self._having[pair] |= 1 << position

    def nearest(self, name: str) -> str | None:
        spelling = _spelling(name)
        likeness, likest = self._likest(spelling)
        if likeness >= _A_TYPO:
            return likest
        parts = _NAMESPACE.split(name)
        endings = (_spelling("".join(parts[start:])) for start in range(1, len(parts)))
        if whole := next(filter(None, map(self._by_spelling.get, endings)), self._by_last_part.get(spelling)):
            return whole
        if len(parts) > 1:
            likeness, likest = max((likeness, likest), self._likest(_spelling(parts[-1])))
        return likest if likeness >= _CLOSE else None

    def _likest(self, spelling: str) -> tuple[float, str]:
        best = (0.0, "")
        for each in islice(self._by_shared_pairs(spelling), _SHORTLIST):
            best = max(best, (difflib.SequenceMatcher(None, each, spelling).ratio(), self._by_spelling[each]))
            if best[0] >= _A_TYPO:
                break
        return best

    def _by_shared_pairs(self, spelling: str) -> Iterator[str]:
        """Those with the most pairs of letters in common first, and of those the shortest."""
        digits = [0] * _LONGEST_COMPARED.bit_length()  # the binary digits of every spelling's count at once
        for pair in _pairs(spelling):
            carry, place = self._having.get(pair, 0), 0
            while carry:
                digits[place], carry, place = digits[place] ^ carry, digits[place] & carry, place + 1
        left = (1 << len(self._spellings)) - 1
        while most := left:
            for digit in reversed(digits):
                most = most & digit or most
            first = most & -most
            left ^= first
            yield self._spellings[first.bit_length() - 1]


_index = functools.lru_cache(maxsize=32)(_NameIndex)


def _spelling(name: str) -> str:
    return _PUNCTUATION.sub("", name.lower())[:_LONGEST_COMPARED]


def _pairs(spelling: str) -> set[str]:
    return set(map(operator.add, f" {spelling}", f"{spelling} "))


def aliases(
    names: Iterable[str], *, clean: Callable[[str], str], max_length: int | None = None
) -> dict[str, str]:
    """Map each name to a distinct alias that `clean` leaves alone and that fits `max_length`.

    A name that is acceptable keeps itself. One that is too long, or whose cleaned form another name
    shares, gets a suffix made from its own hash, so the order of `names` does not matter.
    """
    cleaned = {name: clean(name) for name in names}
    uses = Counter(cleaned.values())
    chosen = {
        name: alias
        for name, alias in cleaned.items()
        if (alias == name or uses[alias] == 1) and (max_length is None or len(alias) <= max_length)
    }
    taken = set(chosen.values())
    for name in sorted(cleaned.keys() - chosen.keys()):
        stem, digest = cleaned[name][: None if max_length is None else max_length - 9], name
        while name not in chosen or chosen[name] in taken:
            digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
            chosen[name] = f"{stem}_{digest[:8]}"
        taken.add(chosen[name])
    return {name: chosen[name] for name in cleaned}
