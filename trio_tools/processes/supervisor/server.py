"""The server: forks keepers, and ends the tree of each one whose socket the host hangs up.

Signalling is done here, not in the keepers, so that one pass over /proc serves every tree that is
ending. A pass for each would be quadratic.
"""

from __future__ import annotations

import marshal
import math
import os
import resource
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from . import keeper, kernel, wire

assert sys.platform == "linux"

_LAUNCH_LAG = 0.02
_KILL_INTERVAL = 0.1  # One round nearly always does; more passes only slow the dying.
_KILL_TIMEOUT = 3.0  # What outlasts KILL this long is stuck in the kernel.
_MAX_NAMED = 20


class Tree:
    def __init__(self, keeper_pid: int, channel: socket.socket, grace: float) -> None:
        self.keeper: int | None = keeper_pid  # None once reaped: the pid is then no longer ours.
        self.channel = channel
        self.grace = grace
        self.due = math.inf
        self.terminated = False
        self.give_up_at = math.inf


class Server:
    def __init__(self, control: socket.socket, host: int | None) -> None:
        self._control = control
        self._host = host
        self._closing = False
        # With no descriptor free we could not read /proc, nor end anything.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._by_keeper: dict[int, Tree] = {}
        self._running: dict[int, Tree] = {}  # by the channel's descriptor
        self._ending: set[Tree] = set()
        self._wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        self._poll = select.epoll()
        for fd in (self._wakeup, control.fileno(), host):
            if fd is not None:
                self._poll.register(fd, select.EPOLLIN)

    def serve(self) -> None:
        while not self._closing or self._ending:
            due = min((tree.due for tree in self._ending), default=math.inf)
            for fd, _ in self._poll.poll(min(max(due - time.monotonic(), 0), 3600)):
                self._on_ready(fd)
            self._reap()
            self._advance()

    def _on_ready(self, fd: int) -> None:
        if fd == self._wakeup:
            os.read(fd, 65536)
        elif fd in self._running:
            self._begin_ending(self._running[fd])
        elif fd == self._host:
            self._close()
        elif fd == self._control.fileno() and not self._closing:
            self._accept()

    def _accept(self) -> None:
        order, fds, _, _ = socket.recv_fds(self._control, 64, 1)
        if not order:
            self._close()
        for fd in fds:
            verb, *details = marshal.loads(order[wire.HEADER.size :])
            if verb == wire.FORK:
                self._fork(socket.socket(fileno=fd), *details)
            else:
                self._adopt(socket.socket(fileno=fd), *details)

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._poll.unregister(self._control)
            if self._host is not None:
                self._poll.unregister(self._host)
            for tree in list(self._running.values()):
                self._begin_ending(tree)

    def _fork(self, channel: socket.socket, grace: float) -> None:
        server_pid = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            _notify(channel, wire.REFUSED, error.errno, error.strerror, None)
            channel.close()
            return
        if pid == 0:
            _become_keeper(channel, server_pid)
        self._adopt(channel, grace, pid)

    def _adopt(self, channel: socket.socket, grace: float, pid: int) -> None:
        self._by_keeper[pid] = self._running[channel.fileno()] = Tree(pid, channel, grace)
        self._poll.register(channel, select.EPOLLRDHUP)
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # A forker's keeper can be killed and reaped before we hear of it.
            self._on_keeper_change(pid, signal.SIGKILL)
        else:
            os.kill(pid, keeper.ADOPTED)

    def _begin_ending(self, tree: Tree) -> None:
        if self._running.pop(tree.channel.fileno(), None):
            self._poll.unregister(tree.channel)
            tree.channel.shutdown(socket.SHUT_RD)  # The keeper must exit even if the host has not hung up.
            tree.due = 0
            self._ending.add(tree)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
                if not pid:
                    return
                if pid in self._by_keeper:
                    self._on_keeper_change(pid, status)

    def _on_keeper_change(self, pid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGCONT)
            return
        tree = self._by_keeper.pop(pid)
        tree.keeper = None
        self._begin_ending(tree)
        if status == 0:  # A keeper exits only when it has no descendants.
            self._finish(tree, [])

    def _advance(self) -> None:
        now = time.monotonic()
        due = [tree for tree in self._ending if tree.due <= now]
        if due:
            snapshot = kernel.Snapshot()
            for tree in due:
                self._signal(tree, snapshot)

    def _signal(self, tree: Tree, snapshot: kernel.Snapshot) -> None:
        if tree.keeper is not None:
            members = snapshot.descendants(tree.keeper)
        else:  # Someone killed the keeper, and its tree has fallen to us.
            members = snapshot.descendants(os.getpid(), skip=set(self._by_keeper))
        if not members and tree.keeper is None:
            self._finish(tree, [])
        elif tree.terminated:
            self._kill(tree, members)
        else:
            self._terminate(tree, members)

    def _terminate(self, tree: Tree, members: list[kernel.Process]) -> None:
        _notify(tree.channel, wire.STOPPING, _describe(members))
        for process in members:
            kernel.send(process, signal.SIGTERM, signal.SIGCONT)
        # With no member found, the command may be starting this very moment: look again soon.
        tree.terminated = bool(members) or tree.due != 0
        tree.due = time.monotonic() + (tree.grace if members else _LAUNCH_LAG)

    def _kill(self, tree: Tree, members: list[kernel.Process]) -> None:
        now = time.monotonic()
        if tree.keeper is not None and tree.give_up_at < math.inf:  # The first round was not enough.
            os.kill(tree.keeper, keeper.GRACE_OVER)
        allowed = [kernel.send(process, signal.SIGKILL) for process in members]
        tree.due = now + _KILL_INTERVAL
        tree.give_up_at = min(tree.give_up_at, now + _KILL_TIMEOUT)
        if now >= tree.give_up_at or (members and not any(allowed)):
            self._abandon(tree, _describe(members))

    def _abandon(self, tree: Tree, survivors: list[tuple[int, str, str]]) -> None:
        if tree.keeper is not None:
            del self._by_keeper[tree.keeper]
            os.kill(tree.keeper, signal.SIGKILL)
            # The keeper still had a child, even if /proc hides it from us.
            survivors = survivors or [(tree.keeper, "an unseen child of the supervisor", "")]
        self._finish(tree, survivors)

    def _finish(self, tree: Tree, survivors: list[tuple[int, str, str]]) -> None:
        self._ending.remove(tree)
        _notify(tree.channel, wire.ENDED, survivors)
        tree.channel.close()


def _describe(members: list[kernel.Process]) -> list[tuple[int, str, str]]:
    alive = [process for process in members if not process.zombie]
    return [kernel.describe(process) for process in alive[:_MAX_NAMED]]


def _notify(channel: socket.socket, *message: object) -> None:
    """Messages are small enough to be sent whole, so ours and the keeper's cannot interleave."""
    with suppress(OSError):
        channel.send(wire.encode(*message), socket.MSG_DONTWAIT)


def _become_keeper(channel: socket.socket, server_pid: int) -> None:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Standard input is the control socket: replacing it leaves a range that is simple to close.
        os.dup2(channel.fileno(), 0)
        os.closerange(3, _descriptor_table_size())
        keeper.Keeper(socket.socket(fileno=0), server_pid).serve()
        os._exit(0)
    except ConnectionError:
        pass
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def _descriptor_table_size() -> int:
    # Not the rlimit, which may be a billion where closing has to be done one by one.
    with open("/proc/self/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"FDSize:"))


def main() -> None:
    host_pid = int(sys.argv[1])
    # We outlive these signals because the host may be dying of the same one. With a handler, because
    # commands would inherit SIG_IGN; for that reason, what the host ignored gets one too.
    survived = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
    ignored = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
    for number in (*survived, *ignored, signal.SIGCHLD, keeper.GRACE_OVER):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    kernel.adopt_orphans()
    kernel.set_name(b"trio-tools")  # So that a command's `killall python` does not reach us.
    # A fork of the host keeps its sockets open, so end of file alone could come late.
    host = kernel.open_pidfd(host_pid) if os.getppid() == host_pid else None
    server = Server(socket.socket(fileno=0), host)
    server.serve()
    os._exit(0)
