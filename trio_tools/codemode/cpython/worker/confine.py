"""The boundary: resource limits, a seccomp allow-list and, if there are files, Landlock."""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import stat
import sys
from typing import Any, NamedTuple

from .gate import CLONE_THREAD, FLAGS_ARGUMENT, start_gate

assert sys.platform == "linux"

CHANNEL = 3
MAX_OPEN_FILES = 256

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_SIZE = 8
_FUTEX_WAIT = 0
_FUTEX_WAKE = 1
_FUTEX_WAIT_BITSET = 9
_FUTEX_PRIVATE = 128
_FUTEX_CLOCK_REALTIME = 256
_PRIVATE_MEMORY = mmap.MAP_ANONYMOUS | mmap.MAP_PRIVATE
_WORD = 2**64 - 1
_INT = 2**32 - 1
_FUTEX_OPERATION = _INT ^ _FUTEX_CLOCK_REALTIME
_A_SYSTEM_CLOCK = (0, _WORD ^ 15, 0)  # ids past 15 name the CPU clocks of other processes
# VM, FS, FILES and SIGHAND. A thread with descriptors of its own would get round the limit on open files.
_CLONE_SHARING = 0x100 | 0x200 | 0x400 | 0x800
# SYSVSEM, SETTLS, PARENT_SETTID, CHILD_CLEARTID and DETACHED, which C libraries add.
_CLONE_OPTIONS = 0x40000 | 0x80000 | 0x100000 | 0x200000 | 0x400000

_ALWAYS_ALLOWED = (
    *("brk", "munmap", "mremap", "mprotect"),
    *("gettimeofday", "time", "getrandom", "getpid", "gettid", "sched_yield"),
    *("rt_sigprocmask", "rt_sigreturn", "restart_syscall", "exit", "exit_group"),
)
# Landlock decides which files these reach. It does not govern modes, owners, times or extended attributes,
# so no call changes those. Nor does any make a link, a pipe or a device, which could mislead the host.
_ALLOWED_WITH_FILES = (
    *("read", "readv", "pread64", "write", "writev", "pwrite64", "lseek", "_llseek", "close", "dup", "flock"),
    *("fsync", "fdatasync", "msync", "truncate", "ftruncate", "truncate64", "ftruncate64"),
    *("stat", "lstat", "fstat", "newfstatat", "statx", "stat64", "lstat64", "fstat64", "fstatat64"),
    *("access", "faccessat", "faccessat2", "readlink", "readlinkat"),
    *("getdents64", "getcwd", "chdir", "fchdir"),
    *("rename", "renameat", "unlink", "unlinkat", "rmdir", "getuid", "geteuid", "getgid", "getegid"),
)
# The C library registers each thread with rseq. Polars runs its threads from an event loop.
_ALLOWED_WITH_THREADS = ("rseq", "eventfd2", "epoll_create1", "epoll_ctl", "epoll_wait", "epoll_pwait")
# Not those that set an owner or a lease, which would send signals.
_FILE_CONTROLS = (
    *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL),
    *(fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW),
)
_SPECIAL_MODES = stat.S_ISUID | stat.S_ISGID

_prctl = ctypes.CDLL(None, use_errno=True).prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


class Files(NamedTuple):
    landlock: Any
    readable: list[str]
    max_size: int


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class _Rules:
    """A seccomp allow-list."""

    def __init__(self, seccomp: Any) -> None:
        self._seccomp = seccomp
        # Refusing with an error, rather than killing, turns `open()` into an exception with a line number.
        self._filter = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(self, name: str, *conditions: tuple[int, int, int]) -> None:
        """Each condition is the number of an argument, a mask, and what the mask must leave of it."""
        seccomp = self._seccomp
        masked = [seccomp.Arg(number, seccomp.MASKED_EQ, mask, value) for number, mask, value in conditions]
        self._filter.add_rule(seccomp.ALLOW, name, *masked)

    def refuse(self, name: str, error: int) -> None:
        self._filter.add_rule(self._seccomp.ERRNO(error), name)

    def compile(self) -> _FilterProgram:
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as reader:
            with open(write_end, "wb") as writer:
                self._filter.export_bpf(writer)
            instructions = reader.read()
        return _FilterProgram(len(instructions) // _INSTRUCTION_SIZE, instructions)


class Confinement:
    """Compiled once in the fork server, and applied by each worker to itself."""

    def __init__(self, seccomp: Any, memory: int, files: Files | None) -> None:
        self._seccomp = seccomp
        self._memory = memory
        self._files = files
        self._rules = _Rules(seccomp)
        _allow_computing(self._rules)
        if files is not None:
            _allow_files(self._rules)
        self._program = self._rules.compile()

    def allow_threads(self) -> None:
        """Call this after loading the packages: one that starts a thread on import would wait on the gate."""
        if start_gate(self._seccomp):
            _allow_threads(self._rules)
            self._program = self._rules.compile()

    def apply(self, read_only: list[str]) -> None:
        """With files, the working directory becomes the workspace."""
        _lower_limit(resource.RLIMIT_AS, memory_in_use()[0] + self._memory)
        # A limit of 0 does not stop a core dump that is piped to a handler; exactly 1 stops both kinds.
        _lower_limit(resource.RLIMIT_CORE, 1)
        if self._files is not None:
            if len(os.listdir("/proc/self/task")) > 1:
                raise OSError("a package starts a thread after a fork, and that thread would be left free")
            landlock, readable, max_size = self._files
            ruleset = landlock.create_ruleset(writable=[".", os.devnull], readable=readable + read_only)
            landlock.restrict(ruleset)
            os.close(ruleset)
            _lower_limit(resource.RLIMIT_FSIZE, max_size)
            _lower_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        _set(_PR_SET_NO_NEW_PRIVS, 1)
        _set(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(self._program))


def die_with(server: int) -> None:
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server:
        os._exit(1)


def _set(option: int, first: int, second: int = 0) -> None:
    if _prctl(option, first, second, 0, 0) != 0:
        raise OSError(f"prctl({option}) failed: {os.strerror(ctypes.get_errno())}")


def _allow_computing(rules: _Rules) -> None:
    for name in _ALWAYS_ALLOWED:
        rules.allow(name)
    rules.allow("recvfrom", (0, _WORD, CHANNEL))
    for descriptor in (1, 2, CHANNEL):
        rules.allow("write", (0, _WORD, descriptor))
    # Shared memory keeps all its pages while one is mapped, so the address space would not bound it.
    rules.allow("mmap", (3, _PRIVATE_MEMORY | mmap.MAP_SHARED, _PRIVATE_MEMORY))
    rules.allow("madvise", (2, _WORD, mmap.MADV_DONTNEED))
    for name in ("clock_gettime", "clock_getres"):
        rules.allow(name, _A_SYSTEM_CLOCK)
    for operation in (_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET):
        rules.allow("futex", (1, _FUTEX_OPERATION, operation | _FUTEX_PRIVATE))


def _allow_files(rules: _Rules) -> None:
    for name in _ALLOWED_WITH_FILES:
        rules.allow(name)
    for name, flags in (("open", 1), ("openat", 2)):
        # Landlock lets any open through that asks neither to read nor to write: O_PATH, or the fourth mode.
        for access in (os.O_RDONLY, os.O_WRONLY, os.O_RDWR):
            rules.allow(name, (flags, os.O_PATH | os.O_ACCMODE, access), (flags + 1, _SPECIAL_MODES, 0))
    for name, mode in (("mkdir", 1), ("mkdirat", 2)):
        rules.allow(name, (mode, stat.S_IRWXU, stat.S_IRWXU))  # the host must be able to look inside
    for name in ("fcntl", "fcntl64"):
        for command in _FILE_CONTROLS:
            rules.allow(name, (1, _INT, command))
    rules.allow("nanosleep")  # SQLite sleeps while another process has its file locked
    rules.allow("clock_nanosleep", _A_SYSTEM_CLOCK)
    rules.allow("umask", (0, stat.S_IRWXU, 0))
    rules.allow("renameat2", (4, _INT, 0))
    rules.allow("mmap", (3, mmap.MAP_ANONYMOUS, 0))
    rules.refuse("ioctl", errno.ENOTTY)  # which callers take as a cue to do without


def _allow_threads(rules: _Rules) -> None:
    for name in _ALLOWED_WITH_THREADS:
        rules.allow(name)
    rules.allow("clone", (FLAGS_ARGUMENT, _WORD ^ _CLONE_OPTIONS, _CLONE_SHARING | CLONE_THREAD))
    rules.refuse("clone3", errno.ENOSYS)  # a filter cannot read its flags; the C library falls back on clone
    for name in ("select", "pselect6"):
        rules.allow(name, (0, _WORD, 0))  # with no descriptors, which is how Python 3.10 sleeps
    rules.allow("madvise", (2, _WORD, mmap.MADV_WILLNEED))  # pyarrow fails if it may not read ahead
    for operation in (_FUTEX_WAIT, _FUTEX_WAIT_BITSET):
        rules.allow("futex", (1, _FUTEX_OPERATION, operation))  # joining a thread is no private wait


def memory_in_use() -> tuple[int, int]:
    """Return this process's address space and its resident memory, in bytes."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        mapped, resident = file.read(100).split()[:2]
    return int(mapped) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE


def _lower_limit(which: int, value: int) -> None:
    _, ceiling = resource.getrlimit(which)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(which, (value, value))
