"""What a program cannot do, tried only on files, listeners and processes that each test makes."""

import mmap
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.codemode.harness import needs_landlock, open_programs, run_in, run_once, value_of, worker_of
from trio_tools import open_runtime
from trio_tools.codemode import CodeMode

ATTEMPT = """
import _thread, ctypes, errno, os, pathlib, queue, resource, signal, socket, subprocess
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
def outcome_in_thread(attempt):
    found = queue.SimpleQueue()
    _thread.start_new_thread(lambda: found.put(outcome(attempt)), ())
    return found.get(timeout=20)
"""
WITH_THREADS = {"packages": ["json"]}  # any package will do

# What a program cannot do must not depend on what else it has. With threads, a thread makes the attempts.
every_way = pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="bare"),
        pytest.param({"workspace": True}, id="files", marks=needs_landlock),
        pytest.param(WITH_THREADS, id="thread", marks=needs_landlock),
    ],
)
with_files = pytest.mark.parametrize("options", [{}, WITH_THREADS], ids=["files", "thread"])


def assert_all_refused(run, attempts, options, errors=("EPERM",), **variables):
    assignments = "".join(f"{name} = {value!r}\n" for name, value in variables.items())
    outcome = "outcome_in_thread" if "packages" in options else "outcome"
    program = f"{ATTEMPT}{assignments}{{a: {outcome}(a) for a in {attempts!r}}}"
    outcomes = value_of(run(program, **options))
    assert {attempt: outcome for attempt, outcome in outcomes.items() if outcome not in errors} == {}
    assert list(outcomes) == attempts


def test_no_file_can_be_read_written_or_learnt_of(run_shared, tmp_path):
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
    assert_all_refused(
        run_shared, attempts, {}, secret=str(secret), absent=str(tmp_path / "absent"), folder=str(tmp_path)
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


@every_way
def test_nothing_can_be_connected_to(run_shared, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            *("socket.socket().connect(address)", "socket.socket(socket.AF_UNIX)", "socket.socketpair()"),
            *("c('socket', 2, 1, 0)", "c('sendto', 3, b'x', 1, 0, None, 0)"),
        ]
        assert_all_refused(run_shared, attempts, options, address=listener.getsockname())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@every_way
def test_no_process_can_be_started_signalled_or_watched(run_shared, tmp_path, options):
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
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        assert_all_refused(run_shared, attempts, options, touch=touch, pid=bystander.pid, PIDFD_OPEN=434)
        bystander.communicate(b"\n")
    assert (bystander.returncode, os.listdir(tmp_path)) == (0, [])


@every_way
def test_it_gets_no_shared_memory_which_its_limit_would_not_bound(run_shared, options):
    flags = (mmap.MAP_SHARED, mmap.MAP_SHARED | mmap.MAP_PRIVATE)
    assert_all_refused(run_shared, [f"__import__('mmap').mmap(-1, 4096, {each})" for each in flags], options)
    assert value_of(run_shared("import mmap\nlen(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE))")) == 4096


@every_way
def test_its_own_limits_cannot_be_lifted(run_shared, options):
    lift_memory = "c('setrlimit', resource.RLIMIT_AS, (ctypes.c_long * 2)(-1, -1))"
    attempts = [lift_memory, "c('prctl', 1, 0, 0, 0, 0)", "os.pipe()"]
    assert_all_refused(run_shared, attempts if options else [*attempts, "os.close(3)", "os.dup(3)"], options)


def clone(flags):
    """If this were allowed, the child would exit at once."""
    return f"c('clone', libc._exit, ctypes.byref(ctypes.create_string_buffer(2**16), 2**15), {flags}, None)"


A_THREAD = 0x10F00  # CLONE_VM, FS, FILES, SIGHAND and THREAD


@pytest.mark.parametrize("options", [{}, pytest.param({"workspace": True}, marks=needs_landlock)])
def test_without_packages_there_are_no_threads(run_shared, options):
    attempts = [clone(A_THREAD), "c('eventfd', 0, 0)", "c('epoll_create1', 0)", "c('syscall', 435, None, 0)"]
    assert_all_refused(run_shared, attempts, options)


@needs_landlock
def test_with_packages_clone_makes_nothing_but_a_plain_thread(run_shared):
    process, shares_memory, own_files, new_network = 17, 0x100, A_THREAD ^ 0x400, A_THREAD | 0x40000000
    attempts = [clone(flags) for flags in (process, shares_memory, own_files, new_network)]
    assert_all_refused(run_shared, [*attempts, "c('unshare', 0x400)"], WITH_THREADS)
    assert_all_refused(run_shared, ["c('syscall', 435, None, 0)"], WITH_THREADS, ["ENOSYS"])  # clone3


@needs_landlock
@with_files
def test_with_a_workspace_nothing_else_can_be_read_or_changed(run_shared, tmp_path, options):
    work, shelf, outside = (tmp_path / name for name in ("work", "shelf", "outside"))
    for folder in (work, shelf, outside):
        folder.mkdir()
        (folder / "file").write_text("as it was")
    (work / "link").symlink_to(outside / "file")
    (shelf / "link").symlink_to(outside)

    def facts():
        paths = [shelf, outside, *shelf.iterdir(), *outside.iterdir()]
        return {path: (path.lstat().st_mode, path.lstat().st_ctime_ns) for path in paths}

    changes = [
        *("open(F, 'a')", "open(F, 'r+')", "os.open(F, os.O_RDONLY | os.O_TRUNC)", "os.truncate(F, 0)"),
        *("os.unlink(F)", "os.rename(F, 'taken')", "os.rename('file', F)", "os.rename(D, 'taken')"),
        *("os.link(F, 'hard')", "os.symlink(F, 'soft')", "os.mkdir(D + '/new')", "open(D + '/new', 'x')"),
        *("os.chmod(F, 0)", "os.chown(F, 1, 1)", "os.utime(F, (0, 0))", "os.setxattr(F, 'user.a', b'b')"),
        *("os.open(D, os.O_TMPFILE | os.O_RDWR)", "os.open(F, os.O_PATH)", "os.getxattr(F, 'user.a')"),
    ]
    attempts = [
        *(
            each.replace("(F", f"({d} + '/file'").replace(" F)", f" {d} + '/file')").replace("(D", f"({d}")
            for each in changes
            for d in ("shelf", "outside")
        ),
        *("open(outside + '/file')", "open('../outside/file')", "os.listdir(outside)", "os.listdir('..')"),
        "os.open(outside + '/file', os.O_WRONLY | os.O_RDWR)",
        *("open('link')", "open('link', 'w')", "open(shelf + '/link/file')"),
        "os.open('../outside/file', os.O_RDONLY, dir_fd=os.open('.', os.O_RDONLY))",
        "os.fchmod(os.open(shelf + '/file', os.O_RDONLY), 0)",
        "os.utime(os.open(shelf + '/file', os.O_RDONLY))",
        "open(f\"/proc/self/fd/{os.open(shelf + '/file', os.O_RDONLY)}\", 'w')",
        "__import__('mmap').mmap(os.open(shelf + '/file', os.O_RDONLY), 0)",
        *("os.mkfifo('fifo')", "os.mknod('device', 0o20600, os.makedev(1, 3))", "os.mkdir('hidden', 0o300)"),
        "os.open('setuid', os.O_CREAT | os.O_WRONLY, 0o4755)",
        "c('setrlimit', resource.RLIMIT_FSIZE, (ctypes.c_long * 2)(-1, -1))",
        "__import__('fcntl').fcntl(3, __import__('fcntl').F_SETOWN, pid)",
        *(f"open(f'/proc/{{pid}}/{name}')" for name in ("environ", "mem", "cmdline", "cwd/file", "fd/0")),
        *("os.readlink(f'/proc/{pid}/cwd')", "os.stat(f'/proc/{pid}/cwd/file')"),
    ]
    before = facts()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, cwd=outside) as bystander:
        options = {**options, "workspace": work, "read_only": [shelf]}
        places = {"shelf": str(shelf), "outside": str(outside), "pid": bystander.pid}
        assert_all_refused(run_shared, attempts, options, ("EPERM", "EACCES", "EXDEV"), **places)
        bystander.communicate(b"\n")
    assert (facts(), sorted(os.listdir(work))) == (before, ["file", "link"])
    allowed = run_shared(f"[open('file', 'r+').read(), open({str(shelf / 'file')!r}).read()]", **options)
    assert value_of(allowed) == ["as it was"] * 2


@needs_landlock
async def test_no_session_sees_the_folder_of_another():
    async with (
        open_runtime([CodeMode(workspace=True)]) as runtime,
        runtime.open_session() as first,
        runtime.open_session() as second,
    ):
        theirs = value_of(await run_in(first, "import os\nopen('secret', 'w').write('x')\nos.getcwd()"))
        attempts = [f"os.listdir({theirs!r})", f"open({theirs!r} + '/secret')", "os.listdir('..')"]
        found = await run_in(second, f"{ATTEMPT}[os.listdir(), *map(outcome, {attempts!r})]")
    assert value_of(found) == [[], "EACCES", "EACCES", "EACCES"]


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


def test_a_worker_that_breaks_the_protocol_harms_only_itself(run_shared):
    call = b'[7,"tools.slow",[],{},1]'
    forgeries = [
        "os.write(3, b'junk' * 100)",
        "os.write(3, struct.pack('!cQ', b'S', 2**60))",
        "send(b'S', b'[1,2,3]')",
        "send(b'R', b'null')",
        "send(b'I', b'')",
        "send(b'S', b'[[],[],NaN,null,[]]')",
        "send(b'S', b'[[],[],null,null,[]]')",
        f"send(b'S', b'[[%b,%b],[],null,null,[]]' % ({call}, {call}))",
    ]
    for forgery in forgeries:
        result = run_shared(f"{FORGE}{forgery}\nwhile True: pass")
        assert (result.error.kind, "protocol" in result.error.message) == ("worker_crash", True), forgery
    assert value_of(run_shared("1")) == 1


@pytest.mark.parametrize(
    "flood",
    ["send(b'S', b'[[],[],0,null,[]]')", """send(b'N', b'["module","typing"]')""", "os.write(3, b'')"],
)
def test_a_flood_of_frames_is_held_to_the_compute_limit(run_shared, flood):
    result = run_shared(f"{FORGE}while True: {flood}", compute_time=0.2)
    assert result.error.kind == "compute_limit"
