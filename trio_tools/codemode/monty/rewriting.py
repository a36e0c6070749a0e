"""Wiring a program to the support code that Monty runs beside it."""

from __future__ import annotations

import ast
import re
import threading
from typing import Any

from ..engine import Program, Remark
from .corrections import BRIDGE, Corrector, call

FINISH_HELD = f"await {BRIDGE}.finish({BRIDGE}.held.pop())"

# `ast.parse` would print a warning in the host for each `"\d"`, and refuses a NUL, so it sees neither.
_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtv0-7xNuU])|\\""")
_BACKSLASH = "TrioToolsBackslash"
_NUL = "TrioToolsNul"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PARSING = threading.Lock()  # Python 3.11's parser keeps one count of depth for all threads


class Rewritten:
    """A program as Monty must be given it. Raises `Unsupported`, or whatever `ast.parse` raises."""

    def __init__(self, program: Program) -> None:
        masked = _ESCAPE.sub(lambda found: found[1] or _BACKSLASH, program.source).replace("\0", _NUL)
        tree = _parse(masked)
        self.warnings = _uncalled_functions(tree)
        self.definitions = [node.name for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
        self.assigned = None
        """What the last statement assigns to."""
        block = _final_block(tree)
        match block[-1:]:
            case [ast.Expr(value) as last]:
                block[-1] = ast.copy_location(ast.Return(value), last)
            case [ast.Assign([target, *_]) | ast.AnnAssign(target) | ast.AugAssign(target)]:
                self.assigned = ast.unparse(target)[:200]
        tree.body.append(ast.Return())
        Corrector(tree).generic_visit(tree)
        _Wiring(program).generic_visit(tree)
        self._tree = ast.fix_missing_locations(tree)
        self.source = ast.unparse(tree)
        self._places: list[tuple[int, int, int]] = []

    def line_at(self, line: int, column: int) -> int:
        """The program's own line, for a place in `source`. Columns count from 0."""
        if not self._places:
            pairs = zip(ast.walk(_parse(self.source)), ast.walk(self._tree), strict=False)
            self._places = [
                (new.lineno, new.col_offset, old.lineno)
                for new, old in pairs
                if isinstance(new, (ast.stmt, ast.expr)) and isinstance(old, (ast.stmt, ast.expr))
            ]
        before = self.source.split("\n")[line - 1][:column]
        start = (line, len(before.encode()))  # `ast` counts bytes
        return max((place for place in self._places if place[:2] <= start), default=(1, 0, 1))[2]


def _parse(source: str) -> ast.Module:
    with _PARSING:
        return ast.parse(source, "<program>")


class _Wiring(ast.NodeTransformer):
    """Hands the program's value to the bridge, tells calls their lines, and makes `tools` importable."""

    def __init__(self, program: Program) -> None:
        self._paths = program.tools
        self._callees = {
            *program.functions,
            *(f"tools.{path}" for path in (*program.tools, *program.functions)),
        }
        self._depth = 0  # of functions

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        if isinstance(node.value, str):
            node.value = node.value.replace(_BACKSLASH, "\\").replace(_NUL, "\0")
        elif isinstance(node.value, bytes):
            node.value = node.value.replace(_BACKSLASH.encode(), b"\\").replace(_NUL.encode(), b"\0")
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.stmt:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Return(self, node: ast.Return) -> ast.Return:
        self.generic_visit(node)
        if not self._depth:  # it is only held, since a `finally` may yet change it
            node.value = ast.Await(call(BRIDGE, "hold", node.value or ast.Constant(None)))
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        # Only a tool's whole name: `tools` may be the program's own list, whose methods are not values.
        if _dotted(node.func) in self._callees:
            node.func = call(BRIDGE, "at", ast.Constant(node.lineno), node.func)
        return node

    def visit_Import(self, node: ast.Import) -> list[Any]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            if _is_in_tools(alias.name):
                statements.append(_bind(alias.asname or "tools", alias.name if alias.asname else "tools"))
            else:
                statements.append(ast.Import([alias]))
        return [ast.copy_location(each, node) for each in statements]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[Any]:
        if not _is_in_tools(node.module or ""):
            return [node]
        names = {alias.asname or alias.name: alias.name for alias in node.names}
        if "*" in names:
            prefix = f"{node.module}.".removeprefix("tools.")
            below = [path.removeprefix(prefix) for path in self._paths if path.startswith(prefix)]
            names = {name: name for name, _, _ in (path.partition(".") for path in below)}
        return [ast.copy_location(_bind(new, f"{node.module}.{old}"), node) for new, old in names.items()]


def _is_in_tools(module: str) -> bool:
    return module.partition(".")[0] == "tools"


def _bind(name: str, path: str) -> ast.stmt:
    value: ast.expr = ast.Name(f"{BRIDGE}_root", ast.Load())
    for part in path.split(".")[1:]:
        value = ast.Attribute(value, part, ast.Load())
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _final_block(tree: ast.Module) -> list[ast.stmt]:
    match tree.body[-1:]:
        case [ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), guarded)]:
            return guarded
    return tree.body


def _uncalled_functions(tree: ast.Module) -> list[Remark]:
    """A `main`, or a closing definition, that nothing mentions."""
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return [
        Remark(function.lineno, f"{function.name}() was defined but never called, so it did not run.")
        for function in tree.body
        if isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef))
        and (function.name == "main" or function is tree.body[-1])
        and function.name not in mentioned
    ]
