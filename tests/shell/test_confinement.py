"""Each guard, against files, processes and listeners that the test made; and tools that must work."""

import errno
import os
import resource
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import trio

from tests.shell.test_commands import run
from tests.shell.test_jobs import manage, start
from tests.shell.test_output import named_file
from tests.support.processes import is_alive, needs_landlock, running_in
from tests.support.waiting import until
from trio_tools import Shell, open_runtime
from trio_tools.processes import landlock, open_scratch_folder
from trio_tools.processes.supervisor import limits
from trio_tools.testing import assert_no_leaks, open_test_session

PYTHON = shlex.quote(sys.executable)
GIT = "git -c user.name=a -c user.email=a@example.com"

scoped_signals = pytest.mark.skipif(not landlock.confines_signals(), reason="needs Linux 6.12")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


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
    async with open_confined(writable=["~/.tool/", tmp_path / "outside/file"]) as session:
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
async def test_killing_the_helpers_within_reach_frees_nothing(open_confined, tmp_path, short_waits):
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
                await trio.sleep(0.15)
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
@pytest.mark.slow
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


@needs_landlock
async def test_a_command_cannot_change_any_sessions_output_or_scratch_folder(open_confined, tmp_path):
    async with (
        open_runtime([Shell(cwd=tmp_path / "project")]) as runtime,
        runtime.open_session() as session,
        runtime.open_session() as other,
        open_scratch_folder() as scratch,
    ):
        output = named_file(await run(other, "seq 9000"))
        for command in (
            f"echo forged > {output}",
            f"rm -r {output.parent}",
            f"touch {scratch}/new",
            f"rmdir {scratch}",
            f"mv {os.path.dirname(scratch)} moved",
        ):
            assert "Permission denied" in (await run(session, command)).output, command
        assert output.read_text().startswith("1\n2\n")


@needs_landlock
async def test_opening_warns_if_commands_can_write_the_scratch_folders(open_confined, caplog):
    async with open_confined():
        assert not caplog.text
    async with open_confined("home"):
        assert "XDG_STATE_HOME" in caplog.text


@needs_landlock
async def test_a_link_that_a_command_left_does_not_widen_the_next_shell(open_confined, tmp_path):
    (tmp_path / "tmp/project").mkdir()
    (tmp_path / "outside/HEAD").touch()
    options = {"writable": [f"{tmp_path}/project/out/"], "env": {"PIP_CACHE_DIR": f"{tmp_path}/tmp/pip"}}
    async with open_confined(**options) as session:
        for path in ("out", "../tmp/project", "../tmp/pip", "~/.cache/pip", ".git"):
            (await run(session, f"rm -rf {path} && ln -s {tmp_path}/outside {path}")).unwrap()
    for swapped in (options, {"cwd": "tmp/project"}):
        with pytest.raises(RuntimeError, match=r"will not follow the link .*outside, name that"):
            async with open_confined(**swapped):
                pass
    for env in (options["env"], {}):
        async with open_confined(env=env) as session:
            assert not (await run(session, "touch ../outside/new")).ok


@needs_landlock
async def test_links_that_no_command_could_have_made_or_that_add_nothing_are_followed(
    open_confined, tmp_path
):
    (tmp_path / "home/data").symlink_to(tmp_path / "outside")
    (tmp_path / "tmp/real").mkdir()
    (tmp_path / "tmp/link").symlink_to("real")
    async with open_confined("tmp/link", writable=["~/data"]) as session:
        assert (await run(session, "touch new ~/data/new")).ok


@pytest.mark.parametrize("confine", [pytest.param(True, marks=needs_landlock), False])
async def test_no_command_starts_where_a_link_in_place_of_its_directory_leads(
    open_confined, tmp_path, confine
):
    (tmp_path / "tmp/project").mkdir()
    async with open_confined("tmp/project", confine=confine) as session:
        (await run(session, "cd .. && rmdir project && ln -s ../outside project")).unwrap()
        result = await run(session, "ls")
        assert (result.output, "is gone" in result.text) == ("", True)
        assert (await run(session, "ls", workdir=".")).error.kind == "invalid_input"


@needs_landlock
async def test_the_tools_say_what_the_model_could_write(open_confined, tmp_path):
    paths = [tmp_path / name for name in ("project/a/b", "tmp/j.db", "outside/file", "outside/j.db")]
    for confine, expected in [(True, [True, True, True, False]), (False, [True] * 4)]:
        async with Shell(cwd=tmp_path / "project", confine=confine, writable=[paths[2]]) as tools:
            assert [list(map(tool.can_write, paths)) for tool in tools] == [expected, expected]


@needs_landlock
async def test_a_missing_path_is_not_made_and_is_writable_once_it_exists(open_confined, tmp_path):
    async with open_confined(writable=["~/.gitconfig"]) as session:
        assert "must first create" in (await run(session, "echo >> ~/.gitconfig")).text
        assert not (tmp_path / "home/.gitconfig").exists()
        (tmp_path / "home/.gitconfig").touch()
        assert (await run(session, "echo >> ~/.gitconfig")).ok


@needs_landlock
async def test_a_refusal_is_recognised_in_each_languages_words(open_confined):
    async with open_confined() as session:
        for line in (
            "Permission denied (os error 13)",
            "java.io.FileNotFoundException: /opt/x (Permission denied)",
            "java.nio.file.AccessDeniedException: /opt/x",
            "go: mkdir /opt/x: permission denied",
        ):
            assert "writable=[...]" in (await run(session, f"echo '{line}'")).text, line


@needs_landlock
async def test_of_a_long_line_only_the_text_near_a_refusal_is_searched(open_confined):
    blob = "ab" * 5000
    async with open_confined() as session:
        result = await run(session, f"echo {blob} /opt/near: Permission denied {blob} /opt/far")
    assert "a write to /opt/near" in result.text


@needs_landlock
@needs("git")
async def test_git_works_from_any_folder_of_a_repository(open_confined, tmp_path):
    commit = f"echo $$ >> file && git add file && {GIT} commit -qm change"
    async with open_confined(confine=False) as session:
        (await run(session, f"git init -q && {commit} && git worktree add -q ../branch")).unwrap()
        (await run(session, "git init -q ~ && mkdir -p {.,../branch,~}/apps/web")).unwrap()
    for top in ("project", "branch"):
        async with open_confined(f"{top}/apps/web") as session:
            (await run(session, commit)).unwrap()
            assert not (await run(session, "touch ../new")).ok
    for env in ({}, {"HOME": str(tmp_path / "tmp")}):
        async with open_confined("home/apps/web", env=env) as session:
            assert "Permission denied" in (await run(session, "touch ../../.git/hooks/new")).output


@needs("git", "ssh-keygen")
async def test_signing_without_the_ssh_agent_names_the_setting(open_confined, tmp_path, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    key = "ssh-keygen -q -t ed25519 -N '' -f key && rm key && git init -q"
    sign = f"{GIT} -c gpg.format=ssh -c user.signingkey=key.pub commit -S --allow-empty -m signed"
    async with open_confined(confine=False) as session:
        assert "SSH_AUTH_SOCK in env=" in (await run(session, f"{key} && {sign}")).text
        assert (await run(session, "echo $SSH_AUTH_SOCK")).output == "\n"
    async with open_confined(confine=False, env={"SSH_AUTH_SOCK": str(tmp_path / "agent")}) as session:
        assert "env=" not in (await run(session, sign)).text
