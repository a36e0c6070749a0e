"""The fork server and its workers: the code on the far side of the sandbox.

It runs in an interpreter of its own, under the name `worker`, and imports nothing of the host. The host
trusts none of it once a program has run, so what it enforces is only there to give good error messages.
"""

__all__: list[str] = []
