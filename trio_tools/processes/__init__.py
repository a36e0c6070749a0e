"""Starting, confining and ending process trees."""

from . import toolchains
from .commands import CompletedCommand, run_process, wait_and_end
from .environment import INHERITED_VARIABLES, check_environment
from .fork_server import ForkServer
from .isolation import WorkerPool
from .launch import Launcher, ProcessInfo, ProcessTree, describe_exit, group_members, is_alive
from .links import links_in
from .pipes import feed, relay_text
from .scratch import ScratchFolder, is_ours, open_scratch_folder, scratch_root, sweep_scratch_folders
from .shipping import check_importable
from .supervisor import landlock
from .supervisor.kernel import adopt_orphans
from .tree import StrPath, confine_launcher, open_launcher, open_process_tree, signal_grace

__all__ = [
    "INHERITED_VARIABLES",
    "CompletedCommand",
    "ForkServer",
    "Launcher",
    "ProcessInfo",
    "ProcessTree",
    "ScratchFolder",
    "StrPath",
    "WorkerPool",
    "adopt_orphans",
    "check_environment",
    "check_importable",
    "confine_launcher",
    "describe_exit",
    "feed",
    "group_members",
    "is_alive",
    "is_ours",
    "landlock",
    "links_in",
    "open_launcher",
    "open_process_tree",
    "open_scratch_folder",
    "relay_text",
    "run_process",
    "scratch_root",
    "signal_grace",
    "sweep_scratch_folders",
    "toolchains",
    "wait_and_end",
]
