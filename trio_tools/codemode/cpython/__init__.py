"""The default engine: real CPython, in forked processes that the Linux kernel confines."""

import sys

if sys.platform == "linux":
    from .engine import CPythonEngine

    __all__ = ["CPythonEngine"]
