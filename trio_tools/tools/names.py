"""Selecting tools by name, finding the name that was meant, and names that a stricter audience accepts."""

import difflib
import fnmatch
import hashlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterable

_LONGEST_COMPARED = 128
_SHORTLIST = 50


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def name_matches(name: str, pattern: str) -> bool:
    """Whether `pattern` selects the tool `name`. Without a `*` or a `?`, it is only a name."""
    return name == pattern or (is_pattern(pattern) and fnmatch.fnmatchcase(name, pattern))


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` most likely stands for, if any is close."""
    name = name[:_LONGEST_COMPARED].lower()
    by_lower = {candidate.lower(): candidate for candidate in candidates}
    # difflib is too slow for thousands of names, so it sees only those with the most letter pairs in common.
    pairs = {name[index : index + 2] for index in range(len(name) - 1)}
    shortlist = heapq.nlargest(
        _SHORTLIST, by_lower, key=lambda each: (sum(map(each.__contains__, pairs)), -len(each))
    )
    in_a_namespace = [each for each in shortlist if each.endswith(f".{name}")]
    matches = in_a_namespace or difflib.get_close_matches(name, shortlist, n=1)
    return by_lower[matches[0]] if matches else None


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
