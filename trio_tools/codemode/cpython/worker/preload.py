"""Does, in the fork server, whatever a confined worker could not: loading shared libraries, reading files."""

import contextlib
import importlib
import os
import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES

# These only talk to a screen, a device or the system, and some are slow to load.
_UNWANTED = (
    *("_tkinter", "_curses", "readline", "_dbm", "_gdbm", "nis", "spwd", "ossaudiodev", "syslog"),
    *("_test", "_ctypes_test", "_xx", "xx", "_interp", "_remote_debugging"),
)
# Pure modules that read a file on import, or that most programs use.
_WANTED = (
    *("zoneinfo", "uuid", "hashlib", "random", "datetime", "decimal", "dataclasses", "typing", "_strptime"),
    *("textwrap", "string", "csv", "copy", "base64", "pathlib"),
)
_KEPT_VARIABLES = ("TZ",)  # the C library consults it on every use of local time


def preload() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        for name in (*_extension_modules(), *_WANTED):
            with contextlib.suppress(ImportError):  # built against a library that this system lacks
                importlib.import_module(name)
    for name in os.environ.keys() - _KEPT_VARIABLES:
        del os.environ[name]
    sys.argv[:] = ["program"]


def _extension_modules() -> list[str]:
    folders = [path for path in sys.path if path.endswith("lib-dynload") and os.path.isdir(path)]
    files = sorted(file for folder in folders for file in os.listdir(folder))
    names = [file.partition(".")[0] for file in files if file.endswith(tuple(EXTENSION_SUFFIXES))]
    return [name for name in names if not name.startswith(_UNWANTED)]
