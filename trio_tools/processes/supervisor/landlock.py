"""Confining a process, and all that it starts, with Linux's Landlock. It needs no privilege.

Landlock decides which files may be opened, made, renamed and removed. It does not cover `stat`, `chmod`,
`chown`, `utimes`, extended attributes or descriptors that are already open.

Helper processes load this file by itself, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_GET_VERSION = _PATH_BENEATH = 1
_TRUNCATE_VERSION = 3
_SCOPE_SIGNAL = 2
O_PATH = 0o10000000
_PR_SET_NO_NEW_PRIVS = 38

_READ = 0b1101  # execute, read a file, list a directory
_WRITE = (1 << 15) - 1 & ~_READ  # every other right up to TRUNCATE
_MAKE_DEVICE = 1 << 6 | 1 << 11  # Never granted: a new device node is a way to the whole disk.
_OF_FILES = 0b111 | 1 << 14  # The only rights that a rule for a single file may name.

_CAPABILITY_VERSION = 0x20080522
# What root needs to install and run software: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and
# NET_BIND_SERVICE. Several of the others, such as SYS_ADMIN and PERFMON, let it read any process's memory.
_KEPT_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10))

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, raising `OSError` if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def why_unavailable() -> str | None:
    """Why this system cannot confine a process, as a clause; `None` if it can."""
    if _libc is None:
        return "Landlock exists only on Linux"
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, _GET_VERSION)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "Landlock is switched off in this kernel (see its `lsm=` parameter)"
        return f"this kernel or container does not offer Landlock ({error.strerror})"
    if version < _TRUNCATE_VERSION:
        return "this kernel's Landlock cannot keep files from being truncated (Linux 6.2 can)"
    return None


def confines_signals() -> bool:
    """Whether a confined process is also kept from signalling one outside, as it is from Linux 6.12."""
    if why_unavailable():
        return False
    # Tried, because some kernels with backported features report a version whose scopes they refuse.
    try:
        os.close(_new_ruleset(_WRITE, _SCOPE_SIGNAL))
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.E2BIG):
            return False
        raise
    return True


def _new_ruleset(handled: int, scopes: int) -> int:
    attributes = struct.pack("QQQ", handled, 0, scopes)
    return call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)


def create_ruleset(*, writable: Iterable[str], readable: Iterable[str] | None = None) -> int:
    """Return a descriptor for `restrict`. It may be passed to another process, and the caller closes it.

    A rule follows links, and holds for the file or directory that the path names now.

    Args:
        writable: Files, and directories with all below them, that may be read and changed.
        readable: Those that may be read and executed; by default, everything.

    Raises:
        OSError: A path does not exist, or Landlock is unavailable.
    """
    handled = _WRITE if readable is None else _WRITE | _READ
    ruleset = _new_ruleset(handled, _SCOPE_SIGNAL if confines_signals() else 0)
    try:
        for path in writable:
            _allow(ruleset, path, handled & ~_MAKE_DEVICE)
        for path in readable or ():
            _allow(ruleset, path, _READ)
    except BaseException:
        os.close(ruleset)
        raise
    return ruleset


def _allow(ruleset: int, path: str, rights: int) -> None:
    fd = os.open(path, O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _OF_FILES
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)


def restrict(ruleset: int) -> None:
    """Confine this process for good. It must have one thread, since no other would be confined.

    It and its descendants can then inspect only each other, and where `confines_signals`, signal only each
    other. A set-user-id program gives them nothing, and root keeps only its powers over files and users.
    """
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # With this, `exec` cannot give capabilities back.
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: the low words, then the high
    call("capget", header, sets)
    call("capset", header, struct.pack("6I", *(word & _KEPT_CAPABILITIES for word in sets[:3]), 0, 0, 0))
    call("syscall", _RESTRICT_SELF, ruleset, 0)
