import subprocess
import sys

import pytest

from tests.support.processes import needs_landlock
from trio_tools.processes import landlock

pytestmark = needs_landlock

HELPER = """
import os, runpy, sys
landlock = runpy.run_path(sys.argv[1])
assert "trio" not in sys.modules
landlock["restrict"](landlock["create_ruleset"](writable=["own"], readable=["shared", "single"]))
for path in ("own/file", "shared/file", "single", "other/file"):
    for mode in "ra":
        try:
            open(path, mode + "b").close()
            print(path, mode)
        except PermissionError:
            pass
"""


def test_a_helper_loads_it_alone_and_keeps_only_what_was_granted(tmp_path):
    for path in ("own/file", "shared/file", "single", "other/file"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    command = [sys.executable, "-S", "-c", HELPER, landlock.__file__]
    allowed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert allowed == ["own/file r", "own/file a", "shared/file r", "single r"]


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        landlock.create_ruleset(writable=[str(tmp_path / "absent")])
