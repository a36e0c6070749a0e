"""Giving a Monty session the globals that a program expects."""

from __future__ import annotations

import builtins
import re
from importlib import resources

from pydantic_monty import MemoryFile, MontySession, OSAccess

from ..engine import Program
from .endings import STAND_INS
from .rewriting import BRIDGE

_PRELUDE = resources.files(__name__.rpartition(".")[0]).joinpath("prelude.py").read_text(encoding="utf-8")
_MAYBE_VARIABLE = re.compile(r"(?<![\w.])[a-z]+(?![\w(])")
_BUILTINS = frozenset(name for name in dir(builtins) if name.islower() and name.isalpha())


def call_the_host(call: str) -> None:
    """Never runs: Monty reports the prelude's calls of it by name."""


def load_prelude(session: MontySession) -> None:
    session.feed_run(f"import {BRIDGE}", os=OSAccess([MemoryFile(f"/{BRIDGE}.py", _PRELUDE)]))


def prepare(session: MontySession, program: Program) -> None:
    provided = {**STAND_INS, **{name: f"{BRIDGE}.Callee({name!r})" for name in program.functions}}
    lines = ["import asyncio", f"tools = {BRIDGE}_root = {BRIDGE}.connect(*{BRIDGE}_host)"]
    for name, value in provided.items():
        lines += [f"{name} = {value}", f"tools.{name} = getattr(tools, {name!r}, {name})"]
    # Where a top-level name is read further up than it is bound, as in `[id for id in ids]`, Monty reads
    # the built-in unless there is a global of that name.
    for name in _BUILTINS.intersection(_MAYBE_VARIABLE.findall(program.source)):
        lines += [f"try: {name} = {name}", "except NameError: pass"]
    session.feed_run("\n".join(lines), inputs={f"{BRIDGE}_host": (call_the_host, list(program.tools))})
