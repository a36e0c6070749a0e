"""The program of a worker process, which runs the host's functions one at a time.

It is run by path, and finds the library only once a request has set `sys.path`. Standard input is a
socket to the host. A frame on it is an eight-byte length, then a pickle. A reply has two: how the
call went, then its value or error, which the host may be unable to load.
"""

from __future__ import annotations

import copyreg
import importlib.machinery
import importlib.util
import io
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

LENGTH_SIZE = 8
MAIN_ALIAS = "__mp_main__"  # As in multiprocessing: any name but `__main__` keeps a script's guard shut.
IMPORTING = "TRIO_TOOLS_WORKER_IMPORTING"


def frame(*parts: bytes) -> list[bytes]:
    """Not joined, since a part may be very large."""
    return [sum(map(len, parts)).to_bytes(LENGTH_SIZE, "big"), *parts]


def _load_file(name: str, path: str, package: str | None) -> None:
    loader = importlib.machinery.SourceFileLoader(MAIN_ALIAS if name == "__main__" else name, path)
    if loader.name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    if name == "__main__":
        # As in the host: relative imports go by these, and so does `multiprocessing`.
        stem = os.path.splitext(os.path.basename(path))[0]
        module.__package__ = package
        module.__spec__ = importlib.machinery.ModuleSpec(f"{package}.{stem}", loader) if package else None
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[loader.name]
        raise


class _ReplyPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # By default an exception is rebuilt as `cls(*args)`, which most custom signatures get wrong.
        kind: Any = type(obj)
        custom = isinstance(obj, BaseException) and isinstance(kind.__init__, types.FunctionType)
        if custom and kind.__reduce__ is BaseException.__reduce__:
            return copyreg.__newobj__, (kind, *obj.args), vars(obj)  # type: ignore[attr-defined]
        return NotImplemented


def _dumps(obj: object) -> bytes:
    buffer = io.BytesIO()
    _ReplyPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


def _survives_pickling(obj: object) -> bool:
    try:
        pickle.loads(_dumps(obj))
    except Exception:
        return False
    return True


def _portable(error: BaseException) -> BaseException:
    """`error`, or failing that its message and what else can be pickled, as the nearest class that can."""
    if not isinstance(error, Exception | SystemExit):  # It must not pass for the host's own Ctrl-C.
        return RuntimeError(f"the function raised {error!r}")
    if _survives_pickling(error):
        return error
    for kind in type(error).__mro__:
        if issubclass(kind, BaseException):
            with suppress(TypeError):
                stand_in = kind.__new__(kind)
                stand_in.args = (str(error),)
                vars(stand_in).update(
                    {key: value for key, value in vars(error).items() if _survives_pickling(value)}
                )
                if _survives_pickling(stand_in):
                    return stand_in
    raise AssertionError("BaseException itself can be pickled")


def _unpack(request: bytes) -> Any:
    sys.path[:], sys.argv[:], cwd, files, body = pickle.loads(request)
    os.chdir(cwd)
    os.environ[IMPORTING] = "1"
    try:
        for name, (path, package) in files.items():
            _load_file(name, path, package)
        return pickle.loads(body)
    finally:
        os.environ.pop(IMPORTING, None)


def _call(fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    value = fn(*args, **kwargs)
    if not isinstance(value, Coroutine):
        return value
    import trio

    return trio.run(lambda: value)


def _has_children() -> bool:
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        elif sys.platform != "win32":
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _busy_threads() -> set[threading.Thread]:
    # Trio keeps finished threads for reuse, and gives them back this name.
    return {thread for thread in threading.enumerate() if not thread.name.startswith("Trio thread ")}


def _flush(stdout: object) -> bool:
    """Send what was printed, or it would turn up in another call. False if `stdout` no longer serves."""
    try:
        sys.stdout.flush()
    except Exception:
        return False
    return sys.stdout is stdout


def _answer(request: bytes) -> list[bytes]:
    threads = _busy_threads()
    stdout = sys.stdout
    trace = ""
    outcome = "unloadable"  # What an exception would mean, at each step.
    try:
        fn, args, kwargs, as_data, prepare = _unpack(request)
        prepare()
        threads = _busy_threads()  # What the imports started or replaced may stay.
        stdout = sys.stdout
        outcome = "raised"
        value = None if args is None else as_data(_call(fn, args, kwargs))
        outcome = "unpicklable"
        body = _dumps(value)
        outcome = "returned"
    except BaseException as error:
        body = _dumps(_portable(error))
        trace = traceback.format_exc()
    left_running = _has_children() or not _busy_threads() <= threads
    reusable = _flush(stdout) and not left_running
    return frame(pickle.dumps((outcome, trace, left_running, reusable)), body)


def main() -> None:
    pid = os.getpid()
    with open(os.dup(0), "rb") as requests, open(os.dup(0), "wb") as replies:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        while size := int.from_bytes(requests.read(LENGTH_SIZE), "big"):
            reply = _answer(requests.read(size))
            if os.getpid() != pid:  # The function forked, and returned in both processes.
                os._exit(0)
            replies.writelines(reply)
            replies.flush()


if __name__ == "__main__":
    main()
