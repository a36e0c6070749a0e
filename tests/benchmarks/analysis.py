"""Programs with pandas and files, beside a fresh Python, Monty, and eryx if `pyeryx` is installed.

Every side gets a fresh sandbox for each program, and reads the same file from the host's disk. Neither peer
has pandas, so each is timed on several programs in plain Python, and its quickest counts.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import trio
from pydantic_monty import Monty, MountDir

from tests.benchmarks.figures import Figure
from trio_tools import CodeMode
from trio_tools.testing import open_test_session

REPEATS = 7
REST = 0.1  # between programs, for each side to get its next sandbox ready
SALES = [(n, f"region {n * 7 % 12}", f"item {n * 31 % 500}", n * 13 % 1000) for n in range(200_000)]

SMALL = """import pandas as pd
totals = pd.DataFrame({"k": list("abab"), "v": [1, 2, 3, 4]}).groupby("k").v.sum()
totals.to_csv("totals.csv")
print(totals.to_dict())
"""
SMALL_OUTPUT = "{'a': 4, 'b': 6}\n"
WITH_PANDAS = """import pandas as pd
types = {"region": "category", "amount": "int64"}
sales = pd.read_csv("/data/sales.csv", usecols=list(types), dtype=types, na_filter=False)
print(sorted(sales.groupby("region").amount.sum().items()))
"""
PLAIN_PANDAS = """import pandas as pd
print(sorted(pd.read_csv("/data/sales.csv").groupby("region").amount.sum().items()))
"""
BY_LINE = """def main():
    totals = {}
    for line in open("/data/sales.csv").read().splitlines()[1:]:
        _, region, _, amount = line.split(",")
        totals[region] = totals.get(region, 0) + int(amount)
    return sorted(totals.items())
print(main())
"""
BY_COLUMN = """def main():
    cells = open("/data/sales.csv").read().replace("\\n", ",").split(",")
    totals = {}
    for region, amount in zip(cells[5::4], cells[7::4]):
        totals[region] = totals.get(region, 0) + int(amount)
    return sorted(totals.items())
print(main())
"""


def grouped():
    totals = {}
    for _, region, _, amount in SALES:
        totals[region] = totals.get(region, 0) + amount
    return f"{sorted(totals.items())}\n"


def median_ms(run, code, output):
    samples = []
    for _ in range(REPEATS):
        time.sleep(REST)
        started = time.perf_counter()
        printed = run(code)
        samples.append(1000 * (time.perf_counter() - started))
        assert printed == output, printed
    return statistics.median(samples)


async def time_code_mode(data, output):
    others = set(psutil.Process().children())
    started = time.perf_counter()
    async with open_test_session(CodeMode(packages=["pandas"], read_only=[data])) as session:
        opening = 1000 * (time.perf_counter() - started)

        async def time_program(code, output):
            samples = []
            for _ in range(REPEATS):
                await trio.sleep(REST)
                started = time.perf_counter()
                result = await session.call("execute", {"code": code.replace("/data", data)})
                samples.append(1000 * (time.perf_counter() - started))
                assert result.output == output, result.text
            return statistics.median(samples)

        programs = ((SMALL, SMALL_OUTPUT), (WITH_PANDAS, output), (PLAIN_PANDAS, output))
        times = [await time_program(*each) for each in programs]
        await trio.sleep(REST)
        (server,) = set(psutil.Process().children()) - others
        worker = max(each.memory_full_info().uss for each in server.children())
        return *times, opening, worker / 1e6, server.memory_info().rss / 1e6


def time_python(folder):
    def run(code):
        return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)

    return median_ms(run, SMALL, SMALL_OUTPUT)


def time_monty(data, output):
    def run(code):
        printed = []
        with pool.checkout() as session:
            session.feed_run(code, mount=mount, print_callback=lambda stream, text: printed.append(text))
        return "".join(printed)

    with Monty() as pool, MountDir(host_path=data, virtual_path="/data", mode="read-only") as mount:
        return min(median_ms(run, code, output) for code in (BY_LINE, BY_COLUMN))


def time_eryx(data, output):
    import eryx

    def run(code):
        sandbox = factory.create_sandbox(volumes=[(data, "/data", True)])
        return sandbox.execute(code).stdout_text.rstrip("\n") + "\n"

    factory = eryx.SandboxFactory()
    return min(median_ms(run, code, output) for code in (BY_LINE, BY_COLUMN))


def measure():
    output, name = grouped(), "a group-by over a 200,000-row CSV file"
    with tempfile.TemporaryDirectory() as data:
        lines = [",".join(map(str, row)) for row in [("id", "region", "item", "amount"), *SALES]]
        Path(data, "sales.csv").write_text("\n".join(lines))
        small, tuned, plain, opening, worker, server = trio.run(time_code_mode, data, output)
        yield Figure(
            "a fresh pandas program", small, "ms", "starting Python", time_python(data), at_most=1 / 10
        )
        peers = [("Monty", time_monty(data, output), 1 / 5)]
        if find_spec("eryx"):
            peers.append(("eryx", time_eryx(data, output), 1 / 2))
    for peer, peer_time, at_most in peers:
        yield Figure(name, tuned, "ms", peer, peer_time, at_most=at_most)
        yield Figure("the same, with no options to read_csv", plain, "ms", peer, peer_time)
    yield Figure("opening, with pandas", opening, "ms")
    yield Figure("private memory of an idle worker, with pandas", worker, "MB")
    yield Figure("memory of the fork server, which workers share", server, "MB")
