"""Runs programs on plain CPython, sharing no code with the sandbox.

Reads a JSON list of sources on standard input and writes one JSON outcome a line. Its arguments name
modules to import once, to save time.
"""

import ast
import asyncio
import dataclasses
import inspect
import io
import json
import linecache
import os
import sys
import traceback
import types

from host import FUNCTIONS, Refusal

FILENAME = "program.py"
VALUE = "the value"


class ToolError(Exception):
    pass


def as_json(value):
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def as_tool(function):
    async def call(*args, **kwargs):
        args, kwargs = as_json([args, kwargs])
        await asyncio.sleep(0)
        try:
            return as_json(function(*args, **kwargs))
        except Refusal as refusal:
            raise ToolError(str(refusal)) from None

    return call


async def hang():
    await asyncio.Event().wait()


def install_modules():
    main, tools, shop = (types.ModuleType(name) for name in ("__main__", "tools", "tools.shop"))
    sys.modules.update({module.__name__: module for module in (main, tools, shop)})
    for name, function in FUNCTIONS.items():
        setattr(shop if "." in name else tools, function.__name__, as_tool(function))
    vars(tools).update(shop=shop, hang=hang)
    vars(main).update(tools=tools, ToolError=ToolError)
    return vars(main)


def as_function(tree, namespace):
    """Python has no top-level `return`; it means what it would in a function whose names are all global."""
    wrapper = ast.parse("async def program(): global _")
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    wrapper.body[0].body[0].names += {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    wrapper.body[0].body += tree.body
    exec(compile(wrapper, FILENAME, "exec"), namespace)
    return namespace.pop("program")


def evaluate(source):
    namespace = install_modules()
    linecache.cache[FILENAME] = (len(source), None, source.splitlines(keepends=True), FILENAME)
    tree = ast.parse(source)
    if isinstance(last := tree.body[-1], ast.Expr):
        assignment = ast.Assign([ast.Name(VALUE, ast.Store())], last.value)
        tree.body[-1] = ast.fix_missing_locations(ast.copy_location(assignment, last))
    try:
        code = compile(tree, FILENAME, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        returned = asyncio.run(as_function(tree, namespace)())
        return namespace.get(VALUE, returned)
    if inspect.iscoroutine(running := eval(code, namespace)):
        asyncio.run(running)
    return namespace.get(VALUE)


def observe(source):
    printed = io.BytesIO()
    sys.stdout = sys.stderr = io.TextIOWrapper(printed, encoding="utf-8", newline="", write_through=True)
    value = error = None
    try:
        value = as_json(evaluate(source))
    except BaseException as raised:
        if not isinstance(raised, SystemExit) or raised.code:
            lines = [f.lineno for f in traceback.extract_tb(raised.__traceback__) if f.filename == FILENAME]
            error = {"type": type(raised).__name__, "message": str(raised), "line": (lines or [None])[-1]}
    return {"output": printed.getvalue().decode(), "value": value, "error": error}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        __import__(name)
    for program in json.load(sys.stdin):
        # A process each, so that no program sees what another imported or changed.
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            print(json.dumps(observe(program)), file=sys.__stdout__, flush=True)
            os._exit(0)
