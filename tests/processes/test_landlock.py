import errno
import subprocess
import sys

import pytest

from tests.support.processes import needs_landlock
from trio_tools import Shell
from trio_tools.processes import landlock, open_scratch_folder
from trio_tools.testing import open_test_session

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


async def test_a_kernel_that_refuses_the_signal_scope_still_confines_files(tmp_path, monkeypatch):
    new_ruleset = landlock._new_ruleset

    def without_scopes(handled, scopes):
        if scopes:
            raise OSError(errno.EINVAL, "Invalid argument")
        return new_ruleset(handled, scopes)

    monkeypatch.setattr(landlock, "_new_ruleset", without_scopes)
    assert not landlock.confines_signals()
    async with open_test_session(Shell(cwd=tmp_path)) as session, open_scratch_folder() as private:
        result = await session.call("shell", {"command": f"touch mine && ! touch {private}/new"})
    assert result.ok, result.text
