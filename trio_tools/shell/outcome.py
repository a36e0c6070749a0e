"""What the shell's tools return."""

from typing_extensions import TypedDict

KEPT_OUTPUT = 1024 * 1024


class ShellResult(TypedDict):
    """Output (stdout and stderr together), the exit code once there is one, and a background job's number."""

    output: str
    exit_code: int | None
    job: int | None
