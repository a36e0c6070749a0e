"""Splitting a docstring into what it says of each parameter, and all the rest."""

import re

import docstring_parser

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


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The tool's description, and each parameter's."""
    described: dict[str, str] = {}

    def take(section: re.Match[str]) -> str:
        parameters = docstring_parser.parse(f"\n{section[0]}").params
        for parameter in parameters:
            described.update(dict.fromkeys(parameter.arg_name.split(", "), parameter.description or ""))
        return "" if parameters or section[0][1:].startswith("type") else section[0]

    return _PARAMETER_SECTION.sub(take, docstring).strip(), described
