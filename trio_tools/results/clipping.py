"""Cutting the middle out of text that is too long."""

import re
from dataclasses import dataclass

from ..scopes import check_count

_OMISSION = re.compile(rb"\n\[\.\.\. ([\d,]{1,26}) bytes omitted \.\.\.\]\n")
OMISSION_BYTES = 64
OMISSION_LINES = 2


@dataclass(frozen=True)
class TextLimit:
    """The most that `Result.text` may hold."""

    bytes: int = 50 * 1024
    lines: int = 2000

    def __post_init__(self) -> None:
        check_count("TextLimit.bytes", self.bytes, 1024)
        check_count("TextLimit.lines", self.lines, 40)


def omission(size: int) -> str:
    return f"\n[... {size:,} bytes omitted ...]\n"


def clip(text: str, max_bytes: int, max_lines: int) -> str:
    """`text` as valid UTF-8 within both limits: its head, how much was omitted, and its tail."""
    if text.isascii() and len(text) <= max_bytes and text.count("\n") < max_lines:
        return text
    data = text.encode(errors="replace")
    if len(data) <= max_bytes and data.count(b"\n") < max_lines:
        return data.decode()
    half_bytes = max(1, (max_bytes - OMISSION_BYTES) // 2)
    half_lines = max(1, (max_lines - OMISSION_LINES) // 2)
    head = b"\n".join(data[:half_bytes].split(b"\n")[:half_lines]).decode(errors="ignore")
    tail = b"\n".join(data[-half_bytes:].split(b"\n")[-half_lines:]).decode(errors="ignore")
    start, end = len(head.encode()), len(data) - len(tail.encode())
    omitted = end - start
    # Output that was cut once already stands for more than its length.
    if earlier := _OMISSION.search(data, start, end):
        omitted += int(b"0" + earlier[1].replace(b",", b"")) - len(earlier[0])
    return head + omission(omitted) + tail
