from contextlib import asynccontextmanager

import pytest

from tests.support.processes import CAN_CONFINE, running_in
from trio_tools import Shell
from trio_tools.processes import commands, toolchains
from trio_tools.shell import confinement, toolset
from trio_tools.testing import assert_no_leaks, open_test_session


@pytest.fixture
def short_waits(monkeypatch):
    """Leftovers get TERM, and then KILL, almost at once. The call keeps its whole grace to report that."""
    monkeypatch.setattr(commands, "_DRAIN", 0.01)
    monkeypatch.setattr(toolset, "signal_grace", lambda budget: 0.02)


@pytest.fixture
def open_shell(tmp_path):
    """Opens a session whose shell runs in `tmp_path`, and checks that it leaves nothing behind."""

    @asynccontextmanager
    async def open_session(shell=None, tools=(), **options):
        shell = Shell(**{"cwd": tmp_path, "confine": CAN_CONFINE, **(shell or {})})
        async with assert_no_leaks(), open_test_session(shell, *tools, **options) as session:
            yield session
        assert running_in(tmp_path) == []

    return open_session


@pytest.fixture
def open_confined(tmp_path, monkeypatch):
    """`tmp_path` stands for the whole machine, so a temporary directory that holds it is not granted."""
    others = [path for path in confinement.TEMPORARY if not tmp_path.is_relative_to(path)]
    monkeypatch.setattr(confinement, "TEMPORARY", others)
    for name in ("project", "outside", "home", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/file").write_text("precious")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "MAVEN_OPTS", *toolchains.LOCATIONS):
        monkeypatch.delenv(name, raising=False)

    @asynccontextmanager
    async def open_session(cwd="project", **options):
        async with assert_no_leaks(), open_test_session(Shell(cwd=tmp_path / cwd, **options)) as session:
            yield session
        assert running_in(tmp_path / cwd) == []

    return open_session
