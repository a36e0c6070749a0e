"""What a library could change in its host's process. It needs Linux, and imports nothing of trio_tools."""

import asyncio
import ctypes
import decimal
import gc
import locale
import logging
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import BuiltinMethodType, FunctionType, ModuleType

import psutil

PR_GET_DUMPABLE, PR_GET_CHILD_SUBREAPER = 3, 37
GLIBCS_OWN_SIGNALS = 0b11 << 31  # it takes 32 and 33 when the first thread starts


def settings():
    """What must stay the same at every moment, whichever thread looks."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    subreaper = ctypes.c_int()
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
    return {
        **{f"handler of signal {each:d}": signal.getsignal(each) for each in signal.valid_signals()},
        **{name: int(status[name], 16) & ~GLIBCS_OWN_SIGNALS for name in ("SigIgn", "SigCgt")},
        **{name: status.get(name) for name in ("Name", "Umask", "NoNewPrivs", "Seccomp", "Cpus_allowed")},
        **{f"limit {number}": resource.getrlimit(number) for number in range(16)},
        **{f"variable {name}": value for name, value in os.environ.items()},
        "timers": [signal.getitimer(each) for each in (signal.ITIMER_REAL, signal.ITIMER_PROF)],
        "directory": os.getcwd(),
        "group and session": (os.getpgrp(), os.getsid(0)),
        "priority": os.getpriority(os.PRIO_PROCESS, os.getpid()),
        "subreaper": subreaper.value,
        "dumpable": prctl(PR_GET_DUMPABLE, 0, 0, 0, 0),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
        "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.get_int_max_str_digits()),
        "tracing": (threading.gettrace(), threading.getprofile()),
        "streams": (sys.stdin, sys.stdout, sys.stderr, [os.get_blocking(each) for each in range(3)]),
        "import system": (list(sys.path), list(sys.meta_path), list(sys.path_hooks)),
        "warning filters": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "locale": locale.setlocale(locale.LC_ALL),
        "decimals": repr(decimal.DefaultContext),
        "socket timeout": socket.getdefaulttimeout(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "random state": hash(random.getstate()),
    }


def code(modules):
    """These modules, their functions and classes, and the methods of those, such as `Popen.wait`."""
    found, methods = {}, {}
    for name in modules:
        module = found[name] = sys.modules.get(name)
        for attribute, value in list(vars(module).items()) if isinstance(module, ModuleType) else ():
            if callable(value):
                found[f"{name}.{attribute}"] = value
            if isinstance(value, type):
                if id(value) not in methods:  # many modules import the same class
                    members = list(vars(value).items())
                    methods[id(value)] = {key: each for key, each in members if type(each) is FunctionType}
                found[f"{name}.{attribute} methods"] = methods[id(value)]
    return found


def of_loop(loop):
    shadows = {name: each for name, each in vars(loop).items() if hasattr(type(loop), name)}
    methods = [each for task in asyncio.all_tasks(loop) for each in (task.cancel, task.add_done_callback)]
    task_shadows = [each for each in methods if not isinstance(each, BuiltinMethodType)]
    return {
        "loop": (type(loop), loop.get_task_factory(), loop.get_exception_handler(), loop.get_debug()),
        "replaced methods": (shadows, task_shadows),
    }


def holdings():
    """What a runtime may take while it is open. Trio keeps its idle worker threads for ten seconds."""
    descriptors = []
    for each in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # that of this very listing
            descriptors.append(os.readlink(each))
    threads = [each.name for each in threading.enumerate() if not each.name.startswith("Trio thread")]
    return {
        "threads": sorted(threads),
        "children": psutil.Process().children(recursive=True),
        "descriptors": sorted(descriptors),
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
    }


def differences(before, after):
    def is_same(old, new):
        return old is new or old == new

    names = sorted(before.keys() | after.keys())
    pairs = {name: (before.get(name), after.get(name)) for name in names}
    return {name: f"{old!r} became {new!r}" for name, (old, new) in pairs.items() if not is_same(old, new)}
