"""Each guard, against files, processes and listeners that the test made; and tools that must work."""

import errno
import os
import resource
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
import trio

from tests.shell.test_commands import run
from tests.shell.test_jobs import manage, start
from tests.support.processes import is_alive, needs_landlock, running_in
from tests.support.waiting import until
from trio_tools import Shell, open_runtime
from trio_tools.processes import landlock
from trio_tools.processes.supervisor import limits
from trio_tools.shell import confinement
from trio_tools.testing import assert_no_leaks, open_test_session

PYTHON = shlex.quote(sys.executable)
GIT = "git -c user.name=a -c user.email=a@example.com"

scoped_signals = pytest.mark.skipif(not landlock.confines_signals(), reason="needs Linux 6.12")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


@pytest.fixture
def open_confined(tmp_path, monkeypatch):
    """`tmp_path` stands for the whole machine, so the real temporary directory is not granted."""
    monkeypatch.setattr(confinement, "TEMPORARY", ("/dev/shm",))
    for name in ("project", "outside", "home", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/file").write_text("precious")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    @asynccontextmanager
    async def open_session(cwd="project", **options):
        async with assert_no_leaks(), open_test_session(Shell(cwd=tmp_path / cwd, **options)) as session:
            yield session
        assert running_in(tmp_path / cwd) == []

    return open_session


@pytest.fixture
def stranger():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={**os.environ, "KEY": "not yours"}) as process:
        yield process


async def test_where_the_kernel_cannot_confine_opening_refuses_and_names_the_way_out(monkeypatch):
    monkeypatch.setattr(landlock, "why_unavailable", lambda: "it is too old")
    with pytest.raises(RuntimeError, match=r"it is too old.*confine=False"):
        async with open_runtime([Shell()]):
            pass
    async with open_test_session(Shell(confine=False)) as session:
        assert (await run(session, "true")).ok


WRITES = [
    "echo x > ../outside/new",
    "echo x >> ../outside/file",
    "rm ../outside/file",
    "mv ../outside/file .",
    "mkdir ../outside/new",
    "ln -s ../outside/file link && echo x > ./link",
    "cd ../outside && touch new",
    f"{PYTHON} -c 'import os; os.truncate(\"../outside/file\", 0)'",
    "echo x > ~/.bashrc",
]


@needs_landlock
async def test_nothing_outside_can_be_written_and_the_text_says_why(open_confined, tmp_path):
    async with open_confined() as session:
        for command in WRITES:
            result = await run(session, command)
            assert result.status == "failed", command
            assert "writable=[...]" in result.text, result.text
        assert "writable=[...]" in (await run(session, "cd ../outside && touch ./new")).text
        assert "write to ../outside/file" in (await run(session, "mv ../outside/file ./new")).text
        assert "writable=[...]" in (await run(session, 'rmdir "$PWD"')).text
        assert not (await run(session, "ln ../outside/file hard")).ok
        assert not (await run(session, "mknod device c 1 3")).ok
        assert not (await run(session, "touch new", workdir="../outside")).ok
        job = await manage(session, await start(session, WRITES[0], tty=True), "wait")
        assert "a write to ../outside/new" in job.text
        assert (await run(session, "cat ../outside/file")).output == "precious"
    assert os.listdir(tmp_path / "outside") == ["file"]


@needs_landlock
async def test_what_is_granted_can_be_written(open_confined, tmp_path):
    command = "mkdir -p a/b && touch a/b/c ~/.cache/x ~/.tool/x && mv a/b $(mktemp -d) && echo x > /dev/null"
    async with open_confined(writable=["~/.tool", tmp_path / "outside/file"]) as session:
        (await run(session, f"{command} && echo changed > ../outside/file && echo x > /dev/stderr")).unwrap()
        assert not (await run(session, "touch ../outside/new")).ok


@needs_landlock
async def test_an_ordinary_refusal_is_not_blamed_on_confinement(open_confined):
    async with open_confined() as session:
        for command in ("touch script; ./script", "echo 'git@host: Permission denied (publickey).'"):
            result = await run(session, command)
            assert "Permission denied" in result.text
            assert "writable" not in result.text


async def test_an_unconfined_shell_has_the_hosts_rights(open_confined, tmp_path, stranger):
    async with open_confined(confine=False) as session:
        assert (await run(session, f"touch ../outside/new && kill -0 {stranger.pid}")).ok


@needs_landlock
async def test_other_processes_cannot_be_inspected(open_confined, stranger):
    async with open_confined() as session:
        keeper = int((await run(session, "echo $PPID")).output)
        for pid in (stranger.pid, os.getpid(), keeper):
            for file in ("environ", "mem"):
                result = await run(session, f"head -c 1 /proc/{pid}/{file} > /dev/null")
                assert "Permission denied" in result.output
                assert "cannot inspect" in result.text
                assert "confine=False" in result.text


@scoped_signals
async def test_a_command_can_signal_only_its_own_sessions_processes(tmp_path, stranger):
    async def sleeper(session):
        job = await start(session, "echo $$; exec sleep 300")
        return job, int((await manage(session, job, "wait", until="\n")).output)

    async with (
        assert_no_leaks(),
        open_runtime([Shell(cwd=tmp_path)]) as runtime,
        runtime.open_session() as mine,
        runtime.open_session() as other,
    ):
        (job, own), (_, foreign) = await sleeper(mine), await sleeper(other)
        server = psutil.Process(own).parent().ppid()
        for command in (
            f"kill {stranger.pid}",
            f"kill {foreign}",
            f"kill -0 {server}",
            f"kill -0 {os.getpid()}",
        ):
            assert "cannot signal" in (await run(mine, command)).text
        assert is_alive(foreign)
        assert stranger.poll() is None
        assert (await run(mine, f"ls /proc/{own}/fd/ && kill {own}")).ok
        assert "SIGTERM" in (await manage(mine, job, "wait")).text


@needs_landlock
async def test_killing_the_helpers_within_reach_frees_nothing(open_confined, tmp_path):
    async with open_confined() as session:
        keeper = psutil.Process(int((await run(session, "echo $PPID")).output))
        helpers = keeper.parent().children()
        assert len(helpers) == 2
        result = await run(
            session, f"setsid -f sleep 300; kill -9 {helpers[0].pid} {helpers[1].pid}; sleep 300"
        )
        assert (result.status, result.still_running) == ("failed", False)
        assert running_in(tmp_path / "project") == []
        assert (await run(session, "touch inside; ! touch ../outside/new")).ok


@needs_landlock
async def test_no_command_starts_before_the_server_can_end_it(open_confined, tmp_path):
    async with open_confined() as session:
        job = await start(session, "echo $PPID; sleep 300")
        server = psutil.Process(int((await manage(session, job, "wait", until="\n")).output)).parent()
        async with trio.open_nursery() as nursery:
            server.suspend()
            try:
                nursery.start_soon(run, session, "touch ran")
                await until(lambda: len(server.children()) == 3)
                await trio.sleep(0.3)
                assert not (tmp_path / "project/ran").exists()
            finally:
                server.resume()
        assert (tmp_path / "project/ran").exists()


@needs_landlock
async def test_a_sessions_helpers_end_with_it(tmp_path):
    async with open_runtime([Shell(cwd=tmp_path)]) as runtime:
        async with runtime.open_session() as session:
            server = psutil.Process(int((await run(session, "echo $PPID")).output)).parent()
        await until(lambda: not server.children())


@needs_landlock
async def test_a_directory_made_anew_is_writable_but_a_link_in_its_place_is_not(open_confined, tmp_path):
    (tmp_path / "tmp/project").mkdir()
    async with open_confined("tmp/project") as session:
        assert (await run(session, "cd .. && rmdir project && ln -s ../outside project")).ok
        assert not (await run(session, "touch new")).ok
    async with open_confined() as session:
        assert (await run(session, "true")).ok
        (tmp_path / "project").rmdir()
        (tmp_path / "project").mkdir()
        assert (await run(session, "touch new")).ok


@needs_landlock
async def test_without_a_network_no_socket_opens_but_a_unix_one(open_confined):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f'{PYTHON} -c "import socket; socket.create_connection({listener.getsockname()})"'
        async with open_confined() as session:
            assert (await run(session, connect)).ok
        async with open_confined(network=False) as session:
            assert "network=True" in (await run(session, connect)).text
            for kind in ("AF_INET, SOCK_DGRAM", "AF_INET6"):
                result = await run(session, f"{PYTHON} -c 'from socket import *; socket({kind})'")
                assert f"[Errno {errno.ENETDOWN}]" in result.output
            assert (await run(session, f"{PYTHON} -c 'from socket import *; socket(AF_UNIX)'")).ok


@needs_landlock
@needs("git")
async def test_git_works_in_a_repository_a_worktree_and_a_submodule(open_confined, tmp_path):
    commit = f"echo $$ >> file && git add file && {GIT} commit -qm change"
    async with open_confined() as session:
        (await run(session, f"git init -q && {commit} && git gc -q")).unwrap()
    async with open_confined(confine=False) as session:
        (await run(session, "git worktree add -q ../branch && git clone -q . ../library")).unwrap()
        (await run(session, "git -c protocol.file.allow=always submodule add -q ../library")).unwrap()
    for cwd in ("branch", "project/library"):
        async with open_confined(cwd) as session:
            (await run(session, commit)).unwrap()
            assert not (await run(session, f"touch {tmp_path}/project/new")).ok
    for target in ("outside", "project/.git/worktrees/branch", "project/.git/modules/library"):
        (tmp_path / "home/.git").write_text(f"gitdir: {tmp_path / target}\n")
        async with open_confined("home") as session:
            assert not (await run(session, f"touch {tmp_path / target}/new")).ok


WHEEL = """mkdir -p w/tiny-1.dist-info && cd w && echo 'ANSWER = 42' > tiny.py && : > tiny-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > tiny-1.dist-info/WHEEL
"""
WORK = {
    "pip": f"""{PYTHON} -m venv env && ({WHEEL} {PYTHON} -m zipfile -c ../tiny-1-py3-none-any.whl *)
        env/bin/pip install -q --no-index tiny-1-py3-none-any.whl &&
        env/bin/python -c 'import tiny; print(tiny.ANSWER)'""",
    "pytest": f"""echo 'def test(tmp_path): (tmp_path / "x").touch()' > test_it.py
        {PYTHON} -m pytest -q &&
        {PYTHON} -c 'import multiprocessing as m; print(m.Pool(1).apply(abs, [-42]))'""",
    "npm": """mkdir tiny && echo '{"name": "tiny", "version": "1.0.0"}' > tiny/package.json
        echo 'console.log(42)' > tiny/index.js
        echo '{"scripts": {"test": "node -r tiny -e 0"}}' > package.json
        export npm_config_offline=true npm_config_update_notifier=false npm_config_audit=false
        npm pack ./tiny && npm install ./tiny-1.0.0.tgz && npm test""",
    "make": """printf '#include <stdio.h>\\nint main(void) { puts("42"); }\\n' > main.c
        make main && ./main""",
}


@needs_landlock
@pytest.mark.parametrize(
    "tool",
    [
        "pip",
        "pytest",
        pytest.param("npm", marks=needs("npm")),
        pytest.param("make", marks=needs("make", "cc")),
    ],
)
async def test_everyday_tools_work(open_confined, tool):
    if tool == "pip":
        pytest.importorskip("ensurepip")
    async with open_confined() as session:
        assert (await run(session, WORK[tool])).unwrap()["output"].endswith("42\n")


@needs_landlock
async def test_a_dev_server_serves_on_loopback(open_confined):
    async with open_confined() as session:
        job = await start(session, f"echo hello > page; {PYTHON} -m http.server -b 127.0.0.1 0")
        url = (await manage(session, job, "wait", until=") ...")).output.split("(")[1].split(")")[0]
        fetch = f"import urllib.request as u; print(u.urlopen('{url}page').read())"
        assert (await run(session, f'no_proxy=* {PYTHON} -c "{fetch}"')).output == "b'hello\\n'\n"


@needs_landlock
@pytest.mark.parametrize("confine", [True, False])
async def test_a_command_has_the_hosts_present_umask_and_limits(open_confined, confine):
    limit = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with open_confined(confine=confine) as session:
        for mask, files in [(0o022, 900), (0o077, 800), (0o002, 1000)]:
            before = os.umask(mask)
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
            try:
                assert (await run(session, "umask; ulimit -n")).output == f"{mask:04o}\n{files}\n"
            finally:
                os.umask(before)
                resource.setrlimit(resource.RLIMIT_NOFILE, limit)


@needs_landlock
@needs("localedef")
async def test_a_refusal_is_recognised_on_a_german_host(open_confined, tmp_path):
    await trio.run_process(["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"], check=False)
    env = {"LOCPATH": str(tmp_path), "LC_ALL": "de_DE.UTF-8"}
    async with open_confined(env=env, confine=False) as session:
        if "Datei" not in (await run(session, "cat missing")).output:
            pytest.skip("needs German messages")
    async with open_confined(env=env) as session:
        assert "writable=[...]" in (await run(session, "touch ../outside/new")).text


@needs_landlock
async def test_a_hard_limit_that_confinement_cannot_raise_again_stops_no_command(open_confined, monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    mask, present = limits.read()
    monkeypatch.setattr(limits, "read", lambda: (mask, present))
    async with open_confined() as session:
        for limit in [(500, 500), (soft, hard)]:
            present[resource.RLIMIT_NOFILE] = limit
            assert (await run(session, "ulimit -n")).output == "500\n"
