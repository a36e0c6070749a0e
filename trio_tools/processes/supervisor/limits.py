"""The umask and resource limits, which a reused process must take from the host again for each job."""

from __future__ import annotations

import os
import sys

if sys.platform == "linux":
    import resource

Limits = tuple[int, list[tuple[int, int]]]

_KINDS = 16  # RLIM_NLIMITS


def read() -> Limits | None:
    if sys.platform == "linux":
        # `os.umask` reads only by setting, which would reach the files of other threads.
        with open("/proc/self/status", "rb", buffering=0) as status:
            _, found, rest = status.read(256).partition(b"Umask:")
        if found:  # since Linux 4.7
            return int(rest.split()[0], 8), list(map(resource.getrlimit, range(_KINDS)))
    return None


def apply(limits: Limits | None) -> None:
    if sys.platform == "linux" and limits:
        os.umask(limits[0])
        for kind, (soft, hard) in enumerate(limits[1]):
            try:
                if resource.getrlimit(kind) != (soft, hard):
                    resource.setrlimit(kind, (soft, hard))
            except ValueError:  # A hard limit rises only with a right that confinement takes away.
                _, hard = resource.getrlimit(kind)
                resource.setrlimit(kind, (soft if 0 <= soft < hard else hard, hard))
