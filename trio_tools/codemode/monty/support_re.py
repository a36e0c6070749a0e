"""A program's `re`: Monty's own, corrected. Monty runs this file, so it keeps to Monty's subset."""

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
_ESCAPE = r"(?s)(\\.)"
_SHORTHANDS = (r"\w", r"\W", r"\s", r"\S")
_MAYBE_ODD = re.compile(r"[^\x00-\x1b\x20-\x7f]")
_BOUNDARIES = {r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))", r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))"}
_MOST_CACHED = 512
_cache: dict[Any, Any] = {}
_seen: set[str] = set()
_odd: set[str] = set()


class Pattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self._flags = pattern, flags
        self._native = re.compile(pattern, flags)
        self._is_ascii = bool(flags & re.A or re.search(r"\(\?[imsx]*a", pattern))
        self.flags = flags | (re.A if self._is_ascii else _UNICODE)
        self._ignores_case = bool(flags & re.I or re.search(r"\(\?[amsx]*i", pattern))
        self._has_shorthands = bool(re.search(r"\\[wWsSbB]", pattern))
        self._can_be_empty = not pattern.startswith(("^", "\\A")) and re.match(
            re.sub(_ASSERTION, "(?:)", pattern), "", flags
        )
        self._corrected: Any = None  # the odd characters that it allows for, and a pattern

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
                "re.ASCII is not supported on other text; write the class out, as [0-9]"
            )
        if self._ignores_case and ("\u0130" in string or "\u0131" in string):
            raise NotImplementedError("re.IGNORECASE is not supported on a Turkish i; use str.lower first")
        odd = _odd_in(string) if self._has_shorthands and _MAYBE_ODD.search(string) else ""
        if not odd and not string.endswith("\n"):
            return self._native
        if self._corrected is None or len(odd) > len(self._corrected[0]):
            self._corrected = odd, re.compile(_correct(self.pattern, odd), self._flags)
        return self._corrected[1]

    def _for_all(self, string: str) -> Any:
        """Monty skips an empty match that directly follows another match."""
        native = self._for(string)
        if self._can_be_empty and any(each.group() for each in native.finditer(string)):
            raise NotImplementedError("a pattern that can match nothing is not supported here; use + for *")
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
        groups: Any = re.match(
            f"{self.pattern}\n|", "", self._flags
        )  # Monty's patterns do not list their groups
        if name.isdigit() and int(name) > len(groups.groups()):
            raise re.error(f"invalid group reference {name}")
        if not name.isdigit() and name not in groups.groupdict():
            raise IndexError(f"unknown group name {name!r}")
        return f"\\g<{name}>"


def _is_in(shorthand: str, character: str) -> bool:
    """As CPython has it."""
    inside = character.isspace() if shorthand in (r"\s", r"\S") else character.isalnum()
    return inside == shorthand.islower()


def _odd_in(string: str) -> str:
    """To Monty, a combining mark is part of a word and `²` is not; and `\\x1c` is no space."""
    characters = set(_MAYBE_ODD.findall(string))
    for each in characters - _seen:
        _seen.add(each)
        if any(bool(re.match(name, each)) != _is_in(name, each) for name in (r"\w", r"\s")):
            _odd.add(each)
    # All that were ever met, so that a pattern is not compiled again for each text.
    return "".join(_odd) if characters & _odd else ""


def _correct(pattern: str, odd: str) -> str:
    """`pattern`, with CPython's `$`, and its classes for the `odd` characters."""
    parts = re.split(_IN_PATTERN, pattern)
    for index in range(1, len(parts), 2):
        part = parts[index]
        if part == "$":
            parts[index] = r"(?:$|(?=\n\Z))"
        elif odd and part in _BOUNDARIES:
            parts[index] = _correct(_BOUNDARIES[part], odd)
        elif odd and any(piece in _SHORTHANDS for piece in re.findall(_ESCAPE, part)):
            members = "".join([f"|{re.escape(each)}" for each in odd if re.match(_decided(part, each), each)])
            parts[index] = f"(?:(?![{re.escape(odd)}]){part}{members})"
    return "".join(parts)


def _decided(part: str, character: str) -> str:
    """No odd character is a digit, so `\\D` can stand for a class that has it, and `\\d` for one without."""
    pieces = re.split(_ESCAPE, part)
    return "".join([(r"\D" if _is_in(x, character) else r"\d") if x in _SHORTHANDS else x for x in pieces])


def compile(pattern: Any, flags: int = 0) -> Any:
    if isinstance(pattern, bytes):
        raise NotImplementedError("a pattern of bytes is not supported; decode the text first")
    if isinstance(pattern, Pattern):
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern
    if (pattern, flags) not in _cache:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        _cache[pattern, flags] = Pattern(pattern, flags)
    return _cache[pattern, flags]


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
