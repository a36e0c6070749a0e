"""An SDK server on loopback, in each of the protocol's HTTP dialects."""

import json
import signal
import socket

import httpx2
import pytest
import trio
from mcp.client.auth import OAuthTokenError

from tests.mcp.servers import HEADERS, PATHS, names, open_checked_session, over_http
from tests.support.waiting import until
from trio_tools import Call
from trio_tools.mcp import McpServer, load_servers

pytestmark = over_http
every_dialect = pytest.mark.parametrize("dialect", PATHS)


@every_dialect
async def test_calls_progress_and_list_changes(site, dialect):
    events = []
    async with open_checked_session(site.server(dialect), on_event=events.append) as session:
        assert (await session.call(f"{dialect}.add", {"a": 1, "b": 2})).unwrap() == 3
        assert (await session.call(f"{dialect}.count", {"to": 20})).ok
        assert [event.completed for event in events if event.kind == "progress"] == list(range(1, 21))

        await session.call(f"{dialect}.learn", {"name": f"via_{dialect}"})
        await until(lambda: f"{dialect}.via_{dialect}" in names(session))


@pytest.mark.parametrize("dialect", ["current", "sessions"])
@pytest.mark.slow
async def test_an_image_larger_than_the_sdks_default_limit(site, dialect):
    async with open_checked_session(site.server(dialect)) as session:
        (image,) = (await session.call(f"{dialect}.picture", {"size": 2_000_000})).images
        assert len(image.data) == 2_000_000


@every_dialect
async def test_cancellation_reaches_the_server(site, dialect):
    events = []
    async with open_checked_session(site.server(dialect), on_event=events.append) as session:
        async with session.turn() as turn:
            turn.start(Call("c", f"{dialect}.wait", {"key": dialect}))
            await until(lambda: any(event.kind == "progress" for event in events))
            session.interrupt()
        assert turn.results[0].status == "interrupted"
        with trio.fail_after(60):
            while (await session.call(f"{dialect}.state_of", {"key": dialect})).unwrap() != "cancelled":  # noqa: ASYNC110
                await trio.sleep(0.01)


@every_dialect
async def test_under_virtual_time(site, dialect, autojump_clock):
    async with open_checked_session(site.server(dialect)) as session:
        await trio.sleep(10**6)
        assert (await session.call(f"{dialect}.add", {"a": 1, "b": 2}, timeout=60)).ok
        assert (await session.call(f"{dialect}.wait", {"key": "virtual"}, timeout=0.2)).status == "timeout"


@every_dialect
async def test_a_refusal_names_the_status_and_no_secret(site, dialect):
    url = f"{site.url}{PATHS[dialect]}?key=secret"
    server = McpServer.http("s", url, headers={"Authorization": "Bearer secret"}, sse=dialect == "sse")
    async with open_checked_session(server):
        assert "401 Unauthorized" in server.error
        assert "secret" not in server.error


async def test_credentials_that_expire(site):
    class Expiring(httpx2.Auth):
        token = "sesame"

        def auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {self.token}"
            yield request

    auth = Expiring()
    async with open_checked_session(site.server("current", headers={}, auth=auth)) as session:
        auth.token = "stale"
        assert "401 Unauthorized" in (await session.call("current.origin")).text
        auth.token = "sesame"
        assert (await session.call("current.origin")).ok


class Meddler(httpx2.Auth):
    """Has the session that is in use replaced by one that the server does not know, or fails."""

    def __init__(self):
        self.session = self.error = None
        self.replacements = {}

    def auth_flow(self, request):
        if self.error is not None:
            raise self.error
        if session := request.headers.get("mcp-session-id"):
            self.session = session
            request.headers["mcp-session-id"] = self.replacements.get(session, session)
        yield request


@pytest.mark.parametrize("unknown", ["forgotten", "forgotten-by-express", "answer 400 No valid session ID"])
async def test_an_expired_session_is_reopened_and_its_calls_are_sent(site, unknown):
    auth = Meddler()
    async with open_checked_session(site.server("sessions", auth=auth)) as session:
        auth.replacements[auth.session] = unknown
        results = await session.run([Call(f"c{n}", "sessions.add", {"a": n, "b": 1}) for n in range(5)])
        assert [result.unwrap() for result in results] == [1, 2, 3, 4, 5]
        assert auth.session not in auth.replacements


@pytest.mark.parametrize("answer", ["404 Ordered, but no invoice", "400 Saved, but session_id 7 is closed"])
async def test_a_tools_own_refusal_is_not_taken_for_an_expired_session(site, answer):
    auth = Meddler()
    async with open_checked_session(site.server("sessions", auth=auth)) as session:
        auth.replacements[auth.session] = f"answer {answer}"
        result = await session.call("sessions.add", {"a": 1, "b": 1})
        assert (result.status, answer[4:] in result.text) == ("failed", True)


@pytest.mark.parametrize("dialect", ["current", "sessions"])
async def test_a_failed_authorization_is_an_mcp_error(site, dialect, caplog):
    auth = Meddler()
    async with open_checked_session(site.server(dialect, auth=auth)) as session:
        auth.error = OAuthTokenError("refused the token secret")
        result = await session.call(f"{dialect}.origin")
        assert result.error.kind == "mcp_error"
        assert "Authorization failed (OAuthTokenError)" in result.text
        assert ("secret" in result.text, "secret" in caplog.text) == (False, True)
        auth.error = None
        assert (await session.call(f"{dialect}.origin")).ok


async def test_a_refused_message_does_not_hang_a_call_over_sse(site):
    auth = Meddler()
    async with open_checked_session(site.server("sse", auth=auth)) as session:
        auth.error = OAuthTokenError("refused")
        assert "401 Unauthorized" in (await session.call("sse.origin", timeout=60)).text
        auth.error = None
        assert (await session.call("sse.origin")).ok


async def test_a_lost_sse_session_is_not_blamed_on_a_login(site, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    entry = {"url": f"{site.url}/sse", "headers": {"X-Forgets-At": str(tmp_path / "now")}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    async with open_checked_session(*load_servers(tmp_path / "mcp.json")) as session:
        (tmp_path / "now").touch()
        text = (await session.call("s.origin", timeout=60)).text
        assert ("404 Not Found" in text, "Authorization" in text) == (True, False), text
        (tmp_path / "now").unlink()
        assert (await session.call("s.origin")).ok


async def test_a_url_that_speaks_only_sse_and_one_that_speaks_nothing(site):
    old, absent = (McpServer.http(name, f"{site.url}/{name}", headers=HEADERS) for name in ("sse", "absent"))
    async with open_checked_session(old, absent) as session:
        assert (await session.call("sse.add", {"a": 1, "b": 2})).unwrap() == 3
        assert "404 Not Found" in absent.error


async def test_nobody_listening_is_reported():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        server = McpServer.http("s", f"http://127.0.0.1:{reserved.getsockname()[1]}/mcp")
        async with open_checked_session(server):
            assert "did not start: ConnectError" in server.error


@pytest.mark.slow
async def test_a_frozen_server_holds_no_call_and_is_reconnected(site):
    servers = [site.server(dialect, probe_timeout=0.3) for dialect in PATHS]
    calls = [
        Call(f"{dialect}{n}", f"{dialect}.origin", {}, timeout=0.2) for dialect in PATHS for n in range(3)
    ]
    async with open_checked_session(*servers) as session:
        site.process.send_signal(signal.SIGSTOP)
        try:
            results = await session.run(calls)
            await until(lambda: all(server.state == "failed" for server in servers))
        finally:
            site.process.send_signal(signal.SIGCONT)
        assert {(result.status, result.still_running) for result in results} == {("timeout", False)}
        for dialect in PATHS:
            assert (await session.call(f"{dialect}.origin")).ok


@pytest.mark.slow
async def test_calls_fail_when_the_server_dies_and_work_once_it_is_back(site):
    events = []
    async with open_checked_session(*map(site.server, PATHS), on_event=events.append) as session:
        async with session.turn() as turn:
            for dialect in PATHS:
                turn.start(Call(dialect, f"{dialect}.wait", {"key": "doomed"}))
            await until(lambda: sum(event.kind == "progress" for event in events) == len(PATHS))
            site.stop()
            await turn.wait()
        assert [result.error.kind for result in turn.results] == ["mcp_disconnected"] * len(PATHS)

        site.start()
        try:
            for dialect in PATHS:
                assert (await session.call(f"{dialect}.state_of", {"key": "doomed"})).unwrap() == "unknown"
            await session.call("current.learn", {"name": "again"})
            await until(lambda: "current.again" in names(session))
        finally:
            site.stop()
    site.start()


@pytest.mark.slow
async def test_servers_from_a_file(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "sesame")
    headers = {"Authorization": "Bearer ${PASSWORD}"}
    entries = {
        "new": {"url": site.url + "/mcp", "headers": headers},
        "old": {"type": "sse", "url": site.url + "/sse", "headers": headers},
        "unstated": {"url": site.url + "/sse?user=me", "headers": headers},
    }
    path = tmp_path / "mcp.json"
    path.write_text(json.dumps({"mcpServers": entries}))
    async with open_checked_session(*load_servers(path)) as session:
        for name in entries:
            assert (await session.call(f"{name}.add", {"a": 1, "b": 2})).unwrap() == 3
