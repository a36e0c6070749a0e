"""Putting other people's words into Python source, where they must stay words."""

import math
import re

_SENTENCE_END = re.compile(r"(?<!\be\.g\.)(?<!\bi\.e\.)(?<=[.!?])\s|(?<=。)|\n\s*\n")
_TOKEN = re.compile(r" ?[A-Z]?[a-z]{1,7}| ?[A-Z]{1,3}|[0-9]{1,2}| ?[!-/:-@\[-`{-~]{1,2}|\n *| +|.", re.DOTALL)


def estimate_tokens(text: str) -> int:
    """No one tokenizer can be assumed, so this splits as one with a small vocabulary does, and adds 5%."""
    extra_bytes = len(text.encode(errors="replace")) - len(text)
    return math.ceil(1.05 * (len(_TOKEN.findall(text)) + extra_bytes / 2))


def one_line(text: str, limit: int) -> str:
    return _inert(" ".join(_shorten(text.strip(), limit).split()))


def first_sentence(text: str, limit: int) -> str:
    return one_line(_SENTENCE_END.split(text.strip()[: limit + 1], maxsplit=1)[0], limit)


def paragraphs(text: str, limit: int) -> list[str]:
    return [_inert(line.rstrip()) for line in _shorten(text.strip(), limit).splitlines()]


def docstring(lines: list[str]) -> str:
    """An indented docstring that nothing in `lines` can close."""
    text = "\n    ".join(lines).replace("\\", "\\\\")
    return '    """' + re.sub(r'"(?=""|"?\Z)', r'\\"', text).replace("\n    \n", "\n\n") + '"""'


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit].rstrip() + "..."


def _inert(line: str) -> str:
    """Without control characters, or a Markdown fence that would end the block of stubs."""
    if not line.isprintable():
        line = "".join(c if c.isprintable() else " " for c in line)
    return line.replace("```", "'''")
