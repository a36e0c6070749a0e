"""OAuth, against an authorization server on loopback."""

import json
import logging
import shlex
import shutil
import subprocess
import sys

import pytest
import trio

from tests.mcp.authorization_server import open_site
from tests.mcp.servers import open_gateway, over_http, text_of
from trio_tools.mcp import load_servers

pytest.importorskip("mcp.client.oauth", reason="logins need version 2.4 of the SDK")
pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="the tests' pipes and modes are POSIX's"),
    over_http,
]
BROWSER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BROWSER", f"{shlex.join([sys.executable, '-c', BROWSER])} %s")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with open_site() as site:
        yield site


@pytest.fixture
def settings(site, tmp_path):
    def write(**entry):
        path = tmp_path / "mcp.json"
        path.write_text(json.dumps({"mcpServers": {"p": {"url": f"{site.url}/mcp", **entry}}}))
        return path

    return write


async def check(path):
    command = [sys.executable, "-m", "trio_tools", "serve", "--check", "--mcp", path]
    done = await trio.run_process(command, capture_stdout=True, stderr=subprocess.STDOUT, check=False)
    return done.returncode, done.stdout.decode()


@pytest.mark.slow
async def test_first_login_refresh_and_a_revoked_token(site, settings, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    path = settings()
    advice = f"It needs a login. The user must run: trio-tools serve --check --mcp {path}"
    async with open_gateway(load_servers(path), mode="auto", serving={"show_errors": True}) as client:
        assert ("401 Unauthorized" in client.instructions, advice in client.instructions) == (True, True)
        assert (site.authorizations, (tmp_path / ".local").exists()) == ({}, False)

        status, report = await check(path)
        assert (status, "p: ready\n  p.whoami" in report) == (0, True), report
        (store,) = (tmp_path / ".local/state/trio-tools/logins").iterdir()
        assert (store.stat().st_mode & 0o777, store.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert text_of(await client.call_tool("gateway_status")) == "Ready: p."
        assert text_of(await client.call_tool("p_whoami")) == "Ada"

        site.access_tokens.clear()
        assert text_of(await client.call_tool("p_whoami")) == "Ada"
        assert [each["grant_type"] for each in site.grants] == ["authorization_code", "refresh_token"]

        site.access_tokens.clear()
        site.refresh_tokens.clear()
        refusals = [text_of(await client.call_tool("p_whoami")) for _ in range(2)]
        assert all(advice in each for each in refusals), refusals
        assert len(site.authorizations) == 1

        status, second_report = await check(path)
        assert (status, len(site.authorizations)) == (0, 2)
        assert text_of(await client.call_tool("p_whoami")).startswith("Ada")
    seen = "".join([report, second_report, *refusals, caplog.text])
    assert [secret for secret in site.issued if secret in seen] == []


@pytest.mark.slow
async def test_a_client_that_is_registered_already(site, settings, tmp_path):
    status, report = await check(
        settings(oauth={"clientId": "mine", "clientSecret": "hush", "scope": "read write"})
    )
    assert status == 0, report
    (query,) = site.authorizations.values()
    assert (query["client_id"], query["scope"], site.registrations) == ("mine", "read write", 0)
    assert query["redirect_uri"].startswith("http://localhost:")
    assert (site.grants[0]["credentials"], "hush" in report) == (b"mine:hush", False)

    site.wants_more_scope = True
    async with open_gateway(load_servers(tmp_path / "mcp.json"), mode="auto") as client:
        assert "delete ~/.local/state/trio-tools/logins" in text_of(await client.call_tool("p_whoami"))
    shutil.rmtree(tmp_path / ".local/state/trio-tools/logins")
    status, report = await check(settings(oauth={"clientId": "mine", "scope": "read admin"}))
    assert (status, "admin" in list(site.authorizations.values())[-1]["scope"]) == (0, True), report


@pytest.mark.slow
async def test_a_login_that_the_user_declines_fails_the_check(site, settings):
    site.user_agrees = False
    status, report = await check(settings())
    assert (status, "The login failed" in report, "p: failed" in report) == (1, True, True)


@pytest.mark.parametrize("entry", [{"oauth": False}, {"headers": {"authorization": "Bearer wrong"}}])
async def test_a_server_with_a_key_of_its_own_is_offered_no_login(settings, entry):
    async with open_gateway(load_servers(settings(**entry)), mode="auto") as client:
        assert "401 Unauthorized" in client.instructions
        assert ("login" in client.instructions, "wrong" in client.instructions) == (False, False)
