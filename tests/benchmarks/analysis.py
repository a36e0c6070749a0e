"""Programs with packages and files, beside plain CPython, Monty, and eryx if `pyeryx` is installed.

Every sandbox is fresh unless a row says otherwise, and all sides read the same file from the host's disk.
Neither Monty nor eryx has packages, so each is timed on several plain programs, and its quickest counts.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from typing import NamedTuple

import duckdb
import psutil
import trio
from pydantic_monty import Monty, MountDir

from tests.benchmarks.figures import Figure
from trio_tools import CodeMode
from trio_tools.testing import open_test_session

REPEATS = 9
REST = 0.1  # between programs, for each side to get its next sandbox ready
SALES = [(n, f"region {n * 7 % 12}", f"item {n * 31 % 500}", n * 13 % 1000) for n in range(200_000)]

SMALL = """import pandas as pd
totals = pd.DataFrame({"k": list("abab"), "v": [1, 2, 3, 4]}).groupby("k").v.sum()
totals.to_csv("totals.csv")
print(totals.to_dict())
"""
SMALL_OUTPUT = "{'a': 4, 'b': 6}\n"
WITH_PANDAS = """import pandas as pd
print(sorted(pd.read_csv("/data/sales.csv").groupby("region").amount.sum().items()))
"""
WITH_POLARS = """import polars as pl
sales = pl.scan_csv("/data/sales.csv")
print(sorted(sales.group_by("region").agg(pl.col("amount").sum()).collect().rows()))
"""
MAKE_PARQUET = """copy (
    select n as id, 'region ' || n * 7 % 12 as region, 'item ' || n * 31 % 500 as item,
        n * 13 % 1000 as amount
    from range(5000000) as numbers(n)
) to '/data/sales.parquet'"""
PARQUET_QUERIES = {
    "polars": WITH_POLARS.replace("csv", "parquet"),
    "duckdb": """import duckdb
query = "select region, sum(amount) from '/data/sales.parquet' group by region order by region"
print(duckdb.connect().sql(query).fetchall())
""",
}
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


def grouped(sales):
    totals = {}
    for _, region, _, amount in sales:
        totals[region] = totals.get(region, 0) + amount
    return f"{sorted(totals.items())}\n"


class Timing(NamedTuple):
    wall: float
    cpu: float
    """Of this process and all below it, so getting the next sandbox ready counts too."""


def cpu_seconds():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def timed(run, code, output):
    assert await run(code) == output
    await trio.sleep(REST)
    samples = []
    used = cpu_seconds()
    for _ in range(REPEATS):
        started = time.perf_counter()
        printed = await run(code)
        samples.append(time.perf_counter() - started)
        assert printed == output, printed
        await trio.sleep(REST)
    return Timing(1000 * statistics.median(samples), 1000 * (cpu_seconds() - used) / REPEATS)


def compared(name, ours, peer, theirs):
    return [
        Figure(name, ours.wall, "ms", peer, theirs.wall),
        Figure("the same, in CPU", ours.cpu, "ms", peer, theirs.cpu),
    ]


async def time_code_mode(data, package, code, output, **options):
    async def run(code):
        return (await session.call("execute", {"code": code.replace("/data", data)})).output

    async with open_test_session(CodeMode(packages=[package], read_only=[data], **options)) as session:
        return await timed(run, code, output)


async def time_monty(data, output):
    async def run(code):
        printed = []
        with pool.checkout() as session:
            session.feed_run(code, mount=mount, print_callback=lambda stream, text: printed.append(text))
        return "".join(printed)

    with Monty() as pool, MountDir(host_path=data, virtual_path="/data", mode="read-only") as mount:
        return min([await timed(run, code, output) for code in (BY_LINE, BY_COLUMN)])


async def time_eryx(data, output):
    import eryx

    async def run(code):
        sandbox = factory.create_sandbox(volumes=[(data, "/data", True)])
        return sandbox.execute(code).stdout_text.rstrip("\n") + "\n"

    factory = eryx.SandboxFactory()
    return min([await timed(run, code, output) for code in (BY_LINE, BY_COLUMN)])


async def group_by(data):
    lines = [",".join(map(str, row)) for row in [("id", "region", "item", "amount"), *SALES]]
    await trio.Path(data, "sales.csv").write_text("\n".join(lines))
    output = grouped(SALES)
    monty = await time_monty(data, output)
    fresh = await time_code_mode(data, "polars", WITH_POLARS, output)
    kept = await time_code_mode(data, "polars", WITH_POLARS, output, keep_state=True)
    pandas = await time_code_mode(data, "pandas", WITH_PANDAS, output)
    figures = [
        *compared("a group-by over a 200,000-row CSV file, with Polars", fresh, "Monty", monty),
        *compared("with Polars, in a kept worker", kept, "Monty", monty),
        *compared("with pandas", pandas, "Monty", monty),
    ]
    if find_spec("eryx"):
        figures += compared("with Polars", fresh, "eryx", await time_eryx(data, output))
    return figures


async def parquet(data):
    async def run_here(code):
        """The hardest comparison: the package is loaded, and its threads and memory are warm."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code.replace("/data", data), {})
        return printed.getvalue()

    duckdb.connect().sql(MAKE_PARQUET.replace("/data", data))
    figures = []
    for package, code in PARQUET_QUERIES.items():
        output = await run_here(code)
        ours = await time_code_mode(data, package, code, output)
        plain = await timed(run_here, code, output)
        name = f"a group-by over a 5,000,000-row Parquet file, with {package}"
        figures += compared(name, ours, "plain CPython", plain)
    return figures


async def small_program(data):
    async def run_python(code):
        finished = await trio.run_process([sys.executable, "-c", code], cwd=data, capture_stdout=True)
        return finished.stdout.decode()

    ours = await time_code_mode(data, "pandas", SMALL, SMALL_OUTPUT)
    python = await timed(run_python, SMALL, SMALL_OUTPUT)
    return compared("a fresh pandas program", ours, "starting Python", python)


async def footprint(data):
    others = set(psutil.Process().children())
    started = time.perf_counter()
    async with open_test_session(CodeMode(packages=["pandas"], read_only=[data])) as session:
        opening = 1000 * (time.perf_counter() - started)
        await session.call("execute", {"code": SMALL})
        await trio.sleep(5 * REST)
        (server,) = set(psutil.Process().children()) - others
        worker = max(each.memory_full_info().uss for each in server.children())
        return [
            Figure("opening, with pandas", opening, "ms"),
            Figure("private memory of an idle worker, with pandas", worker / 1e6, "MB"),
            Figure("memory of the fork server, which workers share", server.memory_info().rss / 1e6, "MB"),
        ]


def measure():
    with tempfile.TemporaryDirectory() as data:
        for part in (group_by, parquet, small_program, footprint):
            yield from trio.run(part, data)
