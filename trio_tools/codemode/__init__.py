"""Code mode: a model writes a Python program, and the program calls the tools."""

from .toolset import CodeMode

__all__ = ["CodeMode"]
