"""A tool: a function, what a model is told about it, and how it is to be run."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, TypeAlias, overload

from typing_extensions import ParamSpec, Self, TypedDict, TypeVar, Unpack

from ..settings import check_seconds
from .arguments import Parameters, SchemaParameters
from .dialects import read_schema
from .introspection import layers
from .signature import SignatureParameters

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Q = ParamSpec("Q")
S = TypeVar("S")

_FRAMEWORKS = {"pydantic_ai": "pydantic-ai", "agents": "openai-agents", "langchain_core": "LangChain"}
_FOREIGN_CLASSES = {"Tool", "AbstractToolset", "FunctionTool", "MCPServer", "BaseTool", "BaseToolkit"}

Offer: TypeAlias = "Callable[[Tool, Sequence[Tool], Mapping[str, Tool]], Sequence[Tool]]"
"""Given its own tool, the list offered so far and all that a session may call: the list to offer."""


class ToolOptions(TypedDict, total=False):
    """The options of `tool` and `Tool.from_schema`. `Tool` explains each."""

    description: str | None
    timeout: float | None
    stall_after: float | None
    sequential: bool
    shield: bool
    isolation: Literal["process"] | None
    metadata: Mapping[str, Any] | None
    kind: Literal["tool", "task", "program"]
    offer: "Offer | None"


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool(Generic[P, R]):
    """Made by `tool` or `Tool.from_schema`. Calling it calls the plain function, with no runtime."""

    fn: Callable[P, R] = field(repr=False)
    name: str
    """A dot in it makes a namespace."""
    parameters: Parameters = field(repr=False)
    description: str = ""
    output_schema: Mapping[str, Any] | None = field(default=None, repr=False)
    timeout: float | None = None
    """Seconds. `None` inherits; `0` or `math.inf` is no limit."""
    stall_after: float | None = None
    """The stall tracker's window. `None` inherits; `0` or `math.inf` turns it off."""
    sequential: bool = False
    """A barrier among its siblings, and never run twice at once in a session."""
    shield: bool = False
    """Never cancel it once it has started. Its result is still on time, and a late one follows."""
    isolation: Literal["process"] | None = None
    """`"process"` runs it in a worker process that can be killed."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """For the host's hooks. The model never sees it."""
    kind: Literal["tool", "task", "program"] = "tool"
    """`Timeouts.task` applies to a `"task"`. A `"program"` spends no inherited time on nested calls."""
    offer: "Offer | None" = field(default=None, repr=False)
    """Rewrites `session.tools`, for a tool that hides or describes others."""
    runner: Callable[[Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]] | None = field(
        default=None, repr=False
    )
    """Awaits the function somewhere else, as `on_asyncio` does: `runner(ctx, run)` must await `run(ctx)`."""
    can_write: Callable[[Path], bool] | None = field(default=None, repr=False)
    """Whether a model could change a file through it. No question is stored in a journal that it could."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable() and self.name.strip()):
            raise ValueError(f"a tool's name must be printable text, not {self.name!r}")
        for setting in ("timeout", "stall_after"):
            vars(self)[setting] = check_seconds(f"{setting} of tool {self.name!r}", getattr(self, setting))
        if self.isolation not in (None, "process"):
            raise ValueError(f"isolation of tool {self.name!r} must be 'process' or None: {self.isolation!r}")
        if self.kind not in ("tool", "task", "program"):
            raise ValueError(f"kind of tool {self.name!r} must be 'tool', 'task' or 'program': {self.kind!r}")
        if self.isolation and self.parameters.wants_context:
            raise TypeError(f"tool {self.name!r} cannot take a Context: it runs in another process")
        if inspect.isgeneratorfunction(self.fn) or inspect.isasyncgenfunction(self.fn):
            raise TypeError(f"tool {self.name!r} is a generator: return a value, and stream with ctx.write()")
        if self.output_schema is not None:
            vars(self)["output_schema"] = read_schema(self.output_schema)
        name = getattr(self.fn, "__name__", self.name)
        vars(self).update(__doc__=self.fn.__doc__, __name__=name, __wrapped__=self.fn)

    @classmethod
    def from_schema(
        cls,
        handler: Callable[..., Any],
        *,
        name: str,
        input_schema: Mapping[str, Any],
        output_schema: Mapping[str, Any] | None = None,
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool from a JSON Schema in any dialect. `handler` takes `(arguments)` or `(arguments, ctx)`."""
        parameters = SchemaParameters(handler, input_schema, name)
        return Tool(
            fn=handler, name=name, parameters=parameters, output_schema=output_schema, **_set(options)
        )

    @property
    def input_schema(self) -> Mapping[str, Any]:
        """What the model may send. Like `output_schema`, it is in the form that `read_schema` gives."""
        return self.parameters.schema

    @functools.cached_property
    def is_async(self) -> bool:
        """Whether the function runs on the event loop, and not in a thread."""
        # A plain wrapper may run an async function to its end, so only these are looked through.
        transparent = (functools.partial, types.MethodType, Tool)
        fn = next(each for each in layers(self.fn) if not isinstance(each, transparent))
        return any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))

    def replace(self, **changes: Any) -> Self:
        """A copy with other options."""
        return dataclasses.replace(self, **changes)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: object = None) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[S, Q], R]", instance: S, owner: object = None) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: object = None) -> Self: ...
    def __get__(self, instance: object, owner: object = None) -> "Tool[..., R]":
        """Lets `@tool` decorate a method."""
        first_parameter = next(iter(self.input_schema.get("properties", ())), None)
        if instance is None or first_parameter not in ("self", "cls"):
            return self
        method = types.MethodType(self.fn, instance)
        return self.replace(fn=method, parameters=SignatureParameters(method, self.name))


@overload
def tool(fn: Callable[P, R], /, *, name: str | None = None, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    fn: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> object:
    """Make an async or sync function a tool, described by its signature and docstring.

    An async tool is cancelled at its deadline. A sync tool runs in a thread, which is never interrupted:
    it hears of a cancellation through `Context.on_cancel` or `trio.from_thread`, or else it lingers.
    """
    if fn is None:
        return functools.partial(tool, name=name, **options)
    if isinstance(fn, Tool):
        return fn.replace(name=name or fn.name, **_set(options))
    refuse_foreign(fn)
    if not callable(fn):
        raise TypeError(f"tool() takes a function, not {fn!r}; give a name as name=...")
    if name is None:
        name = next((each.__name__ for each in layers(fn) if hasattr(each, "__name__")), None)
        if name is None or name == "<lambda>":
            raise TypeError(f"{fn!r} has no name of its own: use tool(fn, name=...)")
    parameters = SignatureParameters(fn, name)
    settings = {"description": parameters.description, **_set(options)}
    return Tool(fn=fn, name=name, parameters=parameters, output_schema=parameters.output_schema(), **settings)


def refuse_foreign(source: object) -> None:
    """Another framework's tool or toolset may be callable, or a context manager, but not in our sense."""
    for cls in type(source).__mro__:
        package = cls.__module__.partition(".")[0]
        # The name of the class matters too, since `agents` may be a package of the user's own.
        if package in _FRAMEWORKS and cls.__name__ in _FOREIGN_CLASSES:
            raise TypeError(
                f"this {type(source).__name__} belongs to {_FRAMEWORKS[package]}; "
                'wrap it as "Their tools" in notes/asyncio.md shows'
            )


def _set(options: ToolOptions) -> dict[str, Any]:
    """The options that were set, by name."""
    unknown = options.keys() - ToolOptions.__annotations__.keys()
    if unknown:
        raise TypeError(
            f"unknown tool option {min(unknown)!r}; there are: {', '.join(ToolOptions.__annotations__)}"
        )
    return {option: value for option, value in options.items() if value is not None}
