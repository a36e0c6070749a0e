"""Functions for worker processes."""

import ctypes
import dataclasses
import io
import os
import signal
import subprocess
import sys
import threading
import time

import trio

from trio_tools import ToolError, tool


@dataclasses.dataclass
class Point:
    x: int
    y: int


class HttpError(Exception):
    def __init__(self, status, *, url):
        super().__init__(f"{status} from {url}")
        self.status = status


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, n: int) -> int:
        return n * self.factor


def pid() -> int:
    return os.getpid()


@tool(isolation="process")
async def decorated(refuse: bool) -> int:
    await trio.to_thread.run_sync(os.getpid)
    if refuse:
        raise ToolError("No such row.", kind="missing")
    return os.getpid()


def mirror(point: Point) -> Point:
    print("mirroring")
    return Point(point.y, point.x)


def repeat(text: str, times: int) -> str:
    return text * times


def surroundings() -> list:
    return [os.getcwd(), os.environ.get("API_KEY"), os.environ.get("MINE"), sys.stdin.read()]


def nap(seconds: float) -> str:
    time.sleep(seconds)
    return "rested"


def hang_in_c() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "300"], start_new_session=True)
    print(os.getpid())
    ctypes.PyDLL(None).sleep(300)  # Holds the GIL.


def leave(what: str) -> int:
    if what == "thread":
        threading.Thread(target=time.sleep, args=(300,)).start()
    else:
        subprocess.run("sleep 300 &", shell=True, check=True)
    return os.getpid()


def misbehave(how: str) -> object:
    match how:
        case "custom":
            raise HttpError(404, url="/a")
        case "locked":
            error = HttpError(500, url="/b")
            error.lock = threading.Lock()
            raise error
        case "local":

            class Local(KeyError):
                pass

            raise Local("k")
        case "exit":
            sys.exit(3)
        case "interrupt":
            raise KeyboardInterrupt
        case "die":
            if os.fork() == 0:
                time.sleep(300)
            os._exit(7)
        case "signal":
            os.kill(os.getpid(), signal.SIGKILL)
    return threading.Lock()


def spoil_stdout(how: str) -> None:
    if how == "buffer":
        sys.stdout.reconfigure(write_through=False)
    elif how == "replace":
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
    print(how)
    if how == "close":
        sys.stdout.close()


def rows(count: int) -> dict:
    return {"rows": ({"n": n} for n in range(count))}


def umask() -> int:
    return os.umask(0)
