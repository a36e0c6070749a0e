"""The tools that an `opencode.json` switches off or wants approved, outside its servers' entries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..tools import name_matches
from .content import safe_name

_Rule = tuple[str, str]  # a pattern of `server_tool` names, and "allow", "ask" or "deny"


def read_permissions(document: dict[str, Any]) -> Callable[[str], str]:
    """The verdict on a `server.tool`. As in opencode, the last rule that matches wins."""
    tools, permission, version_2 = (
        _read_rules(key, document.get(key)) for key in ("tools", "permission", "permissions")
    )
    # A pattern that is in both keeps its place in `tools`, and takes its effect from `permission`.
    rules = [*dict([*tools, *permission]).items(), *version_2]

    def verdict(name: str) -> str:
        matches = [effect for pattern, effect in rules if name_matches(safe_name(name), pattern)]
        return matches[-1] if matches else "allow"

    return verdict


def _read_rules(key: str, setting: object) -> Iterator[_Rule]:
    for pattern, effect in _pairs(setting):
        if isinstance(effect, dict):  # by resource, and that of an MCP call is always "*"
            if "*" not in effect:
                continue
            effect = effect["*"]
        if isinstance(effect, bool):
            effect = "allow" if effect else "deny"
        if not isinstance(pattern, str) or effect not in ("allow", "ask", "deny"):
            raise ValueError(f"{key}: the rule for {pattern!r} must allow, ask or deny, but says {effect!r}")
        yield pattern, effect


def _pairs(setting: object) -> Iterator[tuple[object, Any]]:
    if isinstance(setting, dict):
        yield from setting.items()
    elif isinstance(setting, list):
        for each in setting:
            rule = each if isinstance(each, dict) else {}
            yield rule.get("action"), {str(rule.get("resource", "*")): rule.get("effect")}
    elif setting:
        yield "*", setting
