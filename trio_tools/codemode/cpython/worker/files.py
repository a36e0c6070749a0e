"""Makes the usual ways to use files work in a workspace, and keeps them from misleading without one."""

import contextlib
import fcntl
import functools
import gc
import glob
import io
import mimetypes
import os
import pathlib
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from typing import Any

assert sys.platform == "linux"
# ruff: noqa: E402

from .confine import CHANNEL, MAX_OPEN_FILES
from .places import in_program

# They take a refusal to mean that there is nothing there.
_QUIET = (
    (os, "os", ("walk", "access")),
    (os.path, "os.path", ("exists", "lexists", "isfile", "isdir")),
    (glob, "glob", ("glob", "iglob")),
    (pathlib.Path, "Path", ("glob", "rglob", "walk", "exists", "is_file", "is_dir")),
)
_FILE: Any = io.IOBase.__base__  # the class in C, which is far quicker to test for

Warn = Callable[[int | None, str], None]


def do_without(warn: Warn) -> None:
    def with_warning(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def look(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            if in_program(caller):
                warn(caller.f_lineno, f"{name}() can find nothing: programs have no files here. Use a tool.")
            return function(*args, **kwargs)

        return look

    for owner, prefix, names in _QUIET:
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, with_warning(getattr(owner, name), f"{prefix}.{name}"))
    vars(os)["getcwd"] = lambda: "/"


def open_read_only(path: str) -> int:
    """The path had no link in it when the host was given it, but a confined command may have made one."""
    fd = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{fd}") != path:
        raise OSError(f"read_only names {path}, which now leads through a symbolic link")
    return fd


def enter() -> None:
    """Make the working directory the program's home."""
    os.open(os.devnull, os.O_RDONLY)  # or the program's first file would become its standard input
    folder = os.getcwd()
    os.environ.update(HOME=folder, TMPDIR=folder)
    tempfile.tempdir = folder
    sys.path[:] = [folder]
    sys.dont_write_bytecode = True
    mimetypes.knownfiles.clear()  # it would see that they exist, and then fail to read them
    # No mode or time can be changed, so a copy has the contents alone.
    vars(shutil).update(copymode=_copy_nothing, copystat=_copy_nothing)
    vars(os)["chmod"] = functools.partial(_chmod_if_different, os.chmod)


def _chmod_if_different(chmod: Callable[..., None], path: Any, mode: int, **options: Any) -> None:
    """`shelve`, for one, gives each file the mode that it already has."""
    if stat.S_IMODE(os.stat(path, **options).st_mode) != stat.S_IMODE(mode):
        chmod(path, mode, **options)


def _copy_nothing(source: object, target: object, *, follow_symlinks: bool = True) -> None:
    pass


def finish(warn: Warn, *, keep_state: bool) -> None:
    """Leave the files as a script does when it exits, since the worker is only ever killed."""
    _flush_files(warn)
    if keep_state:
        return
    # An archive, a shelf or a database is whole only once it is closed.
    variables = vars(sys.modules["__main__"])
    while variables:
        variables.popitem()  # the latest first, since its finalizer may use the earlier ones
    gc.collect()
    for descriptor in range(CHANNEL + 1, MAX_OPEN_FILES):  # or its locks would last until the kill
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # not closed: a package's thread may still be using it
            fcntl.lockf(descriptor, fcntl.LOCK_UN)


def _flush_files(warn: Warn) -> None:
    for file in [each for each in gc.get_objects() if issubclass(type(each), _FILE)]:
        with contextlib.suppress(ValueError, AttributeError):  # closed, only in memory, or half made
            if file.fileno() > 2 and file.writable():
                try:
                    file.flush()
                except OSError as error:
                    warn(None, f"A file that was left open could not be written: {error}")
