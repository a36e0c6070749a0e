import os
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from tests.support.processes import ROOT
from trio_tools.processes import links_in, open_scratch_folder, scratch_root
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
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/trio-tools"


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


@pytest.mark.slow
async def test_it_is_private_and_goes_whatever_it_holds_even_when_cancelled(root, tmp_path):
    (tmp_path / "kept").touch()
    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with open_scratch_folder() as path:
                assert os.stat(path).st_mode & 0o777 == 0o700
                make_a_mess(Path(path), tmp_path)
                scope.cancel()
    assert os.listdir(root) == []
    assert (tmp_path / "kept").exists()


async def test_a_dead_hosts_folder_is_removed_and_a_live_ones_is_not(root):
    async with open_scratch_folder() as live:
        await trio.run_process([sys.executable, "-c", CRASH], cwd=ROOT)
        assert len(os.listdir(root)) == 2
        async with open_scratch_folder():
            pass
        assert os.listdir(root) == [os.path.basename(live)]


async def test_a_link_in_its_place_leads_the_removal_nowhere(root, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/kept").touch()
    async with open_scratch_folder() as path:
        os.mkdir(f"{path}/secret")
        os.rename(path, tmp_path / "moved")
        os.symlink(tmp_path / "target", path)
    assert (os.listdir(tmp_path / "target"), os.listdir(tmp_path / "moved")) == (["kept"], [])


def test_the_root_is_in_the_home_folder_or_failing_that_the_temporary_one(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert scratch_root() == str(tmp_path / ".local/state/trio-tools")
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    assert scratch_root() == os.path.realpath(tempfile.gettempdir())
    assert not (tmp_path / "absent").exists()


async def test_a_root_that_has_served_is_made_again_but_never_given_up_for_the_temporary_one(root):
    scratch_root()
    root.rmdir()
    async with open_scratch_folder() as path:
        assert Path(path).parent == root
    root.rmdir()
    root.touch()
    with pytest.raises(FileExistsError):
        async with open_scratch_folder():
            pass


def test_every_link_on_the_way_is_found(tmp_path):
    (tmp_path / "real").mkdir()
    for name, target in {"a": "b/c", "b": "real", "real/c": "../real", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    assert set(links_in(tmp_path / "a/absent")) == {tmp_path / "a", tmp_path / "b", tmp_path / "real/c"}
    assert links_in(tmp_path / "loop") == [tmp_path / "loop"]
    assert links_in(tmp_path / "real") == []
