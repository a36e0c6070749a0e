"""Checks the tools and keywords that a program spells out, so that a typo leaves no work half done."""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class TypoError(Exception):
    """There is no tool at `path`, or it has no parameter named `keyword`."""

    def __init__(self, node: ast.expr, path: str, keyword: str | None = None) -> None:
        self.node = node
        self.path = path
        self.keyword = keyword


def check(tree: ast.Module, exists: Callable[[str], bool], keywords: Mapping[str, list[str]]) -> None:
    """Raise the first typo that the program is not ready to catch. `keywords` has those of some tools."""
    nodes = list(ast.walk(tree))
    typos = sorted(_typos(nodes, exists, keywords), key=lambda typo: typo.node.lineno)
    if not typos or _may_know_better(nodes):
        return
    guards_tool = _guarded(nodes, "AttributeError")
    guards_keyword = _guarded(nodes, "ToolError")
    for typo in typos:
        if typo.node not in (guards_keyword if typo.keyword else guards_tool):
            raise typo


def _typos(
    nodes: list[ast.AST], exists: Callable[[str], bool], keywords: Mapping[str, list[str]]
) -> Iterator[TypoError]:
    for node in nodes:
        if isinstance(node, ast.Attribute):
            path = _path(node)
            if path and not exists(path):
                yield TypoError(node, path)
        elif isinstance(node, ast.Call) and node.keywords:
            path = _path(node.func)
            for keyword in node.keywords:
                if keyword.arg and path in keywords and keyword.arg not in keywords[path]:
                    yield TypoError(node, path, keyword.arg)


def _path(node: ast.expr) -> str:
    """What follows `tools.`; empty for any other expression, and for the likes of `tools.a.__doc__`."""
    names: list[str] = []
    while isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
        names.append(node.attr)
        node = node.value
    return ".".join(reversed(names)) if isinstance(node, ast.Name) and node.id == "tools" else ""


def _may_know_better(nodes: list[ast.AST]) -> bool:
    """Whether the program gives `tools` another meaning, or looks before it calls."""
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        match node:
            case ast.Name(id="hasattr") | ast.arg(arg="tools") | ast.alias(asname="tools"):
                return True
            case ast.ClassDef(name="tools"):
                return True
            case ast.Name(id="tools") if node not in owners:
                return True
            case ast.Attribute(ctx=ast.Store()) if _path(node):
                return True
    return False


def _guarded(nodes: list[Any], exception: str) -> set[ast.AST]:
    """The code that runs where this exception is caught, and the functions that such code mentions."""
    functions = [node for node in nodes if isinstance(node, _FUNCTIONS)]
    # A call's failure comes when it is awaited, which may be inside a function that it was passed to.
    catchers = {each.name for each in functions if any(_catches(n, exception) for n in ast.walk(each))}
    unvisited: list[ast.AST] = []
    for node in nodes:
        if _catches(node, exception):
            unvisited += node.body
        elif isinstance(node, ast.Call):
            gathers_errors = any(each.arg == "return_exceptions" for each in node.keywords)
            if gathers_errors or _names(node.func) & catchers:
                unvisited += node.args
    guarded: set[ast.AST] = set()
    while unvisited:
        guarded.update(inner for node in unvisited for inner in ast.walk(node))
        mentioned = set().union(*map(_names, unvisited))
        unvisited = [each for each in functions if each.name in mentioned and each not in guarded]
    return guarded


def _catches(node: ast.AST, exception: str) -> bool:
    caught = {exception, "Exception", "BaseException"}
    if isinstance(node, ast.With):  # contextlib.suppress
        return any(_names(item) & caught for item in node.items)
    return any(each.type is None or _names(each.type) & caught for each in getattr(node, "handlers", ()))


def _names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}
