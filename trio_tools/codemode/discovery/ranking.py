"""Ranking tools against the words of a query.

There is no inverted index: building one would hold the event loop for longer than the slowest search does.
Each tool is one normalized string, which a term scans at the speed of C.
"""

import math
import re
import string
from collections import defaultdict
from collections.abc import Collection, Mapping

from ...tools import Tool

# These two bound the time of a search.
_MAX_TERMS = 8
_DESCRIPTION_CHARACTERS = 1_500_000
_SEPARATORS = (string.punctuation + string.whitespace).encode()
_WORD_BREAKS = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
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
        share = _DESCRIPTION_CHARACTERS // (len(tools) or 1)
        self._names = {path: _normalize(_split_capitals(path)) for path in tools}
        self._texts = {path: self._names[path] + _details(tool, share) for path, tool in tools.items()}

    def rank(self, query: str, among: Collection[str]) -> list[str]:
        """The paths in `among` that match a word of `query`, best first; all, if it has no words."""
        words = _words(query)
        if not words:
            return list(among)
        scores: dict[str, float] = defaultdict(float)
        for word in words:
            stem = _stem(word)
            whole = f" {word} "
            matches = [path for path in among if stem in self._texts[path]]
            rarity = math.log(1 + len(among) / (len(matches) or 1))
            for path in matches:
                name = self._names[path]
                if stem not in name:
                    scores[path] += rarity * _ELSEWHERE
                elif whole in name:
                    scores[path] += rarity * _WHOLE_NAME_WORD
                else:
                    scores[path] += rarity * _START_OF_NAME_WORD
        # Of two equal matches, the shorter name has less that was not asked for.
        return sorted(
            filter(scores.get, among), key=lambda path: len(self._names[path]) * 1e-9 - scores[path]
        )


def _details(tool: Tool, share: int) -> str:
    parameters = " ".join(tool.input_schema.get("properties", ()))
    return _normalize(f"{tool.description[:share]} {parameters}")


def _split_capitals(name: str) -> str:
    """`listPulls` is found by "pulls", and `GitHub` by "github"."""
    return name if name.islower() else _INNER_CAPITAL.sub(r" \g<0>", name) + " " + name


def _normalize(text: str) -> str:
    """Lower case, with a space on both sides of each word. UTF-8 read as Latin-1 keeps strings compact."""
    return f" {text} ".casefold().encode(errors="replace").translate(_WORD_BREAKS).decode("latin-1")


def _words(query: str) -> list[str]:
    """The longest, and filler only if there is nothing else."""
    words = dict.fromkeys(re.findall("[^ ]+", _normalize(_split_capitals(query[:1000]))))
    telling = [word for word in words if word not in _FILLER]
    return sorted(telling or words, key=len, reverse=True)[:_MAX_TERMS]


def _stem(word: str) -> str:
    """What the word's other forms start with."""
    if not word.isascii():
        return word  # Some scripts put no spaces between words.
    return f" {_ENDING.sub('', word)}" if len(word) > 2 else f" {word} "
