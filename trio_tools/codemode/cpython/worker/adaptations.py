"""What well-known packages need to run in a worker, and to start quickly there."""

import asyncio
import contextlib
import ctypes
import functools
import importlib
import io
import os
import sys
from collections.abc import Callable, Container
from typing import Any

assert sys.platform == "linux"

_CORES = min(len(os.sched_getaffinity(0)), 4)  # each thread's stack counts as the program's memory
# As Rust's threads have. At the usual 8 MiB, the 19 threads of each DuckDB connection would take 152 MiB.
_THREAD_STACK = 2 * 2**20
_M_ARENA_MAX = -8
_LEAN_JEMALLOC = "background_thread:false,narenas:1,retain:false"
_SETTINGS = {
    "MPLBACKEND": "agg",
    # These pools start on import, and a thread does not survive a fork.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": str(_CORES),
    "ARROW_IO_THREADS": str(_CORES),
    # DuckDB goes by these, and otherwise by system files that no worker can read.
    "SLURM_CPUS_ON_NODE": str(_CORES),
    # The limit on memory counts address space, which these allocators would reserve far ahead of need.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "_RJEM_MALLOC_CONF": _LEAN_JEMALLOC,
    "DUCKDB_JE_MALLOC_CONF": _LEAN_JEMALLOC,
}


def before_import(home: str, memory: int) -> None:
    os.environ.update(_SETTINGS, HOME=home, TMPDIR=home)
    os.environ["SLURM_MEM_PER_NODE"] = f"{memory // 2 // 2**20}M"  # past this, DuckDB spills to files
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)  # or glibc reserves 64 MiB for each thread
    defaults = ctypes.create_string_buffer(256)  # room for any system's pthread_attr_t
    libc.pthread_attr_init(defaults)
    libc.pthread_attr_setstacksize(defaults, ctypes.c_size_t(_THREAD_STACK))
    libc.pthread_setattr_default_np(defaults)
    # Without a file, DuckDB would take this for a notebook and print progress bars.
    sys.modules["__main__"].__file__ = "program"


def after_import(modules: Container[str]) -> None:
    for name, prepare in _PREPARATIONS:
        if name in modules:
            with contextlib.suppress(Exception):  # a program that needs the same will report it
                prepare()


# These packages put off loading much of what most programs use.


def use_pandas() -> None:
    frame = importlib.import_module("pandas").read_csv(io.StringIO("a,b\nx,1\n"))
    totals = frame.groupby("a").sum()
    repr(totals), totals.to_csv(), totals.to_dict()


def _use_matplotlib() -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.plot([0, 1])
    pyplot.savefig(io.BytesIO(), format="png")
    pyplot.close("all")


def _use_pyarrow() -> None:
    for part in ("csv", "dataset", "parquet"):
        importlib.import_module(f"pyarrow.{part}")


def _use_sklearn() -> None:
    """Its first fit lists the loaded libraries from /proc, which no worker can read."""
    importlib.import_module("sklearn.cluster").KMeans(1).fit([[0.0]])


# These would ask for something that a worker does not have.


def _adapt_pyarrow() -> None:
    pyarrow = importlib.import_module("pyarrow")
    pyarrow.set_cpu_count(_CORES)  # or it would follow OMP_NUM_THREADS
    pyarrow.enable_signal_handlers(False)


def _adapt_joblib() -> None:
    """Whatever `n_jobs` asks for, jobs run in line, as an executor's do."""
    parallel = importlib.import_module("joblib.parallel")
    for name in ("loky", "multiprocessing", "threading"):
        parallel.register_parallel_backend(name, parallel.BACKENDS["sequential"])


def _adapt_polars() -> None:
    """Collect in line. A program that waited for a thread would look stalled, and virtual time would pass."""
    polars: Any = importlib.import_module("polars")
    polars.LazyFrame.collect_async = lambda frame, **options: asyncio.to_thread(frame.collect, **options)
    polars.collect_all_async = functools.partial(asyncio.to_thread, polars.collect_all)


def _adapt_xlsxwriter() -> None:
    """On disk, it would set the times of its temporary files, which no program can."""
    workbook = importlib.import_module("xlsxwriter").Workbook
    initialize = workbook.__init__

    def in_memory(self: object, filename: object = None, options: dict[str, Any] | None = None) -> None:
        initialize(self, filename, {**(options or {}), "in_memory": True})

    workbook.__init__ = in_memory


_PREPARATIONS: list[tuple[str, Callable[[], object]]] = [
    ("pyarrow", _adapt_pyarrow),
    ("joblib", _adapt_joblib),
    ("polars", _adapt_polars),
    ("xlsxwriter", _adapt_xlsxwriter),
    ("numpy", lambda: importlib.import_module("numpy.random")),
    ("pyarrow", _use_pyarrow),
    ("pandas", use_pandas),
    ("scipy", lambda: importlib.import_module("scipy.stats")),
    ("PIL", lambda: importlib.import_module("PIL.Image").preinit()),
    ("matplotlib", _use_matplotlib),
    ("sklearn", _use_sklearn),
]
