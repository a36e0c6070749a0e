"""Compiles a program as a module that may `await` and `return`, and whose last expression is its value."""

import ast
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from .fast_locals import SCOPES, compile_with_fast_locals

VALUE = "__value__"
_RETURNED = "__returned__"
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

_at = ast.copy_location


class Compiled(NamedTuple):
    code: CodeType
    """Evaluating it gives the value, or leaves it in the global `VALUE`."""
    value_line: int | None
    assigned: str | None
    uncalled: list[tuple[int, str]]


def compile_program(
    source: str, filename: str, check: Callable[[ast.Module], None], *, keep_globals: bool
) -> Compiled:
    tree = ast.parse(source, filename)
    check(tree)
    statements = _top_level(tree.body)
    returns = [statement for statement in statements if isinstance(statement, ast.Return)]
    givers = returns + _block_ending_in_expression(tree.body)[-1:]
    value_line = givers[0].lineno if len(givers) == 1 else None
    assigned = _last_assigned(tree.body)
    uncalled = _uncalled_functions(tree)
    if not keep_globals and any(isinstance(statement, _LOOPS) for statement in statements):
        if block := _block_ending_in_expression(tree.body):
            block[-1] = _at(ast.Return(block[-1].value), block[-1])
        if code := compile_with_fast_locals(tree, filename):
            return Compiled(code, value_line, assigned, uncalled)
        tree = ast.parse(source, filename)  # the attempt rewrote it
    if block := _block_ending_in_expression(tree.body):
        block[-1] = _assign(VALUE, block[-1].value, block[-1])
    if returns:
        _allow_return(tree, filename)
    code = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return Compiled(code, value_line, assigned, uncalled)


def _allow_return(tree: ast.Module, filename: str) -> None:
    """Put the program inside a loop that runs once, and that `return` breaks out of."""
    start = _preamble_length(tree)
    _refuse_stray_jumps(tree.body, filename)
    anchor = tree.body[start]
    body = [*_replace_returns(tree.body[start:]), _at(ast.Break(), anchor)]
    tree.body[start:] = [_at(ast.While(_at(ast.Constant(True), anchor), body, []), anchor)]


def _refuse_stray_jumps(block: list[ast.stmt], filename: str) -> None:
    for statement in block:
        if isinstance(statement, (ast.Break, ast.Continue)):
            message = f"'{type(statement).__name__.lower()}' outside loop"
            raise SyntaxError(message, (filename, statement.lineno, None, None))
        for inner_block in [statement.orelse] if isinstance(statement, _LOOPS) else _blocks(statement):
            _refuse_stray_jumps(inner_block, filename)


def _replace_returns(block: list[ast.stmt]) -> list[ast.stmt]:
    """Turn `return` into `break`, which also runs `finally` blocks and which no `except` can catch."""
    replaced: list[ast.stmt] = []
    for statement in block:
        if isinstance(statement, ast.Return):
            value = statement.value or _at(ast.Constant(None), statement)
            replaced += [_assign(VALUE, value, statement), _mark_returned(True, statement)]
            replaced.append(_at(ast.Break(), statement))
        elif any(isinstance(inner, ast.Return) for inner in _top_level([statement])):
            for inner_block in _blocks(statement):
                inner_block[:] = _replace_returns(inner_block)
            replaced += _break_after(statement) if isinstance(statement, _LOOPS) else [statement]
        else:
            replaced.append(statement)
    return replaced


def _break_after(loop: ast.stmt) -> list[ast.stmt]:
    returned = _at(ast.Name(_RETURNED, ast.Load()), loop)
    return [_mark_returned(False, loop), loop, _at(ast.If(returned, [_at(ast.Break(), loop)], []), loop)]


def _mark_returned(returned: bool, anchor: ast.stmt) -> ast.stmt:
    return _assign(_RETURNED, _at(ast.Constant(returned), anchor), anchor)


def _preamble_length(tree: ast.Module) -> int:
    """Count the docstring and `__future__` imports, which must stay first."""
    futures = sum(isinstance(node, ast.ImportFrom) and node.module == "__future__" for node in tree.body)
    return futures + (ast.get_docstring(tree, clean=False) is not None)


def _block_ending_in_expression(body: list[ast.stmt]) -> list[Any]:
    block = _final_block(body)
    return block if block and isinstance(block[-1], ast.Expr) else []


def _final_block(body: list[ast.stmt]) -> list[ast.stmt]:
    match body[-1:]:
        case [ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), body=guarded)]:
            return guarded
    return body


def _last_assigned(body: list[ast.stmt]) -> str | None:
    match _final_block(body)[-1:]:
        case [ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) | ast.AugAssign(target=target)]:
            return target.id if isinstance(target, ast.Name) else ast.unparse(target)
    return None


def _uncalled_functions(tree: ast.Module) -> list[tuple[int, str]]:
    """Find a `main`, or a closing definition, that nothing else mentions."""
    return [
        (function.lineno, function.name)
        for function in tree.body
        if isinstance(function, _FUNCTIONS)
        and not function.decorator_list
        and (function.name == "main" or function is tree.body[-1])
        and not any(_mentions(other, function.name) for other in reversed(tree.body) if other is not function)
    ]


def _mentions(statement: ast.stmt, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(statement))


def _top_level(block: list[ast.stmt]) -> list[ast.stmt]:
    """List the statements that run in the module's own scope, at any depth."""
    statements = list(block)
    for statement in statements:
        for inner_block in _blocks(statement):
            statements += inner_block
    return statements


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, SCOPES):
        return []
    fields = vars(statement)
    blocks = [fields[name] for name in ("body", "orelse", "finalbody") if name in fields]
    return blocks + [clause.body for name in ("handlers", "cases") for clause in fields.get(name, ())]


def _assign(name: str, value: ast.expr, anchor: ast.stmt) -> ast.stmt:
    return _at(ast.Assign([_at(ast.Name(name, ast.Store()), anchor)], value), anchor)
