import random
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.shell.test_commands import run
from tests.shell.test_jobs import manage, start
from trio_tools import TextLimit
from trio_tools.shell import transcript
from trio_tools.shell.screen import Screen


def shown(*pieces):
    screen = Screen()
    return "".join(map(screen.write, pieces)) + screen.held


SCREENS = {
    "\x1b[1;31merror\x1b[0m\r\n": "error\n",
    "10%\r50%\r100%\ndone": "100%\ndone",
    "a long frame\rshort\x1b[K\n": "short\n",
    "a long frame\r            \rok\n": "ok\n",
    "\x1b[35m\x1b[Kf.py\x1b[m\x1b[K:1\nlonger\r\x1b[1m\x1b[Kok\n": "f.py:1\nok\n",
    "abcdef\rXY\n": "XYcdef\n",
    "|\b/\b-\bok \n": "ok \n",
    "one\x1b[2K\x1b[1Gtwo\n": "two\n",
    "\x1b]0;title\a\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\\a\n": "link\n",
    "\x1b[?25l\x1b(B\x1b=\x1b[?2004h>>> ": ">>> ",
    "kept\n\x1b[H\x1b[2Jfirst\nframe\n\x1b[H\x1b[2Jlast\n": "kept\nlast\n",
    "a\x1b[3Cb\x1b[2Dc\n": "a  cb\n",
    "./a\0./b\0": "./a\0./b\0",
    "caf\ufffd\ttab  \n\n": "caf\ufffd\ttab  \n\n",
}


@pytest.mark.parametrize(("output", "screen"), SCREENS.items())
def test_the_screen_is_the_same_however_the_output_is_divided(output, screen):
    assert shown(*output) == screen
    for cut in range(len(output)):
        assert shown(output[:cut], output[cut:]) == screen


def test_of_a_display_that_is_redrawn_at_most_the_first_and_last_frames_remain():
    frames = ["a 0\nb 0\n", *(f"\x1b[2A\x1b[Ja {n}\nb {n}\n" for n in range(1, 100)), "done\n"]
    assert shown("before\n" + "".join(frames)) == "before\na 99\nb 99\ndone\n"
    assert shown("before\n\x1b[?25l", *frames) == "before\na 99\nb 99\ndone\n"
    assert shown("before\n", *frames) == "before\na 0\nb 0\na 99\nb 99\ndone\n"


def test_no_output_breaks_the_screen_or_leaves_a_control_code():
    rng = random.Random(14)
    parts = [*"ab \n\r\b\x1b[];09", *(f"\x1b[{n}{letter}" for n in ("", 2, 9999) for letter in "ABCDEFGHJK")]
    for _ in range(500):
        pieces = ["".join(rng.choices(parts, k=rng.randrange(20))) for _ in range(10)]
        assert not re.search("[\r\b\x1b]", shown(*pieces))


async def test_progress_bars_leave_their_last_frames(open_shell):
    bar = r"for n in $(seq 3000); do printf '\r\033[32m%s/3000\033[0m' $n; done; echo"
    async with open_shell() as session:
        result = await run(session, f"{bar}; echo warning >&2; {bar}")
    assert result.output == result.value["output"] == "3000/3000\nwarning\n3000/3000\n"


async def test_an_unfinished_line_is_progress_until_the_command_ends(open_shell):
    def on_event(event):
        if event.kind == "progress" and event.text == "50%":
            session.interrupt()

    async with open_shell(on_event=on_event) as session:
        result = await run(session, r"printf '10%%\r50%%'; sleep 300")
    assert (result.status, result.output) == ("interrupted", "50%")


async def test_binary_output_becomes_a_short_notice(open_shell, tmp_path):
    (tmp_path / "random").write_bytes(random.Random(1).randbytes(300_000))
    (tmp_path / "zeros").write_bytes(bytes(300_000))
    async with open_shell() as session:
        for file in ("random", "zeros", "/bin/sh"):
            result = await run(session, f"echo before; cat {file}; echo after")
            assert result.output.startswith("before\n[binary output omitted"), file
            assert result.output.endswith("after\n"), file
            assert len(result.text) < 300, file


def test_the_lines_between_two_damaged_places_are_kept():
    lines = "".join(f"line {n}\n" for n in range(3000))
    text = shown(f"start\n\0\0\0\0\n{lines}caf\ufffd\n{lines}\0\0\0\nend\n")
    assert f"{lines}caf\ufffd\n{lines}" in text
    assert text.count("binary output omitted") == 2
    assert text.startswith("start\n") and text.endswith("\nend\n")


def named_file(result):
    return Path(re.search(r"(?:is|are) in (\S+\.txt)", result.text)[1])


@pytest.mark.parametrize("lines", [3000, 500_000])
async def test_cut_output_is_whole_in_a_private_file_until_the_session_closes(open_shell, lines):
    async with open_shell() as session:
        assert ".txt" not in (await run(session, "seq 100")).text
        result = await run(session, f"seq {lines}; printf end")
        path = named_file(result)
        assert "omitted" in result.text
        assert path.read_text().split("\n") == [*map(str, range(1, lines + 1)), "end"]
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert (await run(session, f"sed -n 1500p {path}")).output == "1500\n"
    assert not path.parent.exists()


async def test_the_same_long_output_gives_the_same_text_so_that_a_loop_can_notice(open_shell):
    async with open_shell() as session:
        first, again, other = [await run(session, f"seq 9000; echo {word}") for word in "aab"]
        assert first.text == again.text
        assert named_file(other).read_text() == other.output
        named_file(first).unlink()
        assert named_file(await run(session, "seq 9000; echo a")).read_text() == first.output


@pytest.mark.slow
async def test_a_job_and_a_command_that_timed_out_name_their_files_too(open_shell):
    async with open_shell(text_limit=TextLimit(bytes=2048)) as session:
        job = await start(session, "seq 900; echo last; sleep 300")
        waited = await manage(session, job, "wait", until="last")
        cut_off = await session.call("shell", {"command": "seq 900; echo last; sleep 300"}, timeout=2)
        assert named_file(waited) != named_file(cut_off)
        assert named_file(waited).read_text() == named_file(cut_off).read_text() == waited.value["output"]


async def test_files_stay_within_their_limits_and_say_so(open_shell, monkeypatch):
    monkeypatch.setattr(transcript, "FILE_LIMIT", 100_000)
    monkeypatch.setattr(transcript, "SESSION_LIMIT", 150_000)
    async with open_shell() as session:
        first, second, third = [await run(session, "seq 100000") for _ in range(3)]
        assert [named_file(each).stat().st_size for each in (first, second)] == [100_000, 50_000]
    assert "Only the first 100,000 bytes" in first.text
    assert third.ok
    assert "could not be kept" in third.text


async def test_even_an_unconfined_command_can_neither_break_nor_redirect_the_files(open_shell, tmp_path):
    async with open_shell({"confine": False}) as session:
        folder = named_file(await run(session, "seq 3000")).parent
        trapped = await run(session, f"ln -s {tmp_path}/victim {folder}/output-2.txt; seq 3000")
        assert "could not be kept" in trapped.text
        assert not (tmp_path / "victim").exists()
        assert named_file(await run(session, f"rm -r {folder}; seq 3000")).read_text().endswith("\n3000\n")


async def test_one_endless_line_is_passed_on(open_shell):
    async with open_shell() as session:
        result = await run(session, f"{shlex.quote(sys.executable)} -c 'print(end=\"é\" * 3_000_000)'")
        assert named_file(result).read_text() == "é" * 3_000_000
