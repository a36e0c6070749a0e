"""Makes the chosen packages importable, and loads them once in the fork server."""

import asyncio
import contextlib
import ctypes
import functools
import importlib
import importlib.util
import io
import os
import sys
import zoneinfo
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any

assert sys.platform == "linux" or not TYPE_CHECKING

_CORES = min(len(os.sched_getaffinity(0)), 4)  # each thread's stack counts as the program's memory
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
_FONTS = ("/usr/share/fonts", "/usr/local/share/fonts")


class Packages:
    """A finder of the top-level modules that the host located. site-packages itself cannot be listed."""

    def __init__(self, names: list[str], modules: dict[str, Any], readable: list[str]) -> None:
        self._names = names
        self._modules = modules
        self._files = readable
        system = ["/dev/urandom", *zoneinfo.TZPATH, *(_FONTS if "matplotlib" in modules else ())]
        self.readable = [*readable, *filter(os.path.exists, system)]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        origin, folders = self._modules[name]
        if origin is not None:
            return importlib.util.spec_from_file_location(name, origin, submodule_search_locations=folders)
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = folders
        return namespace

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata`, which some packages ask for their own version."""
        from importlib.metadata import PathDistribution

        found = [PathDistribution(Path(path)) for path in self._files if path.endswith(".dist-info")]
        wanted = context.name and _letters(context.name)
        return [each for each in found if not wanted or _letters(each.name) == wanted]

    def load(self, home: str, memory: int) -> str | None:
        """Return why one cannot be imported, if so. They keep their caches in `home`."""
        os.environ.update(_SETTINGS, HOME=home, TMPDIR=home)
        os.environ["SLURM_MEM_PER_NODE"] = f"{memory // 2 // 2**20}M"  # past this, DuckDB spills to files
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)  # or glibc reserves 64 MiB for each thread
        # Without a file, DuckDB would take this for a notebook and print progress bars.
        sys.modules["__main__"].__file__ = "program"
        finder: Any = self
        sys.meta_path.append(finder)
        for name in self._names:
            try:
                importlib.import_module(name)
            except (Exception, SystemExit) as error:
                return f"the package {name!r} could not be imported ({type(error).__name__}: {error})"[:300]
        for name, prepare in _PREPARATIONS:
            if name in self._modules:
                with contextlib.suppress(Exception):  # a program that needs the same will report it
                    prepare()
        self._load_shared_libraries()
        return None

    def after_fork(self, *, rehearse: bool) -> None:
        if rehearse and "pandas" in self._modules:
            with contextlib.suppress(Exception):
                _use_pandas()  # copying the pages that it touches is half of a small program's time

    def _load_shared_libraries(self) -> None:
        """An extension module that is imported later may need system libraries, which no worker can read."""
        for _, folders in self._modules.values():
            for file in (file for folder in folders or () for file in Path(folder).rglob("*.so")):
                if file.name.endswith(tuple(EXTENSION_SUFFIXES[:-1])):
                    with contextlib.suppress(OSError):
                        ctypes.CDLL(str(file))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


# These packages put off loading much of what most programs use.


def _use_pandas() -> None:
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
    ("pandas", _use_pandas),
    ("scipy", lambda: importlib.import_module("scipy.stats")),
    ("PIL", lambda: importlib.import_module("PIL.Image").preinit()),
    ("matplotlib", _use_matplotlib),
    ("sklearn", _use_sklearn),
]
