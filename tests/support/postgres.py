"""A real PostgreSQL for tests, on loopback, in a temporary folder. `tests/conftest.py` loads the fixtures."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest


def find_programs():
    """The folder of the server's programs, if any. Debian keeps them off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    return max((each.parent for each in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


class Postgres:
    """One cluster, which keeps its port and its data from one start to the next. Every method blocks."""

    def __init__(self, programs, folder):
        self._programs = programs
        self._folder = folder
        self._process = None
        self._account = {}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            self._account = {"user": "nobody", "group": 65534, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.password = secrets.token_hex(12)
        self.url = f"postgresql://tests:{self.password}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(self.password)
        (folder / "password").chmod(0o644)
        options = [
            "-Utests",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "-EUTF8",
            "--locale=C",
            "--no-sync",
        ]
        if self._run("initdb", *options).wait():
            raise RuntimeError(f"initdb failed:\n{self.log()}")

    def start(self, *, fsync=False):
        """Return once it takes connections. It may be running already.

        Killing its processes loses nothing that they wrote, so only a benchmark needs `fsync`.
        """
        import psycopg

        if self._process is None:
            self._process = self._run(
                "postgres", "-h127.0.0.1", f"-p{self.port}", "-k", "", f"--fsync={fsync}"
            )
        deadline = time.monotonic() + 60
        while True:
            with suppress(psycopg.OperationalError), self.connect():
                return
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log()}")
            time.sleep(0.02)

    def stop(self):
        """Shut down in good order, without waiting for clients to leave."""
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._process = None

    def kill(self):
        """End the server and each of its backends with SIGKILL. The next start recovers from the log."""
        self._process.send_signal(signal.SIGSTOP)  # so that it starts no more of them
        for backend in psutil.Process(self._process.pid).children():
            with suppress(psutil.NoSuchProcess):
                backend.kill()
                while backend.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.002)
        self._process.kill()
        self._process.wait()
        self._process = None

    @contextmanager
    def frozen(self):
        """The server hangs: its sockets stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        backends = server.children()
        try:
            for backend in backends:
                with suppress(psutil.NoSuchProcess):
                    backend.suspend()
            yield
        finally:
            for process in [*backends, server]:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)

    def new_url(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        schema = f"test_{secrets.token_hex(6)}"
        with self.connect() as db:
            db.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def _run(self, program, *options):
        with open(self._folder / "log", "ab") as log:
            return subprocess.Popen(
                [self._programs / program, "-Ddata", *options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._account,
            )


@contextmanager
def temporary_postgres():
    """A cluster that is not yet started."""
    # Not under pytest's own folder, which the account `nobody` cannot enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(find_programs(), Path(folder))
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_cluster():
    pytest.importorskip("psycopg")
    if find_programs() is None:
        pytest.skip("PostgreSQL's server is not installed: there is no initdb")
    with temporary_postgres() as server:
        yield server


@pytest.fixture(scope="module")
def postgres_of_module(postgres_cluster):
    """Stopped after each module, since other tests count this process's children."""
    yield postgres_cluster
    postgres_cluster.stop()


@pytest.fixture
def postgres(postgres_of_module):
    """A running `Postgres`. The test may stop or kill it."""
    postgres_of_module.start()
    return postgres_of_module


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty schema on a running server."""
    return postgres.new_url()
