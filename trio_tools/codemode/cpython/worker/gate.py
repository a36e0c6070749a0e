"""Bounds the threads of each worker: the kernel asks the fork server before it starts one.

RLIMIT_NPROC cannot do this. It counts all of a user's processes together, and does not apply to root.
"""

import contextlib
import errno
import os
import platform
import threading
from typing import Any, NoReturn

MAX_THREADS = 100
CLONE_THREAD = 0x10000
FLAGS_ARGUMENT = 1 if platform.machine().startswith("s390") else 0

_CONTINUE = 1  # SECCOMP_USER_NOTIF_FLAG_CONTINUE


def start_gate(seccomp: Any) -> bool:
    """Guard this thread and every process that it forks. Return whether the system allows that."""
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    is_thread = seccomp.Arg(FLAGS_ARGUMENT, seccomp.MASKED_EQ, CLONE_THREAD, CLONE_THREAD)
    loaded = threading.Event()
    # Started first, since afterwards it would need its own consent.
    threading.Thread(target=_answer, args=(seccomp, rules, loaded), daemon=True).start()
    try:
        rules.add_rule(seccomp.NOTIFY, "clone", is_thread)
        rules.load()
    except (
        OSError
    ):  # libseccomp is older than 2.5, or a container's runtime has the one listener there can be
        return False
    loaded.set()
    return True


def _answer(seccomp: Any, rules: Any, loaded: threading.Event) -> NoReturn:
    loaded.wait()
    while True:
        with contextlib.suppress(OSError):  # the thread that asked was killed or stopped meanwhile
            request = rules.receive_notify()
            if _has_room(request.pid):
                response = seccomp.NotificationResponse(id=request.id, val=0, error=0, flags=_CONTINUE)
            else:
                response = seccomp.NotificationResponse(id=request.id, val=0, error=-errno.EAGAIN, flags=0)
            rules.respond_notify(response)


def _has_room(thread: int) -> bool:
    """Each thread may have one start under way that is not yet counted, so the worst is twice the limit."""
    try:
        # The kernel gives this folder a link for each thread, read at one instant, as a listing is not.
        return os.stat(f"/proc/{thread}/task").st_nlink - 2 < MAX_THREADS
    except OSError:
        return False
