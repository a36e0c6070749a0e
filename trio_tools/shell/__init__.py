"""A shell for the model: commands that end with their call, and jobs that end with their session."""

from .toolset import Shell, ShellResult

__all__ = ["Shell", "ShellResult"]
