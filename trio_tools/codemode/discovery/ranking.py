"""Ranking tools against the words of a query.

There is no inverted index: building one would hold the event loop for longer than the slowest search does,
and most sessions never search. Each tool is one normalized string, which a term scans at the speed of C.
"""

import math
import re
import string
from collections.abc import Iterable, Mapping, Sequence

from ...tools import Tool

# These two bound the time of a search.
_MAX_TERMS = 8
_DESCRIPTION_CHARACTERS = 1_500_000
_WORD_BREAKS = bytes.maketrans(
    (string.punctuation + string.whitespace).encode(), b" " * len(string.punctuation + string.whitespace)
)
_INNER_CAPITAL = re.compile(r"[A-Z](?:(?<=[a-z0-9].)|(?<=[A-Z].)(?=[a-z]{2}))")
_ENDING = re.compile(r"(?<=...)(?:(?<=([bgmnprt]))\1(?:ing|ed)|ies|ied|ing|ions?|e[ds]?|y|(?<![su])s)$")
_FILLER = frozenset(
    {"a", "an", "and", "are", "by", "can", "do", "for", "from", "how", "i", "in", "is", "it", "me", "my"}
    | {"of", "on", "or", "that", "the", "this", "to", "tool", "tools", "what", "which", "with"}
)

_WHOLE_NAME_WORD = 4.0
_START_OF_NAME_WORD = 3.0
_ELSEWHERE = 1.0


class Ranking:
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._names = _normalize(map(_split_capitals, tools))
        share = _DESCRIPTION_CHARACTERS // (len(tools) or 1)
        details = _normalize(_details(tool, share) for tool in tools.values())
        self._texts = [name + detail for name, detail in zip(self._names, details, strict=True)]

    def rank(self, query: str, among: Sequence[int]) -> list[int]:
        """The positions in `among` that match a word of `query`, best first; all, if it has no words."""
        terms = _terms(query)
        if not terms:
            return list(among)
        scores = [0.0] * len(self._texts)
        for word, stem in terms:
            self._score(word, stem, among, scores)
        matches = [position for position in among if scores[position]]
        # Of two equal matches, the shorter name has less that was not asked for.
        matches.sort(key=lambda position: len(self._names[position]) * 1e-9 - scores[position])
        return matches

    def _score(self, word: str, stem: str, among: Sequence[int], scores: list[float]) -> None:
        matches = [position for position in among if stem in self._texts[position]]
        rarity = math.log(1 + len(among) / (len(matches) or 1))
        for position in matches:
            name = self._names[position]
            if stem not in name:
                scores[position] += rarity * _ELSEWHERE
            elif word in name:
                scores[position] += rarity * _WHOLE_NAME_WORD
            else:
                scores[position] += rarity * _START_OF_NAME_WORD


def _details(tool: Tool, share: int) -> str:
    parameters = " ".join(tool.input_schema.get("properties", ()))
    return f"{tool.description[:share]} {parameters}"


def _split_capitals(name: str) -> str:
    """`listPulls` is found by "pulls", and `GitHub` by "github"."""
    return name if name.islower() else _INNER_CAPITAL.sub(r" \g<0>", name) + " " + name


def _normalize(texts: Iterable[str]) -> list[str]:
    """Lower case, with a space on both sides of each word. UTF-8 read as Latin-1 keeps strings compact."""
    return [
        f" {text} ".casefold().encode(errors="replace").translate(_WORD_BREAKS).decode("latin-1")
        for text in texts
    ]


def _terms(query: str) -> list[tuple[str, str]]:
    """The longest words, each as it stands whole and as what its other forms start with."""
    words = list(dict.fromkeys(_normalize([_split_capitals(query[:1000])])[0].split(" ")))
    words = [word for word in words if word and word not in _FILLER] or list(filter(None, words))
    return [(f" {word} ", _stem(word)) for word in sorted(words, key=len, reverse=True)[:_MAX_TERMS]]


def _stem(word: str) -> str:
    if not word.isascii():
        return word  # Some scripts put no spaces between words.
    return f" {_ENDING.sub('', word)}" if len(word) > 2 else f" {word} "
