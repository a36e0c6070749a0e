"""Starting and ending process trees."""

from .environment import INHERITED_VARIABLES, check_environment
from .launch import Launcher, ProcessInfo
from .tree import ProcessTree, open_launcher, open_process_tree

__all__ = [
    "INHERITED_VARIABLES",
    "Launcher",
    "ProcessInfo",
    "ProcessTree",
    "check_environment",
    "open_launcher",
    "open_process_tree",
]
