"""What a program cannot do, tried only on files, listeners and processes that each test makes."""

import mmap
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.codemode.harness import open_programs, run_in, run_once, value_of, worker_of
from trio_tools.codemode import CodeMode
from trio_tools.runtime import open_runtime

ATTEMPT = """
import ctypes, errno, os, pathlib, resource, signal, socket, subprocess
libc = ctypes.CDLL(None, use_errno=True)
def c(function, *args):
    if getattr(libc, function)(*args) == -1:
        raise OSError(ctypes.get_errno(), function)
def outcome(attempt):
    try:
        eval(attempt)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "allowed"
"""


async def assert_all_refused(attempts, **variables):
    assignments = "".join(f"{name} = {value!r}\n" for name, value in variables.items())
    outcomes = value_of(await run_once(f"{ATTEMPT}{assignments}{{a: outcome(a) for a in {attempts!r}}}"))
    assert outcomes == dict.fromkeys(attempts, "EPERM")


async def test_no_file_can_be_read_written_or_learnt_of(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    attempts = [
        *("open(secret)", "open(secret, 'a')", "open(absent, 'w')", "os.stat(secret)", "os.stat(absent)"),
        *("os.listdir(folder)", "os.chdir(folder)", "os.unlink(secret)", "os.rename(secret, absent)"),
        *("os.truncate(secret, 0)", "os.chmod(secret, 0)", "os.mkdir(absent)", "os.readlink(secret)"),
        *("os.symlink(secret, absent)", "os.statvfs(folder)", "os.listxattr(secret)"),
        *(
            "c('open', secret.encode(), 0)",
            "c('access', secret.encode(), 0)",
            "c('creat', absent.encode(), 0)",
        ),
    ]
    await assert_all_refused(
        attempts, secret=str(secret), absent=str(tmp_path / "absent"), folder=str(tmp_path)
    )
    assert (os.listdir(tmp_path), secret.read_text()) == (["secret"], "hidden")


async def test_the_host_supplies_no_file_by_path(tmp_path, monkeypatch):
    (tmp_path / "private_module.py").write_text("x = 1")
    (tmp_path / "zone").write_bytes(b"TZif")
    monkeypatch.syspath_prepend(tmp_path)
    climb = "../" * 12 + str(tmp_path).lstrip("/")
    requests = [
        *(
            ("module", name)
            for name in ("private_module", "trio", "site-packages.pip", f"json.{climb}.private_module")
        ),
        *(
            ("zone", name)
            for name in (str(tmp_path / "zone"), f"{climb}/zone", f"UTC/{climb}/zone", "tzdata.zi")
        ),
    ]
    asked = [*requests, ("zone", "UTC")]
    program = f"import sys\n[bool(sys.meta_path[-1]._ask(*each)) for each in {asked}]"
    assert value_of(await run_once(program)) == [False] * len(requests) + [True]


async def test_nothing_can_be_connected_to():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            *("socket.socket().connect(address)", "socket.socket(socket.AF_UNIX)", "socket.socketpair()"),
            *("c('socket', 2, 1, 0)", "c('sendto', 3, b'x', 1, 0, None, 0)"),
        ]
        await assert_all_refused(attempts, address=listener.getsockname())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_no_process_can_be_started_signalled_or_watched(tmp_path):
    touch = [sys.executable, "-c", f"open({str(tmp_path / 'marker')!r}, 'w')"]
    attempts = [
        *("os.fork() or os._exit(0)", "c('fork')", "subprocess.run(touch)", "os.execv(touch[0], touch)"),
        *("os.posix_spawn(touch[0], touch, {})", "os.kill(pid, signal.SIGTERM)", "os.kill(pid, 0)"),
        *(
            "c('ptrace', 16, pid, 0, 0)",
            "c('syscall', PIDFD_OPEN, pid, 0)",
            "os.getpriority(os.PRIO_PROCESS, pid)",
            "os.getpgid(pid)",
        ),
        "resource.prlimit(pid, resource.RLIMIT_AS)",
        "c('clock_gettime', (~pid << 3) | 2, ctypes.create_string_buffer(16))",
    ]
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:  # noqa: ASYNC220
        await assert_all_refused(attempts, touch=touch, pid=bystander.pid, PIDFD_OPEN=434)
        bystander.communicate(b"\n")
    assert (bystander.returncode, os.listdir(tmp_path)) == (0, [])


async def test_it_gets_no_shared_memory_which_its_limit_would_not_bound():
    flags = (mmap.MAP_SHARED, mmap.MAP_SHARED | mmap.MAP_PRIVATE)
    await assert_all_refused([f"__import__('mmap').mmap(-1, 4096, {each})" for each in flags])
    assert value_of(await run_once("import mmap\nlen(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE))")) == 4096


async def test_its_own_limits_cannot_be_lifted():
    lift_memory = "c('setrlimit', resource.RLIMIT_AS, (ctypes.c_long * 2)(-1, -1))"
    await assert_all_refused(
        [lift_memory, "c('prctl', 1, 0, 0, 0, 0)", "os.close(3)", "os.dup(3)", "os.pipe()"]
    )


async def test_a_worker_holds_nothing_of_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "swordfish")
    with (tmp_path / "inheritable").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        async with open_programs(keep_state=True) as run:
            worker = await worker_of(run)
            assert value_of(await run("list(os.environ)")) == ["TZ"]
            assert "HOST_SECRET" not in worker.environ()  # what the process was started with
            assert sorted(os.listdir(f"/proc/{worker.pid}/fd")) == ["1", "2", "3"]
            assert value_of(await run("import sys\n[m for m in sys.modules if m.startswith('trio')]")) == []


def memory_holds(pid, needle):
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for span in [line.split()[0] for line in maps if line.split()[1].startswith("rw")]:
            start, end = (int(address, 16) for address in span.split("-"))
            memory.seek(start)
            if needle in memory.read(end - start):
                return True
    return False


async def test_no_trace_of_one_session_is_in_the_memory_of_another():
    secret = os.urandom(16).hex()
    async with (
        open_runtime([CodeMode(keep_state=True)]) as runtime,
        runtime.open_session() as first,
        runtime.open_session() as second,
    ):
        await run_in(first, f"secret = {secret!r}\nprint(secret)")
        workers = [await worker_of(lambda code, each=each: run_in(each, code)) for each in (first, second)]
        processes: list[psutil.Process] = [*workers, workers[0].parent()]
        assert [memory_holds(each.pid, secret.encode()) for each in processes] == [True, False, False]


FORGE = "import os, struct\ndef send(kind, body): os.write(3, struct.pack('!cQ', kind, len(body)) + body)\n"


async def test_a_worker_that_breaks_the_protocol_harms_only_itself():
    call = b'[7,"tools.slow",[],{},1]'
    forgeries = [
        "os.write(3, b'junk' * 100)",
        "os.write(3, struct.pack('!cQ', b'S', 2**60))",
        "send(b'S', b'[1,2,3]')",
        "send(b'R', b'null')",
        "send(b'S', b'[[],[],NaN,null,[]]')",
        "send(b'S', b'[[],[],null,null,[]]')",
        f"send(b'S', b'[[%b,%b],[],null,null,[]]' % ({call}, {call}))",
    ]
    async with open_programs() as run:
        for forgery in forgeries:
            result = await run(f"{FORGE}{forgery}\nwhile True: pass")
            assert (result.error.kind, "protocol" in result.error.message) == ("worker_crash", True), forgery
        assert value_of(await run("1")) == 1


@pytest.mark.parametrize(
    "flood",
    ["send(b'S', b'[[],[],0,null,[]]')", """send(b'N', b'["module","typing"]')""", "os.write(3, b'')"],
)
async def test_a_flood_of_frames_is_held_to_the_compute_limit(flood):
    result = await run_once(f"{FORGE}while True: {flood}", compute_time=0.3)
    assert result.error.kind == "compute_limit"
