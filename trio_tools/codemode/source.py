"""Programs as models really send them."""

import re

from ..results import ToolError

MAX_SOURCE = 2**20

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*[\w+-]*")


def clean_source(text: str) -> str:
    """Remove a Markdown fence and a common indentation. Every line keeps its number."""
    if len(text) > MAX_SOURCE:
        raise ToolError(
            f"The program is {len(text):,} characters long, and the limit is {MAX_SOURCE:,}. "
            "Fetch large data with a tool instead of writing it into the program.",
            kind="source_limit",
        )
    if text[:1].isalpha() and "\r" not in text:
        return text
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    _blank_fence(lines)
    indent = _indentation(lines)
    return "\n".join([line.removeprefix(indent) for line in lines])


def _blank_fence(lines: list[str]) -> None:
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if not filled or not (opening := _FENCE.fullmatch(lines[filled[0]].strip())):
        return
    lines[filled[0]] = ""
    lines[filled[-1]] = lines[filled[-1]].rstrip().removesuffix(opening[1])


def _indentation(lines: list[str]) -> str:
    # The first statement decides: the lines of a string further down may be indented any way.
    for line in lines:
        if (code := line.lstrip(" \t")) and not code.startswith("#"):
            return line.removesuffix(code)
    return ""
