"""The helper processes behind a process tree on Linux.

    host
    └─ server        one per launcher; forks keepers, and sends every TERM and KILL
       └─ keeper     one per running tree, reused; a subreaper, so no descendant can leave it
          └─ command

The host holds a socket to each keeper, and hanging it up ends the tree. Leaving a scope and dying are
therefore the same event.

The server imports this package by itself, under the name `supervisor`: use only the standard library
and relative imports here.
"""

__all__: list[str] = []
