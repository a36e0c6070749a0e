"""Starting and ending process trees."""

from .commands import CompletedCommand, run_process
from .environment import INHERITED_VARIABLES, check_environment
from .exits import describe_exit
from .isolation import WorkerPool
from .launch import Launcher, ProcessInfo
from .pipes import feed, relay_text
from .shipping import check_importable, pack_call, unpack_reply
from .supervisor import landlock
from .tree import ProcessTree, StrPath, open_launcher, open_process_tree, signal_grace
from .workers import Answer, Worker, open_worker

__all__ = [
    "INHERITED_VARIABLES",
    "Answer",
    "CompletedCommand",
    "Launcher",
    "ProcessInfo",
    "ProcessTree",
    "StrPath",
    "Worker",
    "WorkerPool",
    "check_environment",
    "check_importable",
    "describe_exit",
    "feed",
    "landlock",
    "open_launcher",
    "open_process_tree",
    "open_worker",
    "pack_call",
    "relay_text",
    "run_process",
    "signal_grace",
    "unpack_reply",
]
