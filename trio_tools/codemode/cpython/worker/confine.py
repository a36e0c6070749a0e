"""The boundary: resource limits and a seccomp allow-list."""

import ctypes
import errno
import mmap
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING, Any

assert sys.platform == "linux" or not TYPE_CHECKING

CHANNEL = 3

_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_SIZE = 8
_FUTEX_PRIVATE, _FUTEX_CLOCK_REALTIME = 128, 256
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET = 0, 1, 9
_PRIVATE_MEMORY = mmap.MAP_ANONYMOUS | mmap.MAP_PRIVATE
_SYSTEM_CLOCKS = 16  # higher ids name the CPU clocks of other processes

_ALWAYS_ALLOWED = (
    *("brk", "munmap", "mremap", "mprotect"),
    *("gettimeofday", "time", "getrandom", "getpid", "gettid", "sched_yield"),
    *("rt_sigprocmask", "rt_sigreturn", "restart_syscall", "exit", "exit_group"),
)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """Compiled once in the fork server, and applied by each worker to itself."""

    def __init__(self, seccomp: Any, memory: int) -> None:
        instructions = _compile_filter(seccomp)
        self._program = _FilterProgram(len(instructions) // _INSTRUCTION_SIZE, instructions)
        self._memory = memory
        self._server = os.getpid()
        self._prctl = ctypes.CDLL(None, use_errno=True).prctl
        self._prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)

    def apply(self) -> None:
        self._set(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self._server:
            raise OSError("the fork server has ended")
        _lower_limit(resource.RLIMIT_AS, memory_in_use()[0] + self._memory)
        # A limit of 0 does not stop a core dump that is piped to a handler; exactly 1 stops both kinds.
        _lower_limit(resource.RLIMIT_CORE, 1)
        self._set(_PR_SET_NO_NEW_PRIVS, 1)
        self._set(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(self._program))

    def _set(self, option: int, first: int, second: int = 0) -> None:
        if self._prctl(option, first, second, 0, 0) != 0:
            raise OSError(f"prctl({option}) failed: {os.strerror(ctypes.get_errno())}")


def _compile_filter(seccomp: Any) -> bytes:
    # Refusing with an error, rather than killing, turns `open()` into an exception with a line number.
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *condition: int) -> None:
        rules.add_rule(seccomp.ALLOW, name, *([seccomp.Arg(*condition)] if condition else []))

    for name in _ALWAYS_ALLOWED:
        allow(name)
    allow("recvfrom", 0, seccomp.EQ, CHANNEL)
    for descriptor in (1, 2, CHANNEL):
        allow("write", 0, seccomp.EQ, descriptor)
    # Shared memory keeps all its pages while one is mapped, so the address space would not bound it.
    allow("mmap", 3, seccomp.MASKED_EQ, _PRIVATE_MEMORY | mmap.MAP_SHARED, _PRIVATE_MEMORY)
    allow("madvise", 2, seccomp.EQ, mmap.MADV_DONTNEED)
    for name in ("clock_gettime", "clock_getres"):
        allow(name, 0, seccomp.LT, _SYSTEM_CLOCKS)
    for operation in (_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET):
        allow("futex", 1, seccomp.MASKED_EQ, 0xFFFFFFFF ^ _FUTEX_CLOCK_REALTIME, operation | _FUTEX_PRIVATE)
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb") as writer:
            rules.export_bpf(writer)
        return reader.read()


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
