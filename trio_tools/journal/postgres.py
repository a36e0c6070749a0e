"""A journal on a PostgreSQL server, through one connection.

The connection holds an advisory lock, which tells other hosts that its sessions are taken. The server drops
it when the host dies, or has been silent for `LEASE` seconds.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .connection import Connection
from .database import BUSY_TIMEOUT, FORMAT_VERSION, Cursor, check_version
from .errors import BusyError, JournalError, UnconfirmedError, blaming

LEASE = 30.0
RESTART_GRACE = 10.0  # A restart drops every lock, and live hosts need a moment to take theirs again.
_HEARTBEATS = 15  # in one lease
_RECONNECT_PAUSE = 0.25
_SETUP_LOCK = int.from_bytes(b"TrTl", "big")
_CHANNEL = "trio_tools_answers"
# The URL may override these. Without them, a server that vanished would be waited for during many minutes.
_DEFAULTS = {
    "application_name": "trio_tools",
    "connect_timeout": 5,
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": int(BUSY_TIMEOUT * 1000),
}
# As in SQLite, where every table has a `rowid` that gives the order of insertion.
_TABLES = f"""
CREATE TABLE trio_tools_format AS SELECT {FORMAT_VERSION} AS version;
CREATE TABLE sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE, agent text, parent_id text,
    created float8 NOT NULL, holder text, used float8
);
CREATE INDEX child_sessions ON sessions (parent_id) WHERE parent_id IS NOT NULL;
CREATE TABLE messages (session bigint, number bigint, body text NOT NULL, PRIMARY KEY (session, number));
CREATE TABLE calls (
    session bigint, number bigint, parent_session bigint, parent_number bigint, messages bigint NOT NULL,
    queued float8 NOT NULL, started float8, status text, call text NOT NULL, progress text, result text,
    rowid bigint GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (session, number)
);
CREATE INDEX nested_calls ON calls (parent_session, parent_number) WHERE parent_session IS NOT NULL;
CREATE TABLE parked (session bigint, number bigint, state text NOT NULL, PRIMARY KEY (session, number));
CREATE TABLE questions (
    id text PRIMARY KEY, session bigint NOT NULL, number bigint NOT NULL, asked float8 NOT NULL,
    expires float8 NOT NULL, body text NOT NULL, answer text, rowid bigint GENERATED ALWAYS AS IDENTITY
);
CREATE INDEX questions_of_calls ON questions (session, number);
CREATE INDEX answered_questions ON questions (id) WHERE answer IS NOT NULL
"""
# Our own schema, unless the URL names one: an application is likely to have a table `sessions` too.
# Every query has an index to follow. The planner overrates recursive ones, and would compile them, or scan
# a whole table at each step.
_SETTINGS = """
SET jit = off; SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
SELECT set_config(name, 'trio_tools', false) FROM pg_settings
    WHERE name = 'search_path' AND source != 'client';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_FORMAT_TABLE = """SELECT 1 FROM pg_tables
    WHERE tablename = 'trio_tools_format' AND schemaname = current_schema()"""
_SERVER_START = "(extract(epoch FROM pg_postmaster_start_time()) * 1000)::bigint"
_IS_ALIVE = f"""SELECT
    ? IN (SELECT classid::bigint << 32 | objid::bigint FROM pg_locks WHERE locktype = 'advisory')
    OR {_SERVER_START} != ? AND extract(epoch FROM clock_timestamp() - pg_postmaster_start_time()) < ?"""
_MALFORMED = (
    "the journal's URL is malformed: it should be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @, / or % in the password percent-encoded, and only libpq's parameters after a ?"
)


class Server:
    """The `Location` of a URL."""

    path = None

    def __init__(self, url: str) -> None:
        try:
            given: dict[str, Any] = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # Its message may quote the password.
            raise ValueError(_MALFORMED) from None
        user, host, port, database = (given.get(part, "") for part in ("user", "host", "port", "dbname"))
        # After a slip in the punctuation, the password or a part of it is taken for one of these.
        if re.search("[=:]", user) or re.search("[=@]", host + database) or re.search(r"[^\d,]", port):
            raise ValueError(_MALFORMED)
        self._parameters = _DEFAULTS | given | {"client_encoding": "utf8"}
        self.name = f"postgresql://{user}@{host}:{port or 5432}/{database}"

    @contextmanager
    def read(self) -> Iterator["ServerReader"]:
        with closing(ServerReader(self.name, self._parameters)) as db:
            with blaming(self.name):
                db.set_up()
                db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                if not db.has_tables():
                    raise JournalError(f"{self.name} has no journal")
            yield db

    def open(self) -> "ServerDatabase":
        return ServerDatabase(self.name, {"target_session_attrs": "read-write"} | self._parameters)


class ServerReader(Connection):
    def set_up(self) -> None:
        # A pooler gives each client a made-up process id.
        if self.execute("SELECT pg_backend_pid()").fetchone() != (self.info.backend_pid,):
            raise JournalError(
                f"{self.name} is a connection pooler, which could keep a dead host's locks: "
                "give the server's own address. A journal needs only one connection."
            )
        if self.info.server_version < 140000:
            raise JournalError(f"{self.name} cannot be used: a journal needs PostgreSQL 14 or later")
        if self.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise JournalError(f"{self.name} cannot be used: a journal needs a database in UTF8")
        self.execute(_SETTINGS)

    def is_alive(self, holder: str) -> bool:
        _, lock, server_start = holder.partition("@")[0].split("-")
        return bool(self.execute(_IS_ALIVE, (int(lock), int(server_start), RESTART_GRACE)).fetchone()[0])

    def has_tables(self) -> bool:
        if not self.execute(_FORMAT_TABLE).fetchone():
            return False
        (version,) = self.execute("SELECT coalesce(max(version), 0) FROM trio_tools_format").fetchone()
        check_version(self.name, version)
        return True


class ServerDatabase:
    """It outlasts its connections."""

    needs_tending = True

    def __init__(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.name = name
        self._parameters = parameters
        self._lock = secrets.randbits(63)
        self._next_heartbeat = self._next_reconnection = 0.0
        self._last_failure = ""
        self._was_away = False
        self._connect()
        try:
            self._make_tables()
            (server_start,) = self.execute(f"SELECT {_SERVER_START}").fetchone()
        except BaseException:
            self.close()
            raise
        self.holder = f"{os.getpid()}-{self._lock}-{server_start}@{socket.gethostname()}"

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Cursor:
        return self._connected().execute(sql, parameters)

    def is_alive(self, holder: str) -> bool:
        return self._connected().is_alive(holder)

    @contextmanager
    def transaction(self, size: int = 0) -> Iterator[None]:
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        try:
            yield
        except BaseException:
            with suppress(JournalError):
                self._connection.execute("ROLLBACK")
            raise
        try:
            self._connection.execute("COMMIT")
        except BusyError as error:
            if not self._connection.is_lost:
                raise
            message = f"{self.name} was lost during a commit, which may have taken effect"
            raise UnconfirmedError(message) from error

    def tend(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self.execute("SELECT 1")
            self._next_heartbeat = time.monotonic() + LEASE / _HEARTBEATS

    def announce(self) -> None:
        self.execute(f"NOTIFY {_CHANNEL}")

    def has_news(self) -> bool:
        news = self._connected().was_notified() or self._was_away
        self._was_away = False
        return news

    def erase_soon(self) -> None:
        """That is for the server's vacuum, and for those who keep its logs and backups."""

    def close(self) -> None:
        with suppress(JournalError):  # The server would notice only after we had returned.
            self._connection.execute("SELECT pg_advisory_unlock_all()")
        self._connection.close()

    def _connect(self) -> None:
        lease = int(LEASE * 1000)
        self._connection = ServerReader(self.name, self._parameters)
        self._was_away = True
        try:
            self._connection.set_up()
            # The lock is shared, since the server may not yet have noticed that our last connection was lost.
            self._connection.execute(f"""
                SET idle_session_timeout = {lease};
                SET idle_in_transaction_session_timeout = {lease};
                SET tcp_user_timeout = {lease};
                SET tcp_keepalives_idle = 10;
                SET tcp_keepalives_interval = 5;
                SET lock_timeout = 50;
                LISTEN {_CHANNEL};
                SELECT pg_advisory_lock_shared({self._lock})
            """)
        except BaseException:
            self._connection.close()
            raise

    def _connected(self) -> ServerReader:
        """Never a new one in mid-transaction: the statement that finds it lost raises, and so ends that.

        After a failure there is a pause, in which all the work that is overdue fails without waiting.
        """
        if self._connection.is_lost and time.monotonic() >= self._next_reconnection:
            self._connection.close()
            try:
                self._connect()
            except JournalError as error:
                self._last_failure = str(error)
                self._next_reconnection = time.monotonic() + _RECONNECT_PAUSE
        if self._connection.is_lost:
            raise BusyError(self._last_failure)
        return self._connection

    def _make_tables(self) -> None:
        with self.transaction():
            self.execute(f"SET LOCAL lock_timeout = {int(BUSY_TIMEOUT * 1000)}")
            self.execute(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
            if not self._connection.has_tables():
                query = "SELECT current_schema() IS NULL AND current_setting('search_path') = 'trio_tools'"
                if self.execute(query).fetchone()[0]:
                    self.execute("CREATE SCHEMA trio_tools")
                self.execute(_TABLES)
