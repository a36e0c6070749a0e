"""The tools that an `opencode.json` switches off, outside its servers' entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..tools import name_matches
from .content import safe_name

_Rule = tuple[str, bool]  # a pattern of `server_tool` names, and whether it denies them


def read_denials(document: dict[str, Any]) -> Callable[[str], bool]:
    """A test of whether `tools`, `permission` or version 2's `permissions` denies a `server.tool`."""
    lists = [_read_rules(key, document.get(key)) for key in ("tools", "permission", "permissions")]

    def is_denied(name: str) -> bool:
        # In each, the last rule that matches wins.
        verdicts = (
            [no for pattern, no in rules if name_matches(safe_name(name), pattern)] for rules in lists
        )
        return any(each[-1] for each in verdicts if each)

    return is_denied


def _read_rules(key: str, setting: object) -> list[_Rule]:
    rules: list[tuple[object, object]]
    if isinstance(setting, list):
        stated = [each if isinstance(each, dict) else {} for each in setting]
        # The resource of an MCP call is always "*".
        rules = [
            (each.get("action"), {str(each.get("resource", "*")): each.get("effect")}) for each in stated
        ]
    else:
        rules = list(setting.items()) if isinstance(setting, dict) else [("*", setting)] if setting else []
    read = []
    for pattern, effect in rules:
        if isinstance(effect, dict) and "*" not in effect:
            continue
        effect = effect["*"] if isinstance(effect, dict) else effect
        if not isinstance(pattern, str) or effect not in (True, False, "allow", "ask", "deny"):
            raise ValueError(f"{key}: the rule for {pattern!r} must allow, ask or deny, but says {effect!r}")
        read.append((pattern, effect in (False, "deny")))
    return read
