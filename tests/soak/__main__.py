"""Many sessions, every kind of tool, random timeouts, interrupts and killed workers: python -m tests.soak"""

import argparse
import logging
import tempfile
from pathlib import Path

import trio

from tests.soak.harness import soak

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--sessions", type=int, default=200)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)

if __name__ == "__main__":
    args = parser.parse_args()
    logging.getLogger("trio_tools.mcp").setLevel(logging.ERROR)  # each killed server is a warning
    with tempfile.TemporaryDirectory() as folder:
        trio.run(soak, Path(folder), args.seconds, args.sessions, args.rounds, args.seed)
