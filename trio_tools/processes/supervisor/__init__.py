"""The helper processes behind a process tree on Linux.

    host
    └─ server        one per launcher; forks keepers, and sends every TERM and KILL
       ├─ keeper     one per running tree, reused; a subreaper, so no descendant can leave it
       │  └─ command
       └─ forker     one per confinement; confined itself, it forks keepers for the server to adopt

The host holds a socket to each keeper, and hanging it up ends the tree. Leaving a scope and dying are
therefore the same event.

Confined processes can signal each other only if they descend from the one process that was confined. That
is why there is a forker. It and its keepers are within a command's reach, but the server is not.

The server imports this package by itself, under the name `supervisor`: use only the standard library
and relative imports here.
"""

__all__: list[str] = []
