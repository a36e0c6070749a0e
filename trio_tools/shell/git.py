"""Finding the directory that Git writes when it is run in a folder."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

_LARGEST_FILE = 1024 * 1024


def git_directory(cwd: Path, homes: list[Path]) -> Path | None:
    """That of the nearest repository, worktree or submodule at or above `cwd`, which is free of links."""
    for top in (cwd, *cwd.parents):
        if top != cwd and any(home.is_relative_to(top) for home in homes):
            break  # A repository of dotfiles is above every project, and is none of theirs.
        if os.path.isfile(top / ".git/HEAD"):
            return top / ".git"
        if own := _follow(top / ".git", "gitdir: "):
            return _linked_directory(top, own)
    return None


def _linked_directory(top: Path, own: Path) -> Path | None:
    """Commands can rewrite the `.git` file that names `own`, so `own` must point back."""
    if own.parent.name == "worktrees" and _follow(own / "gitdir", "") == top / ".git":
        common = own.parent.parent
        return common if os.path.isfile(common / "HEAD") else None
    return own if _follow(own / "config", "\tworktree = ") == top else None


def _follow(file: Path, prefix: str) -> Path | None:
    """The path that one of Git's files gives after `prefix`."""
    with suppress(OSError, ValueError):
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            match = re.search(f"(?m)^{prefix}(.+)", os.fsdecode(file.read_bytes()))
            if match:
                return Path(os.path.realpath(file.parent / match[1].rstrip()))
    return None
