"""What a model reads when a program ends: what happened, at which line, and what to do about it."""

import re
import sys

from ..results import ErrorInfo, Reply, Status
from ..tools import nearest
from .callees import SEARCH, Callees
from .engine import Ending, Raised, Remark, Returned, Stalled, WorkerError
from .limits import MAX_OUTPUT, MAX_OUTPUT_LINES, Options
from .workspace import LIMITS, Access

_REFUSALS = ("PermissionError", "FileNotFoundError", "gaierror", "URLError")
_NO_ACCESS = "A program has no files, network or processes of its own: use a tool for that."
_NO_MODES = "A program cannot make links, or change a file's mode or times."
_MAKE_ROOM = "Delete files that are not needed, in a program that writes nothing, and then write less."
_CATCH = "To go on after such a failure, catch ToolError."
_FAILURES = {
    "invalid_input": ("invalid_input", f"Check the tool's stub; `await {SEARCH}(name)` shows it whole."),
    "invalid_output": ("invalid_output", "The fault is the tool's: try a different way."),
    "unknown_tool": ("unknown_tool", ""),
    "denied": ("tool_failure", "Do not repeat that call: try a different way, or ask the user."),
    "timeout": ("tool_failure", f"Ask that tool for a smaller piece of work. {_CATCH}"),
}
_LIMITS = {
    "compute_limit": (
        "The program was stopped after computing for its limit of {0.compute_time:g} s.",
        "Look for an endless loop, or do less work.",
    ),
    "memory_limit": (
        "The program needed more than its limit of {0.memory_in_words} of memory.",
        "Work through the data in smaller pieces.",
    ),
    "output_limit": (
        f"The program printed more than its limit of {MAX_OUTPUT:,} characters "
        f"or {MAX_OUTPUT_LINES:,} lines.",
        "Look for an endless loop, or print a summary.",
    ),
    "workspace_limit": (f"The program's files passed their limits of {LIMITS}.", _MAKE_ROOM),
}
_HINTS_BY_KIND = {
    "call_limit": "Ask for more in each call, or split the work among several programs.",
    "worker_crash": "Try a simpler program, with less data at once and no very deep recursion or ctypes.",
    "sandbox_unavailable": "Nothing ran, and the fault is not the program's.",
}
# Each pattern is matched at the start of "Type: message", and its groups fill in the hint.
_HINTS_BY_TEXT = {
    "EOFError:": "A program has no standard input.",
    "RecursionError:": "Check that the recursion ends, or write it as a loop.",
    "OSError: .*File too large": _MAKE_ROOM,
    ".*Passing coroutines is forbidden": "Wrap each in `asyncio.create_task(...)`, or use `asyncio.gather`.",
    "(TypeError|AttributeError): .*coroutine": (
        "A call gives its result only when awaited: write `await tools.name(...)`."
    ),
    # Only on Monty, where a method can only be called.
    f"AttributeError: 'dict' object .*'({'|'.join(dir(dict))})'": (
        r"A method is not a value here: write `lambda x: d.\1(x)`."
    ),
    "AttributeError: 'dict' object ": 'Results are plain dicts: write `item["key"]`.',
    ".*(string indices must be|'str' object has no attribute '(get|items|keys|values)')": (
        "That value is text. If a tool gave JSON as text, parse it first: `json.loads(text)`."
    ),
}
_HINTS_BY_NAME = {
    "true": "In Python that is `True`.",
    "false": "In Python that is `False`.",
    "null": "In Python that is `None`.",
    "help": f"`await {SEARCH}(name)` shows a tool's stub and description.",
}


def located(remark: Remark) -> str:
    return f"Line {remark.line}: {remark.text}" if remark.line else remark.text


def reply_for(ending: Ending, callees: Callees, options: Options) -> Reply:
    if isinstance(ending, Returned):
        return _returned(ending)
    if isinstance(ending, Stalled):
        return _stalled(ending)
    if ending.kind == "memory_limit":
        return passed_limit(ending.kind, options, ending.line, ending.traceback)
    kind, hint = _kind_and_hint(ending, callees, options.access)
    what = f"{ending.type}: {ending.message}".removesuffix(": ")
    if ending.kind == "unknown_tool":
        what = callees.no_such_tool(ending.name or "")
    if not ending.has_run:
        hint = f"Nothing ran. {hint}"
    return _failed(kind, ending.line, what, hint, ending.traceback)


def passed_limit(kind: str, options: Options, line: int | None = None, traceback: str = "") -> Reply:
    what, hint = _LIMITS[kind]
    status = Status.TIMEOUT if kind == "compute_limit" else Status.FAILED
    return _failed(kind, line, what.format(options), hint, traceback, status=status)


def worker_lost(error: WorkerError, options: Options) -> Reply:
    if error.kind in _LIMITS:
        return passed_limit(error.kind, options)
    return _failed(error.kind, error.line, str(error), _HINTS_BY_KIND.get(error.kind, ""))


def not_resumed(reason: str) -> Reply:
    what = f"The program waited for an answer, and could not be resumed: {reason.removesuffix('.')}."
    hint = "To finish its work, write a new program that leaves out the calls that were done."
    return _failed("host_stopped", None, what, hint, status=Status.INTERRUPTED)


def _returned(ending: Returned) -> Reply:
    if ending.value is None and ending.assigned:
        name = ending.assigned
        return Reply(
            text=f"The program has no value: its last statement assigns to `{name}`. "
            f"To see a value, end a program with an expression such as `{name}`."
        )
    return Reply(ending.value)


def _stalled(ending: Stalled) -> Reply:
    return _failed(
        "stalled",
        ending.waits[0].line if ending.waits else None,
        "The program stalled: it awaits something that no call, timer or task can ever complete.",
        "Repeating it would stall again. "
        "Look for a Future, Event, Queue or lock that nothing sets, or for tasks that await each other.",
        "\n".join(f"Waiting at line {wait.line}: {wait.text}" for wait in ending.waits),
        status=Status.STALLED,
    )


def _kind_and_hint(error: Raised, callees: Callees, access: Access) -> tuple[str, str]:
    if error.kind == "unknown_tool":
        return error.kind, ""
    if error.failure is not None:
        return _FAILURES.get(error.failure, ("tool_failure", _CATCH))
    if error.kind == "parse_error":
        return error.kind, "Nothing ran. Send only Python source, with this corrected."
    if error.kind == "unusable_value":
        return error.kind, "Use plain data: dicts, lists, strings, numbers, booleans and None."
    return error.kind, _hint(error, callees, access)


def _hint(error: Raised, callees: Callees, access: Access) -> str:
    if error.type == "ModuleNotFoundError" or (error.type == "ImportError" and access.packages):
        return _hint_for_module(error.name or "", access)
    if error.type in _REFUSALS:
        return f"{access.files_in_words} {_NO_MODES}" if access.has_files else _NO_ACCESS
    if error.type == "NameError" and error.name:
        return _hint_for_name(error.name, callees)
    if "unhashable type: 'list'" in error.message and "gather(" in error.traceback:
        return "If that list went to `asyncio.gather`, unpack it: `asyncio.gather(*calls)`."
    for pattern, hint in _HINTS_BY_TEXT.items():
        if found := re.match(pattern, f"{error.type}: {error.message}"):
            return found.expand(hint)
    return "Correct the program, leaving out calls that have already done their work."


def _hint_for_module(name: str, access: Access) -> str:
    if name == "nest_asyncio":
        return "Leave it out: `asyncio.run` and top-level `await` work here without it."
    if name.partition(".")[0] in sys.stdlib_module_names:
        return "That module is not available here: do without it."
    return f'{access.packages_in_words} Use a tool instead: `await {SEARCH}("keywords")` finds them.'


def _hint_for_name(name: str, callees: Callees) -> str:
    if name in sys.stdlib_module_names and name not in callees.catalog.paths:
        return f"Add `import {name}`."
    if name in _HINTS_BY_NAME and name not in callees.catalog.paths:
        return _HINTS_BY_NAME[name]
    if any(path.startswith(f"{name}.") for path in callees.paths):
        return f"Its tools are under `tools.{name}`."
    if meant := nearest(name, callees.paths):
        return f"If you meant the tool, write `await tools.{meant}(...)`."
    return "Define it in this program before using it."


def _failed(
    kind: str, line: int | None, what: str, hint: str, details: str = "", *, status: Status = Status.FAILED
) -> Reply:
    message = f"{located(Remark(line, what))}\n{hint}".rstrip()
    return Reply(text=details.rstrip(), status=status, error=ErrorInfo(kind, message, line))
