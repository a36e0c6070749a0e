"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "notes").glob("*.md"))]
PUBLIC_MODULES = ["", ".agent", ".compare", ".journal", ".mcp", ".otel", ".testing"]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"))
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(notes/{page.name})" not in readme] == []


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(suffix):
    module = importlib.import_module(f"trio_tools{suffix}")
    reference = (ROOT / "notes" / "api.md").read_text("utf-8")
    assert all(hasattr(module, name) for name in module.__all__)
    assert [name for name in module.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_importing_the_package_imports_no_extra():
    code = "import sys, trio_tools.agent, trio_tools.testing; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"anthropic", "mcp", "openai", "opentelemetry", "pydantic_monty", "pytest"}.isdisjoint(loaded)
