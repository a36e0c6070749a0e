"""The engine for any platform: Monty, an interpreter of a subset of Python, in a process of its own."""

import sys

if sys.version_info < (3, 11):
    raise ModuleNotFoundError('engine="monty" needs Python 3.11 or later, as Monty does')

try:
    import pydantic_monty  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('engine="monty" needs the monty extra, which is not installed') from error

from .engine import MontyEngine

__all__ = ["MontyEngine"]
