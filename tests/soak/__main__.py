"""Many sessions, every kind of tool, questions, timeouts, interrupts and kills: python -m tests.soak"""

import argparse
import logging
from contextlib import ExitStack

import trio

from tests.soak.harness import soak
from tests.support.postgres import temporary_postgres

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--sessions", type=int, default=200)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--journal", choices=["sqlite", "postgres"], default="sqlite")

if __name__ == "__main__":
    args = parser.parse_args()
    logging.getLogger("trio_tools.mcp").setLevel(logging.ERROR)  # each killed server is a warning
    with ExitStack() as exits:
        url = None
        if args.journal == "postgres":
            server = exits.enter_context(temporary_postgres())
            server.start()
            url = server.new_url()
        trio.run(soak, args.seconds, args.sessions, args.rounds, args.seed, url)
