"""Saying how a process ended."""

import signal


def describe_exit(returncode: int) -> str:
    """Such as "exited with code 1" or "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"
