"""Every public name is in the reference and has a docstring, and the manual uses no other."""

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
    """The few names of a lower layer that are public: those in its row of the reference."""
    return names_in(" ".join(re.findall(rf"(?m)^\| \[?`trio_tools\.{layer}`[^|]*\|([^|]*)", REFERENCE)))


def exported_by(layer):
    module = importlib.import_module(f"trio_tools.{layer}")
    return getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])


def imports_in(source, package=None):
    """The full dotted name of everything that code imports, or takes from a layer that it imports whole."""
    nodes = list(ast.walk(ast.parse(source)))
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


def taken_from_layers(source, package=None):
    for imported in imports_in(source, package):
        for layer, name in re.findall(r"^trio_tools\.(\w+)\.?(.*)", imported):
            if layer in LOWER_LAYERS:
                yield layer, name


def taken_by(feature):
    return {
        taken
        for path in (ROOT / "trio_tools" / feature).rglob("*.py")
        for taken in taken_from_layers(path.read_text("utf-8"), ".".join(path.relative_to(ROOT).parts[:-1]))
    }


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


def test_the_manuals_examples_import_no_internals():
    pages = [ROOT / "README.md", *ROOT.glob("notes/*.md")]
    manual = "".join(page.read_text("utf-8") for page in pages)
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", manual)
    examples += [path.read_text("utf-8") for path in ROOT.glob("notes/examples/*.py")]
    taken = {each for example in examples for each in taken_from_layers(example)}
    assert ("processes", "open_process_tree") in taken
    assert {(layer, name) for layer, name in taken if name not in listed_for(layer)} == set()


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_imports_only_what_a_layer_exports_with_a_docstring(feature):
    for layer, name in taken_by(feature):
        assert name in exported_by(layer), layer
        assert list(undocumented(name, getattr(importlib.import_module(f"trio_tools.{layer}"), name))) == []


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
