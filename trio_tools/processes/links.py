"""Finding the links that a path depends on. Whoever can replace one of them decides where the path leads."""

from __future__ import annotations

import os
from pathlib import Path


def links_in(path: str | os.PathLike[str]) -> list[Path]:
    """Each symbolic link that is followed to resolve `path`, by the real name of its folder and its own."""
    links: list[Path] = []
    unchecked = [Path(path).absolute()]
    while unchecked:
        whole = unchecked.pop()
        for step in filter(os.path.islink, [whole, *whole.parents]):
            link = Path(os.path.realpath(step.parent), step.name)
            if link not in links:
                links.append(link)
                unchecked.append(link.parent / os.readlink(link))
    return links
