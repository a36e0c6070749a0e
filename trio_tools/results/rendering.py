"""Turning values and sections into bounded text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pydantic_core

from .clipping import TextLimit, clip
from .image import Image


class Section(NamedTuple):
    """A paragraph of a result's text. It is left out if its body is empty."""

    body: str
    heading: str = ""


def render_value(value: object) -> str:
    """A string as it is, `None` as nothing, anything else as JSON or, failing that, its repr."""
    if isinstance(value, str):
        return str.__str__(value)
    if value is None:
        return ""
    if isinstance(value, (Image, Iterator)):  # serializing an iterator would use it up
        return _safe_repr(value)
    try:
        return pydantic_core.to_json(value, fallback=_safe_repr).decode()
    except Exception:
        return _safe_repr(value)


def _safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"


def printable(text: str, *, keep: str = "\n") -> str:
    """`text` with whatever could steer a terminal, or break XML, spelled out."""
    if text.isprintable():
        return str(text)
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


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
