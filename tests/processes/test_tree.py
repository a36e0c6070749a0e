"""What holds for a process tree on every POSIX system."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import trio
import trio.testing

from tests.support.processes import is_alive, running_in
from tests.support.waiting import read_until, until
from trio_tools.processes import INHERITED_VARIABLES, open_launcher, open_process_tree, relay_text
from trio_tools.processes.groups import GroupLauncher
from trio_tools.testing import assert_no_leaks


@pytest.fixture(params=["native", "groups"])
def sh(request, tmp_path):
    def open_sh(script, **options):
        launcher = GroupLauncher() if request.param == "groups" else None
        return open_process_tree(["sh", "-c", script], cwd=tmp_path, launcher=launcher, **options)

    yield open_sh
    assert running_in(tmp_path) == []


async def test_streams_and_exit_code(sh):
    async with assert_no_leaks(), sh("cat; echo err >&2; exit 3", stdin=subprocess.PIPE) as tree:
        assert tree.returncode is None
        await tree.stdin.send_all(b"in\n")
        await tree.stdin.aclose()
        assert await tree.wait() == 3
        assert await tree.stdout.receive_some() == b"in\n"
        assert await tree.stderr.receive_some() == b"err\n"
    assert (tree.returncode, tree.leftovers, tree.survivors) == (3, (), ())


async def test_wait_does_not_wait_for_a_descendant_holding_the_pipes(sh):
    async with assert_no_leaks(), sh("sleep 300 & echo $!") as tree:
        assert await tree.wait() == 0
        sleeper = int(await read_until(tree.stdout, b"\n"))
        assert is_alive(sleeper)
    assert [process.pid for process in tree.leftovers] == [sleeper]
    assert tree.survivors == ()


async def test_wait_empty_waits_for_descendants_beside_other_waiters(sh):
    script = "exec 3<&0; (read x <&3) & exit 4"
    async with assert_no_leaks(), sh(script, stdin=subprocess.PIPE) as tree, trio.open_nursery() as nursery:
        nursery.start_soon(tree.wait_empty)
        assert await tree.wait() == await tree.wait() == 4
        await trio.testing.wait_all_tasks_blocked()
        assert nursery.child_tasks
        await tree.stdin.aclose()
    assert tree.leftovers == ()


async def test_term_comes_first_and_its_handler_may_finish(sh):
    script = "trap 'sleep 0.1 && echo tidied; exit 7' TERM; (echo ready; exec sleep 300) & wait"
    async with assert_no_leaks(), sh(script, grace=60) as tree:
        await read_until(tree.stdout, b"ready\n")
        await tree.end()
        assert await tree.stdout.receive_some() == b"tidied\n"
    assert tree.returncode == 7


async def test_kill_follows_after_the_whole_grace_even_when_cancelled(sh, autojump_clock):
    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with sh("trap '' TERM; echo ready; sleep 300", grace=0.1) as tree:
                await tree.stdout.receive_some()
                began = time.monotonic()
                scope.cancel()
                await tree.wait()
    assert scope.cancelled_caught
    assert time.monotonic() - began >= 0.1
    assert (tree.returncode, tree.survivors) == (-signal.SIGKILL, ())


async def test_a_child_in_another_session_is_ended(sh):
    script = "python3 -Sc 'import os, time; os.setsid(); print(flush=True); time.sleep(300)' & wait"
    async with assert_no_leaks(), sh(script) as tree:
        await read_until(tree.stdout, b"\n")
    assert len(tree.leftovers) == 1


async def test_bystanders_are_left_alone(sh):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:  # noqa: ASYNC220
        async with assert_no_leaks(), sh("cat", stdin=subprocess.PIPE) as neighbour:
            async with sh("trap '' TERM; sleep 300 & echo ready; wait", grace=0) as tree:
                await read_until(tree.stdout, b"ready\n")
            await neighbour.stdin.aclose()
            assert await neighbour.wait() == 0
    assert bystander.returncode == 0


async def test_only_listed_variables_are_inherited(sh, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    monkeypatch.setenv("TZ", "UTC")
    assert "TZ" in INHERITED_VARIABLES
    async with assert_no_leaks(), sh('echo "$API_KEY/$TZ/$MINE"', env={"MINE": "é $x"}) as tree:
        assert await read_until(tree.stdout, b"\n") == "/UTC/é $x\n".encode()


async def test_launching_needs_no_thread_token(sh):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with assert_no_leaks(), limiter, sh("exit 5") as tree:
        assert await tree.wait() == 5


async def test_groups_name_what_escaped_them(tmp_path):
    escape = "import os, time; os.fork() and os._exit(0); os.setsid(); os.fork() and os._exit(0)"
    escape += "; print(os.getpid()); time.sleep(60)"
    async with open_process_tree(["python3", "-Suc", escape], launcher=GroupLauncher()) as tree:
        escaped = int(await read_until(tree.stdout, b"\n"))
        await until(lambda: os.getsid(escaped) != psutil.Process(escaped).ppid())
    os.kill(escaped, signal.SIGKILL)
    assert [process.pid for process in tree.survivors] == [escaped]


async def test_a_failed_launch_names_its_cause_and_leaves_the_launcher_usable(tmp_path):
    (tmp_path / "plain").write_text("")
    async with assert_no_leaks(), open_launcher() as launcher:
        for command, cwd, error, name in [
            (["no-such-program"], None, FileNotFoundError, "no-such-program"),
            (["true"], tmp_path / "nowhere", FileNotFoundError, "nowhere"),
            ([tmp_path / "plain"], None, PermissionError, "plain"),
            (["true", "x" * 3_000_000], None, OSError, "too long"),
        ]:
            with pytest.raises(error, match=name):
                async with open_process_tree(command, cwd=cwd, launcher=launcher):
                    pass
        async with open_process_tree(["true"], launcher=launcher) as tree:
            assert await tree.wait() == 0


async def test_the_default_directory_is_the_current_one_not_the_launchers(tmp_path, monkeypatch):
    async with assert_no_leaks(), open_launcher() as launcher:
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            async with open_process_tree(["pwd"], launcher=launcher) as tree:
                assert (await read_until(tree.stdout, b"\n")).endswith(f"/{name}\n".encode())


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("ls -l", {}, "list of arguments"),
        ([], {}, "empty"),
        (["a\0b"], {}, "NUL"),
        (["true"], {"env": {"PORT": 80}}, "PORT must be a str"),
        (["true"], {"env": {"A=B": "c"}}, "not a valid name"),
        (["true"], {"grace": float("nan")}, "grace"),
        (["true"], {"stderr": None}, "stderr must be"),
    ],
)
async def test_bad_arguments_are_named(command, options, message):
    async with assert_no_leaks():
        with pytest.raises((TypeError, ValueError), match=message):
            async with open_process_tree(command, **options):
                pass


async def test_an_error_in_the_block_comes_out_as_itself(sh):
    async with assert_no_leaks():
        with pytest.raises(KeyError):
            async with sh("sleep 300") as tree, relay_text({tree.stdout: print}):
                raise KeyError


async def test_relay_joins_split_characters_and_keeps_the_last_bytes(sh):
    pieces = []
    script = r"printf '\303'; echo >&2; read x; printf '\251\377\303'; sleep 300 &"
    async with (
        assert_no_leaks(),
        sh(script, stdin=subprocess.PIPE) as tree,
        relay_text({tree.stdout: pieces.append}),
    ):
        await tree.stderr.receive_some()
        await trio.testing.wait_all_tasks_blocked()
        await tree.stdin.aclose()
        await tree.wait()
    assert "".join(pieces) == "é\ufffd\ufffd"


async def test_settings_that_programs_need_are_inherited_unless_they_hold_a_credential(sh, monkeypatch):
    passed = {
        "https_proxy": "http://proxy.example:3128",
        "NO_PROXY": "localhost",
        "SSL_CERT_FILE": "/etc/company.pem",
        "JAVA_HOME": "/opt/java@21",
        "XDG_CONFIG_HOME": "/config",
    }
    withheld = {
        "HTTP_PROXY": "http://me:hunter2@proxy.example",
        "all_proxy": "me:hunter2@proxy.example:1080",
        "XDG_ACTIVATION_TOKEN": "hunter2",
        "FTP_PROXY": "unset by the caller",
    }
    for name, value in {**passed, **withheld}.items():
        monkeypatch.setenv(name, value)
    async with sh("env; echo end", env={"FTP_PROXY": None}) as tree:
        lines = (await read_until(tree.stdout, b"\nend\n")).decode().splitlines()
    seen = dict(line.partition("=")[::2] for line in lines)
    assert {name: seen[name] for name in seen.keys() & {*passed, *withheld}} == passed
