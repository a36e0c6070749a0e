"""Starting, confining and ending process trees."""

from .commands import CompletedCommand, run_process, see_out
from .environment import INHERITED_VARIABLES, check_environment
from .fork_server import ForkServer
from .isolation import WorkerPool
from .launch import Launcher, ProcessInfo, describe_exit
from .pipes import feed, relay_text
from .scratch import open_scratch_folder
from .shipping import check_importable
from .supervisor import landlock
from .tree import ProcessTree, StrPath, open_launcher, open_process_tree, signal_grace

__all__ = [
    "INHERITED_VARIABLES",
    "CompletedCommand",
    "ForkServer",
    "Launcher",
    "ProcessInfo",
    "ProcessTree",
    "StrPath",
    "WorkerPool",
    "check_environment",
    "check_importable",
    "describe_exit",
    "feed",
    "landlock",
    "open_launcher",
    "open_process_tree",
    "open_scratch_folder",
    "relay_text",
    "run_process",
    "see_out",
    "signal_grace",
]
