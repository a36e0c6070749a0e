"""Python spellings for the names of tools, parameters and types."""

import keyword
import re
import unicodedata


def is_identifier(name: str) -> bool:
    """Whether a program can write `name` and mean exactly that.

    Python normalizes non-ASCII names, and mangles or reserves those with two leading underscores,
    which a lone `_` would have once an alias's suffix is added.
    """
    return (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and not f"{name}_".startswith("__")
        and (name.isascii() or unicodedata.is_normalized("NFKC", name))
    )


def to_identifier(name: str) -> str:
    if is_identifier(name):
        return name
    word = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    word = word.lstrip("_") or "unnamed"
    if keyword.iskeyword(word):
        return f"{word}_"
    return word if word.isidentifier() else f"_{word}"


def to_path(name: str) -> str:
    return ".".join(map(to_identifier, name.split(".")))


def to_class_name(hint: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", hint))[:60]
    return name if name[:1].isalpha() and not keyword.iskeyword(name) else f"Item{name}"
