"""The folder that programs work in: what lasts, what is reported, and its limits."""

import gzip
import itertools
import os
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.codemode.harness import ending_of, open_programs, run_in, run_once, value_of, worker_of
from tests.support.processes import is_alive, needs_landlock
from tests.support.waiting import until
from trio_tools import CodeMode, Context, open_runtime, tool
from trio_tools.processes import landlock, scratch_root
from trio_tools.testing import assert_no_leaks, open_test_session

pytestmark = needs_landlock

# Sparse, so that the tests cost no disk.
GROW = "def grow(name, size):\n    with open(name, 'ab') as file: file.truncate(size)\n"


@pytest.mark.parametrize("keep_state", [False, True])
async def test_files_last_until_the_session_closes_and_are_listed(keep_state):
    async with assert_no_leaks(), open_runtime([CodeMode(workspace=True, keep_state=keep_state)]) as runtime:
        async with runtime.open_session() as session:
            first = await run_in(
                session, "import os\nos.mkdir('d')\nfor n in ('a', 'd/b'): open(n, 'w').write('12')"
            )
            second = await run_in(session, "open('a', 'a').write(open('d/b').read())\n1 / 0")
            third = await run_in(session, "import os, tempfile\n[os.getcwd(), tempfile.gettempdir()]")
            folder, temporary = value_of(third)
            assert (folder, os.stat(folder).st_mode & 0o777) == (temporary, 0o700)
        assert not await trio.Path(folder).exists()
    assert [each.metadata["files"] for each in (first, second, third)] == [["a", "d/b"], ["a"], []]
    assert "Files written: 'a' (2 bytes), 'd/b' (2 bytes)." in first.text
    assert "'a' (4 bytes)" in second.text
    assert "Files written" not in third.text


async def test_a_program_that_times_out_still_lists_its_files(autojump_clock):
    result = await run_once("open(b'caf\\xe9\\n', 'w')\nawait tools.slow()", workspace=True, timeout=5)
    assert (result.status, result.elapsed, result.metadata["files"]) == ("timeout", 5, ["caf\\xe9\n"])


async def test_a_slow_look_at_the_folder_takes_no_virtual_time(autojump_clock, monkeypatch):
    def listdir(folder):
        if isinstance(folder, int) and next(looks) == 1:  # the one that begins while the program runs
            time.sleep(0.8)
        return real_listdir(folder)

    looks, real_listdir = itertools.count(), os.listdir
    async with open_programs(workspace=True, compute_time=0.3) as run:
        monkeypatch.setattr(os, "listdir", listdir)
        result = await run("while True: pass")
    assert (result.error.kind, result.elapsed) == ("compute_limit", 0)


async def test_files_that_are_left_open_are_whole(tmp_path):
    program = """
        import gzip, zipfile
        plain, packed, archive = open('a', 'w'), gzip.open('b.gz', 'wt'), zipfile.ZipFile('c.zip', 'w')
        plain.write('a'), packed.write('b'), archive.writestr('inner', 'c')
        circle = [packed]
        circle.append(circle)
    """
    folder = tmp_path / "not" / "yet"
    assert (await run_once(program, workspace=folder)).metadata["files"] == ["a", "b.gz", "c.zip"]
    with zipfile.ZipFile(folder / "c.zip") as archive:
        found = (
            (folder / "a").read_bytes(),
            gzip.decompress((folder / "b.gz").read_bytes()),
            archive.read("inner"),
        )
    assert found == (b"a", b"b", b"c")


@pytest.mark.parametrize("last_line", ["None", "1 / 0", "for n in range(2): 1 / n"])
async def test_a_shelf_and_a_database_that_are_left_open_are_whole(last_line):
    write = f"""
        import shelve, sqlite3
        shelf, db = shelve.open('shelf', writeback=True), sqlite3.connect('a.db')
        shelf['rows'] = []
        shelf['rows'].append(1)
        db.executescript('PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 2')
        {last_line}
    """
    read = """
        import shelve, shutil, sqlite3
        copy = sqlite3.connect(shutil.copy2('a.db', 'b.db'))
        shelve.open('shelf')['rows'], copy.execute('SELECT * FROM t').fetchone()
    """
    async with open_programs(workspace=True) as run:
        await run(write)
        assert value_of(await run(read)) == [[1], [2]]


async def test_no_lock_outlasts_its_program_and_sqlite_can_wait_for_one(tmp_path):
    write = "import sqlite3\ndb = sqlite3.connect('a.db', timeout={})\ndb.execute('BEGIN EXCLUSIVE')\nNone"

    async def hold_briefly() -> None:
        db.execute("BEGIN EXCLUSIVE")
        nursery.start_soon(release)

    async def release():
        await trio.sleep(0.3)
        db.rollback()

    async with open_programs(hold_briefly, workspace=tmp_path) as run, trio.open_nursery() as nursery:
        assert (await run(write.format(0))).ok
        with closing(sqlite3.connect(tmp_path / "a.db", timeout=0)) as db:
            db.executescript("BEGIN EXCLUSIVE; ROLLBACK")
            assert (await run("await tools.hold_briefly()\n" + write.format(20))).ok


async def test_a_tool_finds_the_folder_before_and_after_any_program():
    async def download(ctx: Context) -> None:
        (await code_mode.workspace(ctx) / "helper.py").write_text("answer = 42")

    def upload(ctx: Context) -> str:
        return (trio.from_thread.run(code_mode.workspace, ctx) / "out").read_text()

    code_mode = CodeMode(workspace=True)
    async with open_test_session(download, upload, code_mode) as session:
        (await session.call("download")).unwrap()
        program = "import helper\nopen('out', 'w').write(str(helper.answer))\nawait tools.upload()"
        assert value_of(await run_in(session, program)) == "42"


async def test_the_model_is_told_where_it_may_read(tmp_path):
    async with open_programs(read_only=[tmp_path]) as run:
        (execute,) = run.session.tools
        missed = await run("open('data.csv')")
    assert str(tmp_path) in execute.description
    assert "There are no files," not in execute.description
    assert str(tmp_path) in missed.error.message


@pytest.mark.parametrize(
    "program",
    [
        "grow('a', 2**29), grow('b', 2**29 + 1)",
        "grow('a', 2**30), open('a', 'ab', 0).write(b'x')",
        "for n in range(10_001): open(str(n), 'w')",
        "import os\nfor n in range(3000): os.mkdir('d'), os.chdir('d')",
    ],
)
@pytest.mark.slow
async def test_past_a_limit_a_program_fails_and_its_folder_can_still_be_removed(program):
    async with open_programs(workspace=True) as run:
        result = await run(GROW + program)
        folder = value_of(await run("import os\nos.getcwd()"))
    assert (result.status, result.error.kind) == ("failed", "workspace_limit")
    assert "1,024 MiB, 10,000 files" in result.text
    assert not await trio.Path(folder).exists()


async def test_a_running_program_is_stopped_even_for_files_with_no_name():
    program = "import tempfile\nheld = [tempfile.TemporaryFile() for _ in 'abc']\n"
    result = await run_once(f"{program}for f in held: f.truncate(2**29)\nwhile True: pass", workspace=True)
    assert ending_of(result) == ("failed", "workspace_limit", 4)


async def test_quick_programs_cannot_pile_up_files_with_no_name():
    async with open_programs(workspace=True, keep_state=True) as run:
        await run("import tempfile\nheld = []")
        hold = "held.append(tempfile.TemporaryFile())\nheld[-1].truncate(2**29)"
        assert not all([(await run(hold)).ok for _ in range(5)])


async def test_an_overfull_folder_takes_no_more_until_files_are_deleted():
    async def fill(ctx: Context) -> None:
        with (await code_mode.workspace(ctx) / "big").open("w") as file:
            file.truncate(2**31)

    code_mode = CodeMode(workspace=True, keep_state=True)
    async with open_test_session(fill, code_mode) as session:
        (await session.call("fill")).unwrap()
        write = "open('small', 'wb', 0).write(b'x')"
        assert "Delete files" in (await run_in(session, write)).error.message
        assert (await run_in(session, "import os\nos.remove('big')")).ok
        assert value_of(await run_in(session, write)) == 1


async def test_what_a_folder_of_the_hosts_already_holds_does_not_count(tmp_path):
    with (tmp_path / "big").open("w") as file:
        file.truncate(2**32)
    async with open_programs(workspace=tmp_path) as run:
        assert (await run("open('small', 'w').write('x')")).metadata["files"] == ["small"]
        assert (await run(f"{GROW}grow('a', 2**30)")).error.kind == "workspace_limit"
    assert sorted(os.listdir(tmp_path)) == ["a", "big", "small"]


async def test_each_conversation_has_a_folder_that_lasts_and_that_no_other_reaches(tmp_path):
    async def delegate(ctx: Context) -> str:
        async with ctx.open_session() as child:
            return value_of(await run_in(child, "open('upload').read()"))

    async def request(session_id, code):
        async with runtime.open_session(session_id) as session:
            return await run_in(session, code)

    code_mode = CodeMode(workspace=lambda session: tmp_path / "files" / session.id)
    async with assert_no_leaks(), open_runtime([delegate, code_mode]) as runtime:
        assert (await request("ann", "open('made', 'w').write('1')")).metadata["files"] == ["made"]
        (tmp_path / "files/ann/upload").write_text("2")
        assert value_of(await request("ann", "open('made').read() + await tools.delegate()")) == "12"
        assert value_of(await request("bob", "import os\nos.listdir()")) == []
        for attempt in ("open('../ann/made')", "open('../ann/new', 'w')", "import os; os.listdir('..')"):
            assert "PermissionError" in (await request("bob", attempt)).error.message
        for session_id in (".", "..", "ann/", "ann/inner", "../files/ann", str(tmp_path)):
            assert (await request(session_id, "1")).error.kind == "sandbox_unavailable"
    assert sorted(os.listdir(tmp_path / "files")) == ["ann", "bob"]
    assert (tmp_path / "files/ann").stat().st_mode & 0o777 == 0o700


async def test_a_named_folder_is_held_to_the_rules_of_any_workspace(tmp_path):
    open_to_all = await run_once("1", workspace=lambda session: tmp_path / session.id, read_only=[tmp_path])
    imported = await run_once("1", workspace=lambda session: sys.prefix)
    assert "every session may read" in open_to_all.error.message
    assert "the host imports from it" in imported.error.message


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize(
    "swap", ["rmdir up/work; ln -s ../target/work up/work", "mv up old; ln -s target up"]
)
async def test_a_link_in_place_of_a_workspace_leads_programs_nowhere(tmp_path, swap, by_function):
    target, workspace = tmp_path / "target/work", tmp_path / "up/work"
    target.mkdir(parents=True)
    (target / "secret").touch()
    code_mode = CodeMode(workspace=(lambda session: workspace) if by_function else workspace)
    program = "import os\nprint(os.listdir())\nopen('new', 'w').close()"
    async with open_runtime([code_mode]) as runtime, runtime.open_session() as session:
        assert (await run_in(session, "1")).ok
        await trio.run_process(swap, shell=True, cwd=tmp_path)
        same = await run_in(session, program)
        async with runtime.open_session() as session:
            later = await run_in(session, program)
    assert "secret" not in same.text
    assert same.ok == swap.startswith("mv")
    assert "symbolic link" in later.error.message
    assert os.listdir(target) == ["secret"]


async def test_a_link_that_a_command_left_fools_no_later_runtime(tmp_path):
    workspace, target = tmp_path / "project/out", tmp_path / "target"
    workspace.parent.mkdir()
    target.mkdir()
    workspace.symlink_to(target)
    command = tool(lambda: None, name="bash").replace(can_write=lambda path: workspace.parent in path.parents)
    assert "symbolic link" in (await run_once("open('a', 'w')", command, workspace=workspace)).error.message
    assert os.listdir(target) == []
    assert (await run_once("open('a', 'w').close()", workspace=workspace)).ok  # then the link is the host's


async def test_a_workspace_that_was_removed_is_made_again(tmp_path):
    async with open_programs(workspace=tmp_path / "out") as run:
        await run("1")
        (tmp_path / "out").rmdir()
        assert (await run("open('a', 'w').close()")).metadata["files"] == ["a"]
    assert (tmp_path / "out/a").exists()


async def test_a_read_only_file_may_be_replaced_by_a_file_but_not_by_a_link(tmp_path):
    data = tmp_path / "data"
    for name in ("data", "newer", "secret"):
        (tmp_path / name).write_text(name)
    async with open_programs(read_only=[data]) as run:
        (tmp_path / "newer").replace(data)
        assert value_of(await run(f"open('{data}').read()")) == "newer"
        data.unlink()
        data.symlink_to("secret")
        assert "symbolic link" in (await run(f"open('{data}').read()")).error.message


async def test_execute_says_which_files_a_model_could_write(tmp_path):
    inside, outside = tmp_path / "out/deep/a.db", tmp_path / "outer.db"
    for workspace, writes in [(tmp_path / "out", True), (True, False)]:
        async with open_programs(workspace=workspace) as run:
            await run("1")
            (execute,) = run.session.tools
            assert (execute.can_write(inside), execute.can_write(outside)) == (writes, False)


async def test_files_outlast_the_fork_server():
    async with open_programs(workspace=True, keep_state=True) as run:
        await run("open('a', 'w').write('kept')")
        server = (await worker_of(run)).parent()
        family = [server, *server.children()]
        server.kill()
        await until(lambda: not any(map(is_alive, family)))
        assert value_of(await run("open('a').read()")) == "kept"


HOST = """
import os, psutil, sys, trio
from trio_tools import CodeMode, open_runtime

async def main():
    async with open_runtime([CodeMode(workspace=True)]) as runtime, runtime.open_session() as session:
        result = await session.call("execute", {"code": "import os; open('a', 'w'); os.getcwd()"})
        print(result.value, flush=True)
        if sys.argv[1:] == ["with its server"]:
            (server,) = psutil.Process().children()
            server.kill()
        os._exit(0)

trio.run(main)
"""


def crash(how, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    left = subprocess.check_output(
        [sys.executable, "-c", HOST, how], cwd=Path(__file__).parents[2], text=True
    )
    assert Path(left.strip(), "a").is_relative_to(tmp_path)
    return Path(left.strip())


async def test_the_folder_of_a_host_that_crashed_is_removed(tmp_path, monkeypatch):
    crash("alone", tmp_path, monkeypatch)
    await until(lambda: os.listdir(tmp_path / "trio-tools") == [])


@pytest.mark.slow
async def test_if_the_fork_server_died_too_the_next_host_removes_it_at_opening(tmp_path, monkeypatch):
    left = crash("with its server", tmp_path, monkeypatch)
    assert left.exists()
    async with CodeMode(workspace=True):
        assert not left.exists()
    assert os.listdir(tmp_path / "trio-tools") == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"packages": "pandas"}, "must be a list"),
        ({"packages": ["scikit-learn"]}, "would import"),
        ({"workspace": ""}, "empty"),
        ({"workspace": "out", "read_only": ["out/data"]}, "must not change"),
        ({"workspace": sys.prefix}, "must not change"),
        ({"read_only": [scratch_root()]}, "other sessions"),
        ({"workspace": True, "engine": "monty"}, "Monty has no packages or files"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        CodeMode(**options)


async def test_opening_names_a_missing_folder_and_a_missing_landlock(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="absent, which does not exist"):
        await run_once("1", read_only=[tmp_path / "absent"])
    monkeypatch.setattr(landlock, "why_unavailable", lambda: "it is switched off")
    with pytest.raises(RuntimeError, match="need Landlock, but it is switched off"):
        await run_once("1", workspace=True)
    assert value_of(await run_once("1")) == 1


async def test_without_a_workspace_a_search_for_files_says_that_there_are_none():
    searches = [
        "list(os.walk('.'))",
        "glob.glob('*')",
        "list(Path().rglob('*'))",
        "os.path.exists('a')",
        "Path('a').is_file()",
    ]
    async with open_programs() as run:
        for search in searches:
            (warning,) = (await run(f"import glob, os\nfrom pathlib import Path\n{search}")).warnings
            assert warning.startswith("Line 3: "), search
            assert "programs have no files here" in warning, search
