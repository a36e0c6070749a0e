"""The regular expressions of a JSON Schema, which mean what they do in JavaScript."""

import functools
import re
import time
from collections.abc import Callable
from typing import Any

from .limits import Budget, current_budget, objects_in

_TOKEN = re.compile(
    r"\[(?:\\.|[^\]\\])*\] | \\[pPu]\{[^}]*\} | \\. | \{\d*,\d+\} | \{\d+,?\} | [{}]", re.X | re.S
)
_DASH_BESIDE_CLASS = re.compile(r"(\\[dws])-|-(\\[dws])|\\.", re.I | re.S)
_DOT = re.compile(r"(\[(?:\\.|[^\]\\])*\]|\\.)|\.", re.S)
_RESPELT = {r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}"}
# A lookaround, a backreference, or a long repeat that may start anywhere. All else is quick and linear.
_MAY_BE_SLOW = re.compile(r"\(\?<?[=!]|\\[1-9k]|\A[^^].*\{(\d*,)?\d{3}", re.S)
_STEPS_PER_SECOND = 10_000_000
_QUICK_MATCH = 10e-6  # seconds; so little costs nothing, however many strings there are
_FIRST_TRIAL = 1024


def compile_schema(schema: dict[str, Any], **options: Any) -> Callable[[Any], bool]:
    """A function that says whether a value fits `schema`."""
    import jsonschema_rs  # here, since it adds a quarter to the time that `import trio_tools` takes

    return jsonschema_rs.Draft202012Validator(schema, offline=True, **options).is_valid


@functools.lru_cache(maxsize=1024)
def read_pattern(pattern: str) -> str | None:
    r"""`pattern` as jsonschema-rs takes it, or `None` if it is no regular expression.

    That takes JavaScript's Unicode syntax. People also write its older one (`[\w-.]`), and Python's (`\Z`).
    """
    # jsonschema-rs accepts Python's `[^]]` and `(?s)`, but does not read them as Python does.
    pattern = pattern.replace("[^]]", r"[^\]]")
    if re.match(r"\(\?[imx]*s[imx]*\)", pattern):
        pattern = _DOT.sub(lambda match: match[1] or r"[\s\S]", pattern)
    for candidate in (pattern, _TOKEN.sub(_respell, pattern)):
        try:
            compile_schema({"pattern": candidate})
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


def slow_patterns(schema: object, keyword: str) -> set[str]:
    """The patterns under `pattern` or `patternProperties`, anywhere in `schema`, that need timing."""
    found = [each[keyword] for each in objects_in(schema) if keyword in each]
    if keyword == "patternProperties":
        found = [pattern for each in found if isinstance(each, dict) for pattern in each]
    return {each for each in found if isinstance(each, str) and _MAY_BE_SLOW.search(each)}


class TimedPattern:
    """The `pattern` keyword, for jsonschema-rs, which bounds one match's backtracking but not its time."""

    def __init__(self, parent_schema: object, value: str, schema_path: object) -> None:
        self._pattern = value
        self._matches = compile_schema({"pattern": value})

    def validate(self, instance: object) -> None:
        if isinstance(instance, str) and not self._match(instance):
            raise ValueError("no match")

    def try_names(self, value: object) -> None:
        """Spend the time of matching each name in `value`, which `patternProperties` does with no timer."""
        for fields in objects_in(value):
            for name in fields:
                if isinstance(name, str):
                    self._match(name)

    def _match(self, text: str) -> bool:
        """Each text is matched once, though a check that fails goes over it several times."""
        budget = current_budget.get()
        key = (self._pattern, text)
        if key not in budget.seen:
            budget.seen[key] = self._timed_match(text, budget)
        return bool(budget.seen[key])

    def _timed_match(self, text: str, budget: Budget) -> bool:
        why = f"the pattern {self._pattern!r:.200} is too slow on {text[:80]!r}"
        budget.spend(0, why)  # jsonschema-rs goes on after a refusal
        # A match cannot be interrupted, so a long text is tried in doubling lengths.
        length = _FIRST_TRIAL
        while True:
            start = time.thread_time()
            matched = self._matches(text[:length])
            seconds = time.thread_time() - start
            if seconds > _QUICK_MATCH:
                budget.spend(seconds * _STEPS_PER_SECOND, why)
            if length >= len(text):
                return matched
            length *= 2
