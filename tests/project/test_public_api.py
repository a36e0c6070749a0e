"""Every public name is in the reference and has a docstring, and features use no other."""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "notes" / "api.md").read_text("utf-8")
PUBLIC_MODULES = ["", ".agent", ".aio", ".compare", ".journal", ".mcp", ".otel", ".testing"]
FEATURES = ["agent", "aio", "cli", "codemode", "compare", "journal", "mcp", "otel", "shell", "testing"]
LOWER_LAYERS = ["processes", "results", "runtime", "scopes", "settings", "threads", "tools"]


def names_in(text):
    return set(re.findall(r"`(?:await )?(\w+)", text))


def listed_for(layer):
    """The names in the reference's rows for `layer`, under "For toolset authors"."""
    section = REFERENCE.partition("\n## For toolset authors\n")[2]
    return names_in(" ".join(re.findall(rf"(?m)^\| `{layer}` \|([^|]*)", section)))


def imports_in(path):
    """The full dotted name of everything that a file imports, or takes from a layer that it imports whole."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if module == "trio_tools" and alias.name in LOWER_LAYERS:
                    uses = [each for each in nodes if isinstance(each, ast.Attribute)]
                    used = [
                        use.attr for use in uses if ast.unparse(use.value) == (alias.asname or alias.name)
                    ]
                    yield from (f"{module}.{alias.name}.{name}" for name in used)
                else:
                    yield f"{module}.{alias.name}"


def has_docstring(thing):
    if not inspect.isclass(thing):
        return bool(thing.__doc__)
    # `dataclass` and `NamedTuple` make one up from the fields.
    return bool(vars(thing).get("__doc__")) and not thing.__doc__.startswith(f"{thing.__name__}(")


def undocumented(name, thing):
    is_class = inspect.isclass(thing) and not typing.get_origin(thing)  # 3.10 takes dict[str, Any] for one
    if not (is_class or inspect.isfunction(thing) or inspect.ismodule(thing)):
        return  # a constant or a type alias cannot carry a docstring
    if not has_docstring(thing):
        yield name
    if inspect.isclass(thing):
        ours = [cls for cls in thing.__mro__ if cls.__module__.startswith("trio_tools")]
        for member in {member for cls in ours for member in vars(cls) if not member.startswith("_")}:
            value = getattr(thing, member, None)
            is_code = inspect.isroutine(value) or isinstance(value, property | functools.cached_property)
            if is_code and not inspect.getdoc(value):
                yield f"{name}.{member}"


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_the_reference_has_every_public_name(suffix):
    assert set(importlib.import_module(f"trio_tools{suffix}").__all__) - names_in(REFERENCE) == set()


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_imports_only_documented_names(feature):
    top_level = set(importlib.import_module("trio_tools").__all__)
    unlisted = {
        f"{layer}.{name}"
        for path in (ROOT / "trio_tools" / feature).rglob("*.py")
        for imported in imports_in(path)
        for layer, name in re.findall(r"^trio_tools\.(\w+)\.?(.*)", imported)
        if layer in LOWER_LAYERS and name not in top_level | listed_for(layer)
    }
    assert unlisted == set()


@pytest.mark.parametrize("suffix", PUBLIC_MODULES + [f".{layer}" for layer in LOWER_LAYERS])
def test_every_public_name_exists_and_has_a_docstring(suffix):
    module = importlib.import_module(f"trio_tools{suffix}")
    names = module.__all__ if suffix in PUBLIC_MODULES else listed_for(suffix[1:])
    assert sorted(each for name in names for each in undocumented(name, getattr(module, name))) == []


def test_importing_the_package_imports_no_extra():
    code = "import sys, trio_tools.agent, trio_tools.aio, trio_tools.testing; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    extras = {"agents", "anthropic", "langchain_core", "mcp", "openai", "opentelemetry", "pydantic_ai"}
    assert (extras | {"pydantic_monty", "pytest"}).isdisjoint(loaded)
