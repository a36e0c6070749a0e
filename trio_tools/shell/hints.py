"""Telling the model which setting lies behind a failure. The kernel does not say, so we read the output."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from .confinement import CommandRules

# Not ssh's "Permission denied (publickey)" or "Permission denied, please try again".
_DENIED = re.compile(
    r"(?i)permission denied(?! \((?!os error)|, please)|operation not permitted|no new privileges"
    r"|EACCES|AccessDeniedException(?=: /)"
)
_INSPECTING = re.compile(r"/proc/\d+/|ptrace")
_SIGNALLING = re.compile(r"kill|\[Errno 1\] [^:]*$")
_PATH = re.compile(r"""[^\s'"`\u2018\u2019:(]*/[^\s'"`\u2018\u2019:,)]*""")
_OFFLINE = re.compile(
    r"(?i)network is down|ENETDOWN|EAI_AGAIN|name resolution|not resolve|(n't|not|to) connect"
)
_NEEDS_AGENT = re.compile(r"No private key found|agent socket|authentication agent|denied \(publickey")
_NO_NETWORK = "Commands have no network, not even loopback. The host allows it with network=True."
_NO_AGENT = "Commands do not get the SSH agent. The host allows it by passing SSH_AUTH_SOCK in env={...}."
_MOST_HINTS = 3
_NEARBY = 500  # Each side of a refusal. Finding and resolving the paths in a line takes quadratic time.
_SEARCHED = 25_000  # At each end: about what the model reads.


def find_hints(
    output: str, cwd: str, executable: str, env: Mapping[str, str], rules: CommandRules | None
) -> list[str]:
    output = output[:_SEARCHED] + output[_SEARCHED:][-_SEARCHED:]
    hints = []
    if rules is not None:
        for line in output.splitlines():
            if match := _DENIED.search(line):
                nearby = line[max(match.start() - _NEARBY, 0) : match.end() + _NEARBY]
                hints.append(_explain_refusal(nearby.removeprefix(executable), cwd, rules))
        if rules.seccomp_filter and _OFFLINE.search(output):
            hints.append(_NO_NETWORK)
    if "SSH_AUTH_SOCK" in os.environ and "SSH_AUTH_SOCK" not in env and _NEEDS_AGENT.search(output):
        hints.append(_NO_AGENT)
    return list(dict.fromkeys(filter(None, hints)))[-_MOST_HINTS:]


def _explain_refusal(line: str, cwd: str, rules: CommandRules) -> str | None:
    if "privileges" in line:
        rule = "cannot gain privileges"
    elif _INSPECTING.search(line):
        rule = "cannot inspect a process that this session did not start"
    elif "not permitted" not in line:
        return _explain_write(line, cwd, rules)
    elif _SIGNALLING.search(line):
        rule = "cannot signal a process that this session did not start"
    else:
        return None
    return f"Commands are confined, and {rule}. Only the host can allow that, with confine=False."


def _explain_write(line: str, cwd: str, rules: CommandRules) -> str | None:
    paths = {name: os.path.join(cwd, name) for name in _PATH.findall(line.replace("\0", ""))}
    # Making or removing a file is a write to its folder.
    outside = [name for name in paths if not rules.can_write(Path(os.path.realpath(paths[name])).parent)]
    # A relative path that leads nowhere may be from another directory, after a `cd`.
    all_known = all(os.path.isabs(name) or os.path.lexists(paths[name]) for name in paths)
    if paths and all_known and not outside:
        return None
    what = f"a write to {outside[-1][:200]}" if outside else "a write"
    hint = (
        f"If {what} was refused: commands can write only under {', '.join(rules.named)} and the "
        "temporary and cache directories. The host allows more with writable=[...]."
    )
    if missing := [path for path in rules.named if not os.path.exists(path)]:
        hint += f" The host must first create {', '.join(missing)}."
    return hint
