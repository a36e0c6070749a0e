"""The process is the host's: a runtime that uses every feature leaves it as it found it."""

import gc
import json
import signal
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, linux_only, needs_landlock

MOMENTS = [
    "imported",
    "validating",
    "in a sync tool",
    "reading a value",
    "in an asyncio tool",
    "open",
    "parked",
    "closed",
]


@needs_landlock
@pytest.mark.parametrize(
    "library", ["asyncio", *(pytest.param(each, marks=pytest.mark.slow) for each in ("trio", "uvloop"))]
)
def test_nothing_changes(library, tmp_path):
    # In a new process, since a change that an earlier test had made would pass for the host's own.
    command = [sys.executable, "-m", "tests.guest.host", library, tmp_path]
    host = subprocess.run(command, cwd=ROOT, input="", capture_output=True, text=True, timeout=110)
    assert host.returncode == 0, host.stderr
    assert json.loads(host.stdout) == {moment: {} for moment in MOMENTS}


@linux_only
def test_the_snapshot_sees_changes(monkeypatch):
    from tests.guest import snapshot

    def take():
        return {**snapshot.settings(), **snapshot.code(["subprocess"])}

    before = take()
    monkeypatch.setattr(subprocess.Popen, "poll", lambda self: None)
    monkeypatch.setenv("TRIO_TOOLS_TEST", "1")
    handler = signal.signal(signal.SIGURG, print)
    gc.disable()
    try:
        changed = set(snapshot.differences(before, take()))
    finally:
        gc.enable()
        signal.signal(signal.SIGURG, handler)
    expected = {"subprocess.Popen methods", "variable TRIO_TOOLS_TEST", "collector", "SigCgt"}
    assert changed == {*expected, f"handler of signal {signal.SIGURG:d}"}
