"""A program's `re`: Monty's own, corrected. Monty runs this file, so it keeps to Monty's subset."""

import functools
import re
from typing import Any

A = ASCII = re.A
I = IGNORECASE = re.I  # noqa: E741
M = MULTILINE = re.M
S = DOTALL = re.S
NOFLAG = 0
_UNICODE = 32
error = PatternError = re.error
Match = re.Match
escape = re.escape

_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_IN_TEMPLATE = r"(?s)\\(g<[^>]*>|0[0-7]{0,2}|[0-3][0-7]{2}|[1-9][0-9]?|.|\Z)"
_IN_PATTERN = r"(?s)(\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\$)"
_ASSERTION = r"(?<!\\)\(\?<?[=!][^()\\]*\)"


def _is_anchored(pattern: str) -> bool:
    """In `^a|b`, only the first branch is."""
    if not re.match(r"(\(\?[a-z]+\))?(\^|\\A)", pattern):
        return False
    depth = 0
    for char in re.sub(_IN_PATTERN, "", pattern):
        depth += {"(": 1, ")": -1}.get(char, 0)
        if char == "|" and depth == 0:
            return False
    return True


class Pattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self._flags = pattern, flags
        self._native = re.compile(pattern, flags)
        self._is_ascii = bool(flags & re.A or re.search(r"\(\?[imsx]*a", pattern))
        self.flags = flags | (re.A if self._is_ascii else _UNICODE)
        self._is_anchored = _is_anchored(pattern)
        can_repeat = not self._is_anchored or flags & re.M or re.match(r"\(\?[a-z]*m", pattern)
        self._can_be_empty = can_repeat and re.match(re.sub(_ASSERTION, "(?:)", pattern), "", flags)
        self._corrected: Any = None

    def __repr__(self) -> str:
        return repr(self._native)

    def search(self, string: str) -> Any:
        return self._for(string).search(string)

    def match(self, string: str) -> Any:
        return self._for(string).match(string)

    def fullmatch(self, string: str) -> Any:
        return self._for(string).fullmatch(string)

    def findall(self, string: str) -> Any:
        return self._for_all(string).findall(string)

    def finditer(self, string: str) -> Any:
        return iter(self._for_all(string).finditer(string))

    def split(self, string: str, maxsplit: int = 0) -> Any:
        return self._for_all(string).split(string, maxsplit)

    def sub(self, repl: Any, string: str, count: int = 0) -> Any:
        native = self._for(string) if repl == "" or count == 1 else self._for_all(string)
        return native.sub(
            self._template(repl) if isinstance(repl, str) and "\\" in repl else repl, string, count
        )

    def _for(self, string: str) -> Any:
        """Monty ignores `re.ASCII`, and its `$` does not match before a final newline."""
        if not isinstance(string, str):
            raise TypeError(f"expected string or bytes-like object, got {type(string).__name__!r}")
        if self._is_ascii and not string.isascii():
            raise NotImplementedError(
                "re.ASCII is not supported on other text; drop it, and write [0-9] for \\d"
            )
        if "$" not in self.pattern or not string.endswith("\n"):
            return self._native
        if self._corrected is None:
            parts = re.split(_IN_PATTERN, self.pattern)
            pattern = "".join([r"(?:$|(?=\n\Z))" if part == "$" else part for part in parts])
            self._corrected = re.compile(pattern, self._flags)
        return self._corrected

    def _for_all(self, string: str) -> Any:
        """Monty skips an empty match that directly follows another match."""
        native = self._for(string)
        if self._can_be_empty:
            found = [each for each in native.finditer(string) if each.group()]
            ends = {each.end() for each in found if not self._is_anchored or each.group().endswith("\n")}
            if ends - {each.start() for each in found}:
                raise NotImplementedError(
                    "a pattern that can match nothing is not supported here; use + for *"
                )
        return native

    def _template(self, repl: str) -> str:
        """Monty reads `\\1_` as one group, takes a missing group for empty, and leaves `\\n` unexpanded."""
        parts = re.split(_IN_TEMPLATE, repl)
        for index in range(1, len(parts), 2):
            code = parts[index]
            if code.isdigit() and (code[0] == "0" or len(code) == 3):
                parts[index] = chr(int(code, 8)).replace("\\", "\\\\")
            elif code.isdigit() or code.startswith("g<"):
                parts[index] = self._group(code if code.isdigit() else code[2:-1])
            elif code not in _ESCAPES and (code == "" or (code.isascii() and code.isalpha())):
                raise re.error(f"bad escape \\{code}")
            else:
                parts[index] = _ESCAPES.get(code, f"\\{code}")
        return "".join(parts)

    def _group(self, name: str) -> str:
        # Monty's patterns do not list their groups, but its matches do.
        groups: Any = re.match(f"{self.pattern}\n|", "", self._flags)
        if name.isdigit() and int(name) > len(groups.groups()):
            raise re.error(f"invalid group reference {name}")
        if not name.isdigit() and name not in groups.groupdict():
            raise IndexError(f"unknown group name {name!r}")
        return f"\\g<{name}>"


_compiled = functools.lru_cache(512)(Pattern)


def compile(pattern: Any, flags: int = 0) -> Any:
    if isinstance(pattern, bytes):
        raise NotImplementedError("a pattern of bytes is not supported; decode the text first")
    if isinstance(pattern, Pattern):
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern
    return _compiled(pattern, flags)


def search(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).search(string)


def match(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).match(string)


def fullmatch(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).fullmatch(string)


def findall(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).findall(string)


def finditer(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).finditer(string)


def split(pattern: Any, string: str, maxsplit: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).split(string, maxsplit)


def sub(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).sub(repl, string, count)
