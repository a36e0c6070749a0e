"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "notes").glob("*.md"))]
# A `text` block straight after an example is what it prints.
EXAMPLE = r"(?ms)^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?"
EXAMPLES = [
    pytest.param(code, output, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (code, output) in enumerate(re.findall(EXAMPLE, page.read_text("utf-8")), 1)
]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_an_example_runs(code, output, tmp_path):
    if "pydantic_ai" in code:
        pytest.importorskip("pydantic_ai")
    script = tmp_path / "example.py"
    script.write_text(code, "utf-8")
    is_test = re.search(r"(?m)^async def test_", code)
    runner = ["-m", "pytest", "-o", "trio_mode=true"] if is_test else []
    command = [sys.executable, "-W", "error", *runner, script]
    done = subprocess.run(
        command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100
    )
    if "Shell cannot confine commands here" in done.stdout + done.stderr:
        pytest.skip("needs Landlock")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not output or done.stdout == output


def without_code(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """What GitHub makes of each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", without_code(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_code(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(notes/{page.name})" not in readme] == []
