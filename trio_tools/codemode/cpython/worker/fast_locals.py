"""Runs a program's top-level loops at the speed of a function, where that cannot change its meaning.

The program becomes the body of a function in which every name is declared global, except those that a loop
assigns, that no other scope mentions, and that are certainly bound wherever they are read.
"""

import ast
import inspect
import sys
import types
from collections.abc import Iterable
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_QUALIFIER = "<module>.<locals>."

# Ways to reach a module's variables without naming them.
_REFLECTION = frozenset(
    (
        *("eval", "exec", "globals", "locals", "vars", "dir", "*", "__import__", "__future__", "__main__"),
        *("__annotations__", "__globals__", "f_globals", "f_locals", "_getframe", "modules"),
        *("get_type_hints", "inspect", "importlib", "pickle", "timeit", "doctest", "unittest", "cProfile"),
    )
)


def compile_with_fast_locals(tree: ast.Module, filename: str) -> types.CodeType | None:
    """Return code that evaluates to the program's value, or None if it must run as a plain module."""
    names = _identifiers([tree])
    if names & _REFLECTION or ast.get_docstring(tree, clean=False) is not None:
        return None
    survey = _Survey()
    survey.block(tree.body, set())
    fast = survey.assigned_in_loops - survey.must_be_global
    if not fast:
        return None
    try:
        return _compile_as_function(tree.body, sorted(names - fast), filename)
    except SyntaxError:
        return None  # compiling it as a module gives the right message, if there is still one to give


def _compile_as_function(body: list[ast.stmt], shared: list[str], filename: str) -> types.CodeType | None:
    declaration = f"global {', '.join(name for name in shared if name.isidentifier())}" if shared else "pass"
    module = ast.parse(f"async def program(): {declaration}")
    function = module.body[0]
    assert isinstance(function, ast.AsyncFunctionDef)
    function.name = "<module>"
    function.body += [_Unannotate().visit(statement) for statement in body]
    constants = compile(module, filename, "exec", dont_inherit=True).co_consts
    code = next(constant for constant in constants if isinstance(constant, types.CodeType))
    return None if code.co_flags & inspect.CO_ASYNC_GENERATOR else _requalified(code)


def _requalified(constant: Any) -> Any:
    """Give lambdas and generator expressions the qualified names that they have in a module."""
    if isinstance(constant, str):  # where Python 3.10 keeps them
        return constant.removeprefix(_QUALIFIER)
    if not isinstance(constant, types.CodeType):
        return constant
    code = constant.replace(co_consts=tuple(map(_requalified, constant.co_consts)))
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=code.co_qualname.removeprefix(_QUALIFIER))
    return code


def _identifiers(roots: Iterable[ast.AST]) -> set[str]:
    """Collect every identifier of any role; too many is harmless."""
    found: set[str] = set()
    for root in roots:
        for node in ast.walk(root):
            if not isinstance(node, ast.Constant):
                for value in vars(node).values():
                    if isinstance(value, str):
                        found.update(value.split("."))
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                found.update(node.names)
    return found


class _Unannotate(ast.NodeTransformer):
    """A function may not annotate a global, and does not evaluate annotations as a module does."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, (*SCOPES, ast.expr)) else super().generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        node.simple = 0
        if sys.version_info >= (3, 14):
            return node
        body = [node, ast.copy_location(ast.Expr(node.annotation), node)]
        return ast.copy_location(ast.If(ast.copy_location(ast.Constant(True), node), body, []), node)


class _Survey:
    """Walks the module's scope in the order that it runs, tracking which names are certainly bound."""

    def __init__(self) -> None:
        self.assigned_in_loops: set[str] = set()
        self.must_be_global: set[str] = set()
        self._loop_depth = 0

    def block(self, nodes: Iterable[ast.AST], bound: set[str]) -> set[str]:
        for node in nodes:
            self._visit(node, bound)
        return bound

    def _visit(self, node: ast.AST, bound: set[str]) -> None:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                bound.add(name)
                if self._loop_depth:
                    self.assigned_in_loops.add(name)
            case ast.Name(id=name, ctx=context):
                if name not in bound or isinstance(context, ast.Del):
                    self.must_be_global.add(name)
            case ast.Assign(targets=targets, value=value):
                self.block([value, *targets], bound)
            case ast.AugAssign(target=ast.Name(id=name) as target, value=value):
                self.block([ast.Name(name, ast.Load()), value, target], bound)
            case ast.AnnAssign(target=target, value=value, annotation=annotation):
                self.must_be_global |= _identifiers([annotation])
                self.block([value, target] if value else [], bound)
            case ast.If(test=test, body=body, orelse=orelse):
                self._visit(test, bound)
                bound |= self.block(body, set(bound)) & self.block(orelse, set(bound))
            case ast.For() | ast.AsyncFor():
                self._visit(node.iter, bound)
                self._loop([node.target, *node.body], node.orelse, bound)
            case ast.While():
                self._loop([node.test, *node.body], node.orelse, bound)
            case _:
                self._visit_other(node, bound)

    def _loop(self, body: list[ast.AST], orelse: list[ast.stmt], bound: set[str]) -> None:
        self._loop_depth += 1
        self.block(body, set(bound))
        self._loop_depth -= 1
        self.block(orelse, set(bound))

    def _visit_other(self, node: ast.AST, bound: set[str]) -> None:
        if isinstance(node, _PINNING) or type(node).__name__ == "TypeAlias":
            self.must_be_global |= _identifiers([node])
        elif isinstance(node, _COMPREHENSIONS):
            self._comprehension(node, bound)
        elif isinstance(node, ast.expr):
            self.block(ast.iter_child_nodes(node), bound)
        else:
            if isinstance(node, ast.ExceptHandler) and node.name:
                self.must_be_global.add(node.name)
            # Any part of a compound statement may be cut short, so what it binds holds only within it.
            for _, part in ast.iter_fields(node):
                parts = part if isinstance(part, list) else [part]
                self.block([child for child in parts if isinstance(child, ast.AST)], set(bound))

    def _comprehension(self, node: ast.AST, bound: set[str]) -> None:
        # Its own variables are not the module's, but a name is simply left global if it could be either.
        names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name)]
        self.must_be_global |= {name.id for name in names} - bound
        self.must_be_global |= _identifiers(inner for inner in ast.walk(node) if isinstance(inner, _PINNING))


_PINNING = (*SCOPES, ast.NamedExpr, ast.Import, ast.ImportFrom, ast.Global, ast.pattern)
