"""A tool as a typed Python stub."""

import ast
from collections.abc import Container, Mapping
from dataclasses import dataclass

from ...tools import Tool, aliases, flatten
from .annotations import Annotator, Detail, Schema, as_one_object, remark
from .names import to_identifier
from .prose import docstring, first_sentence, paragraphs


@dataclass(frozen=True)
class Stub:
    function: str
    classes: Mapping[str, str]

    def __str__(self) -> str:
        return "\n".join([*self.classes.values(), self.function])


def parameter_names(tool: Tool) -> dict[str, str]:
    """Each parameter's name in the stub, mapped to its name in the schema, in positional order."""
    spelled = aliases(_arguments(tool)["properties"], clean=to_identifier)
    return {alias: name for name, alias in spelled.items()}


def keywords_of(tool: Tool) -> list[str] | None:
    """Every keyword that a call may have, by either name; `None` if its schema allows others."""
    schema = _arguments(tool)
    if schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return None
    names = parameter_names(tool)
    return list(dict.fromkeys([*names, *names.values()]))


def write_stub(path: str, tool: Tool, detail: Detail, taken: Container[str] = ()) -> Stub:
    """The stub of the tool at `path`. Its classes have none of the names in `taken`."""
    name = path.rpartition(".")[2]
    annotator = Annotator(detail, owner=path, taken=taken)
    parameters = ", ".join(_parameters(tool, annotator))
    if tool.parameters.is_typed:
        annotator.keep_numbers()
    output = tool.output_schema or {}
    signature = f"async def {name}({parameters}) -> {annotator.annotate(output, output, f'{name} result')}:"
    lines = _documentation(tool) if detail.remarks else [first_sentence(tool.description, 160)]
    body = f"\n{docstring(lines)}" if any(lines) else " ..."
    return Stub(signature + body, annotator.classes)


def _arguments(tool: Tool) -> Schema:
    return as_one_object(flatten(tool.input_schema, tool.input_schema), tool.input_schema)


def _parameters(tool: Tool, annotator: Annotator) -> list[str]:
    schema = _arguments(tool)
    names = parameter_names(tool)
    parameters: list[str] = []
    after_optional = by_keyword = False
    for spelled, name in names.items():
        field = schema["properties"][name]
        parameter = f"{spelled}: {annotator.annotate(field, tool.input_schema, name)}"
        if name not in schema["required"]:
            parameter += f" = {_default(field)}"
            after_optional = True
        elif after_optional and not by_keyword:
            parameters.append("*")
            by_keyword = True
        parameters.append(parameter)
    extra = schema.get("additionalProperties")
    if extra or extra == {}:
        rest = "kwargs"
        while rest in names:
            rest += "_"
        parameters.append(f"**{rest}: {annotator.annotate(extra, tool.input_schema, 'extra')}")
    return parameters


def _default(field: Schema | bool) -> str:
    text = repr(... if isinstance(field, bool) else field.get("default", ...))
    try:
        ast.literal_eval(text if len(text) <= 60 else "")
    except (ValueError, SyntaxError):
        return "..."
    return text


def _documentation(tool: Tool) -> list[str]:
    properties = _arguments(tool)["properties"]
    remarks = {
        spelled: remark(properties[name], tool.input_schema)
        for spelled, name in parameter_names(tool).items()
    }
    return paragraphs(tool.description, 4000) + [f"{name}: {text}" for name, text in remarks.items() if text]
