"""A shell for the model: commands that end with their call, and jobs that end with their session."""

from .outcome import ShellResult
from .toolset import Shell

__all__ = ["Shell", "ShellResult"]
