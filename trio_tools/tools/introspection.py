"""Reading a function: through its wrappers, its annotations, which may not all resolve, and its docstring."""

import builtins
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

_NAMES_CONTEXT = re.compile(r"(?:\w+\.)*Context\b")
# The parser alone would drop warnings, examples and closing prose, which a model needs to read.
_PARAMETER_SECTION = re.compile(
    r"""
    # Google
      ^(?:Args|Arguments|Parameters|Params):[ ]*\n (?:[ \t]+.*(?:\n|\Z) | \n)+
    # NumPy: entries, their indented text and blank lines, up to the next heading or other prose
    | ^Parameters\n-+\n (?:(?!.+\n-{3}) (?:\*{0,2}\w+(?:,[ ]\w+)*(?:[ ]?:.*)? | [ \t]+.* |)(?:\n|\Z))+
    # Sphinx
    | ^[:@](?:param|type)[ ].* (?:\n[ \t]+.*)* \n?
    """,
    re.MULTILINE | re.VERBOSE,
)


class Injected:
    """Base of `Context`: a parameter of such a type is filled by the runtime, never by the model."""

    __slots__ = ()


def layers(fn: Any) -> Iterator[Any]:
    """`fn`, then what it wraps, down to the function that was written."""
    while fn is not None:
        yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        else:
            fn = fn.__func__ if inspect.ismethod(fn) else getattr(fn, "__wrapped__", None)


def innermost(fn: Callable[..., object]) -> Any:
    return list(layers(fn))[-1]


def read_signature(fn: Callable[..., object]) -> inspect.Signature:
    """With annotations resolved. Only those of parameters that a model fills have to be resolvable."""
    if sys.version_info >= (3, 14):
        import annotationlib

        signature = inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    else:
        signature = inspect.signature(fn)
    resolve = functools.partial(_resolve, innermost(fn))
    try:
        returns = resolve(signature.return_annotation)
    except NameError:
        returns = signature.empty
    parameters = []
    for parameter in signature.parameters.values():
        try:
            parameters.append(parameter.replace(annotation=resolve(parameter.annotation)))
        except NameError as error:
            written = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
            if not (is_injected(written) or _NAMES_CONTEXT.match(str(written))):
                raise TypeError(
                    f"{error}; the type of {parameter.name!r} must be importable at run time"
                ) from error
            parameters.append(parameter.replace(annotation=Injected))
    return signature.replace(parameters=parameters, return_annotation=returns)


def _resolve(fn: Any, annotation: object) -> object:
    home = sys.modules.get(getattr(fn, "__module__", ""), builtins)
    module = getattr(fn, "__globals__", None) or vars(home)
    type_parameters = {each.__name__: each for each in getattr(fn, "__type_params__", ())}
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    return get_type_hints(holder, module, type_parameters, include_extras=True)["it"]


def is_injected(annotation: object) -> bool:
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return any(map(is_injected, get_args(annotation)))
    kind: Any = origin or annotation
    if type(kind).__name__ == "TypeAliasType":  # typing's or typing_extensions'
        return is_injected(kind.__value__)
    return isinstance(kind, type) and issubclass(kind, Injected)


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The tool's description, and each parameter's."""
    described: dict[str, str] = {}

    def take(section: re.Match[str]) -> str:
        import docstring_parser  # slow to import, and many hosts never need it

        parameters = docstring_parser.parse(f"\n{section[0]}").params
        for parameter in parameters:
            described.update(dict.fromkeys(parameter.arg_name.split(", "), parameter.description or ""))
        if parameters or section[0].startswith((":type", "@type")):
            return ""
        return section[0]  # it only looked like a list of parameters

    return _PARAMETER_SECTION.sub(take, docstring).strip(), described
