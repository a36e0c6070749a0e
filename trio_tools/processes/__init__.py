"""Starting, confining and ending process trees."""

from .commands import CompletedCommand, run_process, see_out
from .environment import INHERITED_VARIABLES, check_environment
from .fork_server import ForkServer
from .isolation import WorkerPool
from .launch import Launch, Launcher, PlatformTree, ProcessInfo, describe_exit, group_members
from .pipes import feed, relay_text
from .scratch import ScratchFolder, open_scratch_folder
from .shipping import check_importable
from .supervisor import landlock
from .tree import ProcessTree, StrPath, confine_launcher, open_launcher, open_process_tree, signal_grace

__all__ = [
    "INHERITED_VARIABLES",
    "CompletedCommand",
    "ForkServer",
    "Launch",
    "Launcher",
    "PlatformTree",
    "ProcessInfo",
    "ProcessTree",
    "ScratchFolder",
    "StrPath",
    "WorkerPool",
    "check_environment",
    "check_importable",
    "confine_launcher",
    "describe_exit",
    "feed",
    "group_members",
    "landlock",
    "open_launcher",
    "open_process_tree",
    "open_scratch_folder",
    "relay_text",
    "run_process",
    "see_out",
    "signal_grace",
]
