"""Changes for the places where an everyday program would get wrong data on Monty, or take a wrong branch."""

from __future__ import annotations

import ast
import copy
from typing import Any

# The support modules, by the names that Monty knows them under.
BRIDGE = "_trio_tools"
BUILTINS = "_trio_tools_builtins"
DATES = "_trio_tools_dates"
RE = "_trio_tools_re"

_REPLACED = {"zip", "enumerate", "reversed", "hasattr", "getattr"}
_READ_WHOLE = {"sorted", "list", "tuple", "sum", "min", "max", "set", "frozenset", "dict", "Counter"}
_READ_IN_PART = {"any", "all", "next"}
_CLOCKS = {"time", "monotonic", "perf_counter", "now", "utcnow", "today", "sleep"}
_FAILURES = {"ToolError", "ToolTimeoutError", "Denied"}
_CONFUSABLE = {"OSError", "PermissionError", *_FAILURES}
_IGNORED_METHODS = {"__bool__", "__len__", "__getattr__", "__setattr__", "__get__", "__set__"}


class Unsupported(Exception):
    """The program cannot be made to mean what it does on CPython."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def call(module: str, function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(module, ast.Load()), function, ast.Load()), list(arguments), [])


def name_of(node: ast.AST) -> str | None:
    """The last part of a dotted name."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return None


class Corrector(ast.NodeTransformer):
    """Raises `Unsupported` for what has no correction."""

    def __init__(self, tree: ast.Module) -> None:
        self._free_names = _read_outside_comprehensions(tree)
        self._own_names = {name for node in ast.walk(tree) if (name := _name_bound_by(node))}
        self._fields: dict[str | None, list[ast.stmt]] = {}  # of each dataclass so far
        self._readers: dict[ast.expr, str | None] = {}  # the built-in that a generator expression is for

    def visit(self, node: ast.AST) -> Any:
        return ast.copy_location(super().visit(node), node)

    def visit_alias(self, node: ast.alias) -> ast.alias:
        return ast.alias(RE, node.asname or "re") if node.name == "re" else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        return ast.ImportFrom(RE, node.names, 0) if node.module == "re" else node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        for statement in node.body:
            for name in map(_name_bound_by, getattr(statement, "targets", [statement])):
                if name in _IGNORED_METHODS:
                    raise Unsupported(statement.lineno, f"{name} is not supported in a class; do without it")
        self.generic_visit(node)
        if any(name_of(getattr(each, "func", each)) == "dataclass" for each in node.decorator_list):
            for base in node.bases:  # Monty drops inherited fields
                node.body[:0] = copy.deepcopy(self._fields.get(name_of(base), []))
            self._fields[node.name] = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.generic_visit(node)
        classes = node.type or ast.Name("BaseException", ast.Load())
        node.type = call(BUILTINS, "catchable", classes, ast.Constant(_names_in(classes)))
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        self.generic_visit(node)
        if node.exc:
            is_failure = name_of(getattr(node.exc, "func", node.exc)) in _FAILURES
            node.exc = call(BUILTINS, "own_error", node.exc, ast.Constant(is_failure))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        match node:
            case ast.Attribute(ast.Attribute(value, "__class__"), "__name__", ast.Load()):
                return call(BRIDGE, "type_name", self.visit(value))
            case ast.Attribute(ast.Call(ast.Name("type"), [value]), "__name__", ast.Load()):
                return call(BRIDGE, "type_name", self.visit(value))
        self.generic_visit(node)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.FormattedValue:
        self.generic_visit(node)
        if node.format_spec and node.conversion == -1:
            node.value = call(BUILTINS, "formattable", node.value)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.Starred:
        node.value = self.visit(_as_list(node.value))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        builtin = None
        if isinstance(node.func, ast.Name) and node.func.id not in self._own_names:
            builtin = node.func.id
        takes_generator = bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)
        if takes_generator and (builtin in _READ_WHOLE or getattr(node.func, "attr", None) == "join"):
            node.args[0] = _as_list(node.args[0])  # which is faster
        elif takes_generator and builtin in _READ_IN_PART:
            self._readers[node.args[0]] = builtin
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(owner, "extend" | "update" as method), [items], []):
                if takes_generator:
                    return call(BUILTINS, method, owner, items)
            case ast.Call(ast.Attribute(owner, "strptime"), [text, format], []):
                return call(DATES, "strptime", owner, text, format)
            case ast.Call(ast.Attribute(owner, "fromisoformat"), [text], []):
                return call(DATES, "fromisoformat", owner, text)
            case ast.Call(args=[value, classes]) if builtin == "isinstance":
                if _CONFUSABLE.intersection(_names_in(classes).split()):
                    return call(BUILTINS, "is_instance", value, classes, ast.Constant(_names_in(classes)))
        if builtin in _REPLACED:
            node.func = call(BUILTINS, f"corrected_{builtin}").func
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.expr:
        """Monty would make a list of it at once."""
        reader = self._readers.get(node)
        inside = list(ast.walk(node))
        calls = {name_of(each.func) for each in inside if isinstance(each, ast.Call)}
        if reader is None and calls & _CLOCKS:  # inside `map`, Monty cannot ask the host the time
            return call(BUILTINS, "once", self.visit(_as_list(node)))
        for each in inside:
            if isinstance(each, ast.NamedExpr) and each.target.id in self._free_names:
                reason = f"`:=` cannot pass `{each.target.id}` out of this generator expression; use a loop"
                raise Unsupported(each.lineno, reason)
        self.generic_visit(node)
        return _generate(node.elt, node.generators, reader)


def _read_outside_comprehensions(node: ast.AST) -> set[str]:
    """The names that are read, other than inside a comprehension that binds them."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    names = set[str]().union(*map(_read_outside_comprehensions, ast.iter_child_nodes(node)))
    if hasattr(node, "generators"):
        names.difference_update(map(_name_bound_by, ast.walk(node)))
    return names


def _generate(element: ast.expr, clauses: list[ast.comprehension], reader: str | None) -> ast.expr:
    """`(e for x in xs if c)` becomes `generate(lambda _item: [e for x in [_item] if c], xs)`."""
    first, *others = clauses
    one_item = ast.List([ast.Name("_item_", ast.Load())], ast.Load())
    turn = [ast.comprehension(first.target, one_item, first.ifs, first.is_async)]
    body: ast.expr
    if others:
        body = call(BUILTINS, "flatten", ast.ListComp(_generate(element, others, reader), turn))
    else:
        body = ast.ListComp(element, turn)
    step: ast.expr = ast.Lambda(ast.arguments([], [ast.arg("_item_")], None, [], [], None, []), body)
    if any(isinstance(each, ast.Call) and name_of(each.func) == "next" for each in ast.walk(body)):
        step = call(BUILTINS, "without_stop", step)
    if reader is None:
        return call(BUILTINS, "generate", step, first.iter)
    return call(BUILTINS, "decisive", step, first.iter, ast.Constant(reader))


def _as_list(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.GeneratorExp):
        return ast.copy_location(ast.ListComp(node.elt, node.generators), node)
    return node


def _names_in(classes: ast.expr) -> str:
    return " ".join(filter(None, map(name_of, ast.walk(classes))))


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.alias(asname=str(name)):
            return name
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
    return None
