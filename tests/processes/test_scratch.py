import os
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from tests.support.processes import ROOT
from trio_tools.processes import open_scratch_folder
from trio_tools.testing import assert_no_leaks

CRASH = """
import os, trio
from trio_tools.processes import open_scratch_folder

async def main():
    async with open_scratch_folder():
        pass
    async with open_scratch_folder() as path:
        open(f"{path}/left", "w").close()
        os._exit(0)

trio.run(main)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def make_a_mess(folder, outside):
    (folder / "link").symlink_to(outside)
    (folder / "locked/inner").mkdir(parents=True)
    (folder / "locked/inner/file").touch()
    for name in ("locked/inner", "locked"):
        (folder / name).chmod(0)
    if sys.platform == "linux":
        (folder / os.fsdecode(b"\xff")).touch()
    level = os.open(folder, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("deeper", dir_fd=level)
        above, level = level, os.open("deeper", os.O_RDONLY, dir_fd=level)
        os.close(above)
    os.close(level)


async def test_it_is_private_and_goes_whatever_it_holds_even_when_cancelled(temporary, tmp_path):
    (tmp_path / "kept").touch()
    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with open_scratch_folder() as path:
                assert os.stat(path).st_mode & 0o777 == 0o700
                make_a_mess(Path(path), tmp_path)
                scope.cancel()
    assert os.listdir(temporary) == []
    assert (tmp_path / "kept").exists()


async def test_a_dead_hosts_folder_is_removed_and_a_live_ones_is_not(temporary):
    async with open_scratch_folder() as live:
        await trio.run_process(
            [sys.executable, "-c", CRASH], cwd=ROOT, env={**os.environ, "TMPDIR": str(temporary)}
        )
        assert len(os.listdir(temporary)) == 2
        async with open_scratch_folder():
            pass
        assert os.listdir(temporary) == [os.path.basename(live)]
