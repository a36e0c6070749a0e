"""Keeping text within a limit, by cutting out its middle."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..settings import check_count

_OMISSION = re.compile(rb"\n\[\.\.\. ([\d,]{1,26}) bytes omitted \.\.\.\]\n")
_OMISSION_BYTES = 64
_OMISSION_LINES = 2
_OUTPUT_KEPT = 1024 * 1024
_MOST_SEARCHED = 8 * _OUTPUT_KEPT


@dataclass(frozen=True)
class TextLimit:
    """The most that `Result.text` may hold."""

    bytes: int = 50 * 1024
    lines: int = 2000

    def __post_init__(self) -> None:
        check_count("TextLimit.bytes", self.bytes, 1024)
        check_count("TextLimit.lines", self.lines, 40)


def _omission(size: int) -> str:
    return f"\n[... {size:,} bytes omitted ...]\n"


def clip(text: str | bytes, max_bytes: int, max_lines: int) -> str:
    """`text` as valid UTF-8 within both limits: its head, how much was omitted, and its tail."""
    if isinstance(text, str) and text.isascii() and len(text) <= max_bytes and text.count("\n") < max_lines:
        return text
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if len(data) <= max_bytes and data.count(b"\n") < max_lines:
        return data.decode()
    half_bytes = max(1, (max_bytes - _OMISSION_BYTES) // 2)
    half_lines = max(1, (max_lines - _OMISSION_LINES) // 2)
    head = b"\n".join(data[:half_bytes].split(b"\n")[:half_lines]).decode(errors="ignore")
    tail = b"\n".join(data[-half_bytes:].split(b"\n")[-half_lines:]).decode(errors="ignore")
    start, end = len(head.encode()), len(data) - len(tail.encode())
    omitted = end - start
    # Output that was cut once already stands for more than its length.
    if earlier := _OMISSION.search(data, start, min(end, _MOST_SEARCHED)):
        omitted += int(b"0" + earlier[1].replace(b",", b"")) - len(earlier[0])
    return head + _omission(omitted) + tail


class Section(NamedTuple):
    """A paragraph of a result's text. It is left out if its body is empty."""

    body: str
    heading: str = ""


def fit(sections: Sequence[Section], limit: TextLimit) -> str:
    """Join `sections` within `limit`. Short ones stay whole; long ones share the rest equally."""
    texts = [f"{heading}\n{body}" if heading else body for body, heading in sections if body]
    if len(texts) < 2:
        return clip(texts[0], limit.bytes, limit.lines) if texts else ""
    texts = [text.removesuffix("\n") for text in texts]
    byte_shares = _share([len(text.encode(errors="replace")) for text in texts], limit.bytes - 2 * len(texts))
    line_shares = _share([text.count("\n") + 1 for text in texts], limit.lines - len(texts))
    return "\n\n".join(map(clip, texts, byte_shares, line_shares))


def _share(needs: list[int], total: int) -> list[int]:
    shares = [0] * len(needs)
    for served, index in enumerate(sorted(range(len(needs)), key=needs.__getitem__)):
        shares[index] = total // (len(needs) - served)
        total -= min(needs[index], shares[index])
    return shares


class OutputBuffer:
    """Keeps the first and last `keep // 2` bytes of what is written, and counts the rest."""

    def __init__(self, keep: int = _OUTPUT_KEPT) -> None:
        self._half = keep // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0
        """Bytes written in all."""

    def write(self, text: str) -> None:
        """Add `text`, dropping what no longer fits from the middle."""
        data = text.encode(errors="replace")
        self.size += len(data)
        if room := self._half - len(self._head):
            self._head += data[:room]
            data = data[room:]
        self._tail += data[-self._half :]
        del self._tail[: -self._half]

    def getvalue(self) -> str:
        """The head and the tail, with a line between them that says how much was omitted."""
        if self.size == len(self._head) + len(self._tail):
            return (self._head + self._tail).decode()
        head, tail = self._head.decode(errors="ignore"), self._tail.decode(errors="ignore")
        return head + _omission(self.size - len(head.encode()) - len(tail.encode())) + tail


def printable(text: str, *, keep: str = "\n") -> str:
    """`text` with whatever could steer a terminal, or break XML, spelled out."""
    if text.isprintable():
        return str(text)
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
