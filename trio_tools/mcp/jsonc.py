"""JSON as editors save it, with comments and trailing commas."""

import json
import re
from pathlib import Path
from typing import Any

_MAX_BYTES = 16 * 2**20
_STRING = r'("(?:[^"\\]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])", re.DOTALL)


def read_object(path: Path, number: type[str] | None = None) -> dict[str, Any]:
    """The file's top-level object; an empty one if it holds something else."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"the file is larger than {_MAX_BYTES // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
        for pattern in (_COMMENT, _TRAILING_COMMA):  # blanks in their place keep an error's line and column
            text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_int=number, parse_float=number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    return document if isinstance(document, dict) else {}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found
