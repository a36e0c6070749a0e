"""Selecting tools by name, finding the name that was meant, and names that a stricter audience accepts."""

import difflib
import fnmatch
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable

_NAMESPACE = re.compile(r"[./:]|__")
_PUNCTUATION = re.compile(r"[\W_]+")
_LONGEST_COMPARED = 128
_A_TYPO = 0.85
_CLOSE = 0.6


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
    names = sorted(candidates, key=len, reverse=True)  # of two that are spelt alike, the shorter wins
    by_spelling = {_spelling(each): each for each in names}
    by_last_part = {_spelling(_NAMESPACE.split(each)[-1]): each for each in names}
    name = name[:_LONGEST_COMPARED]
    parts = _NAMESPACE.split(name)

    if typos := difflib.get_close_matches(_spelling(name), by_spelling, 1, _A_TYPO):
        return by_spelling[typos[0]]
    for start in range(1, len(parts)):
        ending = _spelling("".join(parts[start:]))
        if ending in by_spelling:
            return by_spelling[ending]
    if _spelling(name) in by_last_part:
        return by_last_part[_spelling(name)]
    guesses = [
        (difflib.SequenceMatcher(None, match, written).ratio(), by_spelling[match])
        for written in {_spelling(name), _spelling(parts[-1])}
        for match in difflib.get_close_matches(written, by_spelling, 1, _CLOSE)
    ]
    return max(guesses)[1] if guesses else None


def _spelling(name: str) -> str:
    return _PUNCTUATION.sub("", name.lower())[:_LONGEST_COMPARED]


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
        stem = cleaned[name] if max_length is None else cleaned[name][: max_length - 9]
        digest = name
        while name not in chosen or chosen[name] in taken:
            digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
            chosen[name] = f"{stem}_{digest[:8]}"
        taken.add(chosen[name])
    return {name: chosen[name] for name in cleaned}
