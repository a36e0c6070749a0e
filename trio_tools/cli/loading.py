"""Reading the user's program and tools."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import ModuleType

from .. import Tool, ToolSource
from ..tools import nearest


class UsageError(Exception):
    """Something named on the command line cannot be used."""


def read_program(path: str) -> str:
    """The source as Python itself would read it: byte-order mark, coding line and line ends."""
    try:
        return importlib.util.decode_source(
            sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        )
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, UnicodeError) as error:
        raise UsageError(f"cannot decode {path}: {error}. Save it as UTF-8, or add a coding line.") from None


def load_tools(spec: str) -> list[ToolSource]:
    """`module:attribute` is a tool, function or toolset, or a list of them; `module` is its `@tool`s."""
    where, _, attribute = spec.rpartition(":") if ":" in spec and not spec.endswith(".py") else (spec, "", "")
    module = import_module(where)
    if not attribute:
        if found := list(dict.fromkeys(each for each in vars(module).values() if isinstance(each, Tool))):
            return [*found]
        raise UsageError(f"{where} has no @tool; name a function or a list, as in {where}:tools")
    if not hasattr(module, attribute):
        meant = nearest(attribute, dir(module))
        raise UsageError(f"{where} has no {attribute!r}" + (f"; did you mean {meant!r}?" if meant else ""))
    value = getattr(module, attribute)
    if callable(value) or isinstance(value, AbstractAsyncContextManager):
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    raise UsageError(f"{spec} is {type(value).__name__}, not a tool, a function, a toolset or a list of them")


def import_module(where: str) -> ModuleType:
    folder, name = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {where}: {error}") from None
    except Exception:
        raise UsageError(f"cannot import {where!r}:\n{traceback.format_exc(limit=-1).rstrip()}") from None
    if where.endswith(".py") and Path(module.__file__ or "").resolve() != Path(where).resolve():
        raise UsageError(f"cannot import {where}: another module is already named {name!r}; rename the file")
    return module
