"""Real host processes that cost little: each is forked from one parent, which has imported everything."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from tests.support.processes import ROOT, is_alive
from tests.support.waiting import block_until

IMPORTED_LATE = ("jsonschema_rs", "trio_tools.codemode.cpython.engine", "trio_tools.journal.postgres")


class Hosts:
    """Runs the scenarios of `hosts.py`. Each takes a folder for its witnesses, and the journal's place."""

    def __init__(self, parent):
        self._parent = parent

    def start(self, scenario, folder, place, *arguments):
        """Return the process id, which stays this host's until `wait` or `kill`."""
        return self._ask("start", scenario, str(folder), str(place), *arguments)

    def wait(self, pid):
        block_until(lambda: not is_alive(pid))
        return self._ask("wait", pid)

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        return self._ask("wait", pid)

    @contextmanager
    def running(self, scenario, folder, place, *arguments):
        """Run a scenario until it says that it is ready, and SIGKILL it on the way out."""
        pid = self.start(scenario, folder, place, *arguments)
        try:
            ready = folder / f"ready-{pid}"
            block_until(lambda: ready.exists() or not is_alive(pid))
            ready.unlink()
            yield pid
        finally:
            status = self.kill(pid)
        assert status == -signal.SIGKILL

    def _ask(self, *request):
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        return int(self._parent.stdout.readline())


@contextmanager
def open_hosts():
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        yield Hosts(parent)


def run_host(scenario, folder, *arguments):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        trio.run(scenario, Path(folder), *arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve():
    scenarios = importlib.import_module("tests.journal.hosts")
    for module in IMPORTED_LATE:
        with suppress(ImportError):
            importlib.import_module(module)
    gc.freeze()  # or each host would copy the whole heap at its first collection
    children = set()
    try:
        for line in sys.stdin:
            request, subject, *arguments = json.loads(line)
            if request == "wait":
                children.remove(subject)
                reply = os.waitstatus_to_exitcode(os.waitpid(subject, 0)[1])
            else:
                reply = os.fork()
                if reply == 0:
                    run_host(getattr(scenarios, subject), *arguments)
                children.add(reply)
            print(reply, flush=True)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


if __name__ == "__main__":
    serve()
