"""The regular expressions of a JSON Schema, which mean what they do in JavaScript."""

import functools
import re

_TOKEN = re.compile(
    r"\[(?:\\.|[^\]\\])*\] | \\[pPu]\{[^}]*\} | \\. | \{\d*,\d+\} | \{\d+,?\} | [{}]", re.X | re.S
)
_DASH_BESIDE_CLASS = re.compile(r"(\\[dws])-|-(\\[dws])|\\.", re.I | re.S)
_RESPELT = {r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}"}


@functools.lru_cache(maxsize=1024)
def read_pattern(pattern: str) -> str | None:
    r"""`pattern` as jsonschema-rs takes it, or `None` if it is no regular expression.

    That takes JavaScript's Unicode syntax. People also write its older one (`[\w-.]`), and Python's (`\Z`).
    """
    import jsonschema_rs

    for candidate in (pattern, _TOKEN.sub(_respell, pattern)):
        try:
            jsonschema_rs.Draft202012Validator({"pattern": candidate})
        except ValueError:
            continue
        return candidate
    return None


def _respell(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("["):
        return _DASH_BESIDE_CLASS.sub(
            lambda m: rf"{m[1] or ''}\-{m[2] or ''}" if m.lastindex else m[0], token
        )
    return _RESPELT.get(token, token.replace("{,", "{0,"))
