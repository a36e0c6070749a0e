"""Settings files."""

import json
import math
import os
import re
import sys

import pytest

from tests.mcp.servers import names, open_checked_session
from trio_tools import Timeouts
from trio_tools.mcp import load_servers, load_timeouts

URL = "http://localhost/mcp"


@pytest.fixture
def load(tmp_path):
    def load(content, encoding="utf-8", **options):
        path = tmp_path / "mcp.json"
        text = content if isinstance(content, str) else json.dumps({"mcpServers": content})
        path.write_bytes(text.encode(encoding))
        return load_servers(path, **options)

    return load


async def test_a_loaded_server_runs_as_described(load, unruly, tmp_path, monkeypatch):
    monkeypatch.setenv("INTERPRETER", sys.executable)
    monkeypatch.setenv("TOKEN", "${NOT_EXPANDED_AGAIN}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("UNSET", raising=False)
    env = {"A": "${TOKEN}", "B": "<${env:TOKEN}>", "C": "${UNSET:-fallback}", "D": "$TOKEN", "E": "NUMBER"}
    entry = {"command": "${INTERPRETER}", "args": unruly.arguments(), "env": env, "cwd": "~"}
    text = json.dumps({"mcpServers": {"my server": {**entry, "disabledTools": ["crash"]}}})
    async with open_checked_session(*load(text.replace('"NUMBER"', "3.10"))) as session:
        seen = json.loads((await session.call("my server.surroundings")).unwrap())
        assert "my server.crash" not in names(session)
    assert seen["cwd"] == str(tmp_path.resolve())
    assert {name: seen["env"][name] for name in env} == {
        "A": "${NOT_EXPANDED_AGAIN}",
        "B": "<${NOT_EXPANDED_AGAIN}>",
        "C": "fallback",
        "D": "$TOKEN",
        "E": "3.10",
    }


@pytest.mark.parametrize("folder", [".vscode", "elsewhere"])
async def test_an_editors_file(unruly, tmp_path, monkeypatch, folder):
    path = tmp_path / "project" / folder / "mcp.json"
    path.parent.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHON", "not this one")
    path.write_text(f"""{{
        // Don't commit "keys" here
        "servers": {{"s": {{
            "type": "local", "_why": "testing", "version": "1.0", "gallery": true, "url": "", "headers": {{}},
            "command": "${{PYTHON}}", /* from env, below */ "args": {json.dumps(unruly.arguments())},
            "cwd": "${{workspaceFolder}}",
            "env": {{"PYTHON": {json.dumps(sys.executable)}, "A": true, "B": "${{userHome}}//x/*,]*/\\"",}},
            "tools": ["surr*",],
        }},}},
    }}""")
    async with open_checked_session(*load_servers(path)) as session:
        assert names(session) == ["s.surroundings"]
        seen = json.loads((await session.call("s.surroundings")).unwrap())
    assert seen["cwd"] == str((tmp_path / "project" if folder == ".vscode" else tmp_path).resolve())
    assert (seen["env"]["A"], seen["env"]["B"]) == ("true", f'{tmp_path}//x/*,]*/"')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(load, encoding):
    text = '{\r\n\t"theme": "dark",\r\n\t"mcpServers": {"café": {"command": "serve"}}\r\n}\r\n'
    assert [server.name for server in load(text, encoding)] == ["café"]


def test_the_spellings_of_other_clients(load, caplog):
    entries = {
        "a": {"type": "stdio", "command": "serve", "args": None, "autoApprove": [], "disabled": False},
        "b": {"type": "streamable-http", "url": URL, "description": "B", "timeout": 60},
        "c": {"serverUrl": URL, "env": {}, "args": [], "command": ""},
        "d": {"httpUrl": URL, "trust": True},
        "off": {"command": "${UNSET_VARIABLE}", "disabled": True},
        "also off": {"command": "serve", "enabled": "false"},
    }
    assert [server.name for server in load(entries)] == list("abcd")
    assert "'b': 'timeout' is ignored" in caplog.text
    assert [server.name for server in load(json.dumps({"servers": entries, "inputs": []}))] == list("abcd")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        ('/* one\ntwo */ {\n"mcpServers" {}}', "line 3 column 14"),
        pytest.param('"' + '\\"' * 200_000, "not valid JSON", id="unclosed"),
        ("[]", "mcpServers"),
        ('{"mcpservers": {}}', "mcpServers"),
        ('{"mcpServers": {}, "servers": {}}', "expected one"),
        ('{"mcpServers": {"s": {"command": "a"}, "s": {"command": "b"}}}', "'s' appears twice"),
        pytest.param("[" * 200_000, "mcp.json", id="deep"),
        pytest.param(" " * (17 * 2**20), "larger than 16 MiB", id="large"),
        ('{"mcp": {}, "experimental": {"mcp_timeout": "1m"}}', "mcp_timeout must be .* milliseconds"),
        ('{"mcp": {}, "permission": {"s_*": "never"}}', "permission: the rule for 's_.' must"),
        ('{"mcp": {}, "permissions": ["s_*"]}', "permissions: the rule"),
    ],
)
def test_a_file_that_is_not_understood_is_refused_with_the_place(load, content, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        load(content)
    assert "mcp.json: " in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"s": {"command": ""}}, '\'s\': needs "command" or "url" with a value'),
        ({"s": {"url": URL, "env": {"KEY": "secret"}}}, "'s': env: not a setting"),
        ({"s": {"command": ["serve"], "timeout": -1}}, "'s': timeout must be a positive number"),
        ({"s": {"command": ["serve", "{file:absent}"]}}, "command.1: cannot read {file:absent}"),
        ({"s": {"command": "serve", "args": ["${config:key}"]}}, "is not an environment variable"),
        ({"s": {"command": "serve", "envFile": "absent.env"}}, "'s': cannot read envFile absent.env"),
        ({"s": "serve"}, "'s': expected an object"),
        ({"s": {"cmd": "serve"}}, '\'s\': needs "command" or "url".*cmd'),
        ({"s": {"command": "serve", "arguments": []}}, "'s': arguments: not a setting"),
        ({"s": {"command": "serve", "sandboxEnabled": True}}, "'s': sandboxEnabled: .*False"),
        ({"s": {"url": URL, "oauth": {"issuer": "secret"}}}, "'s': oauth.*issuer: not a setting"),
        ({"s": {"command": "serve", "url": URL}}, "'s': url: not a setting"),
        ({"s": {"url": URL, "httpUrl": URL + "2"}}, "'s': httpUrl: not a setting"),
        ({"s": {"command": "serve", "args": "-v"}}, "'s': args: .*list"),
        ({"s": {"command": "serve", "env": {"KEY": ["secret"]}}}, "'s': env.KEY: .*string"),
        ({"s": {"command": "serve", "disabled": "perhaps"}}, "'s': disabled"),
        (
            {"s": {"command": "serve", "args": ["secret${UNSET_VARIABLE}"]}},
            "args.0: .*UNSET_VARIABLE is not set",
        ),
        ({"s": {"command": "serve", "args": ["${input:key}"]}}, "no value was given for ..input:key"),
        ({"s": {"type": "ws", "url": URL}}, "'s': type"),
        ({"s": {"url": "localhost/secret"}}, "'s': url must start"),
    ],
)
def test_an_entry_that_is_not_understood_fails_with_its_place(load, content, cause):
    (server,) = load(content)
    assert server.state == "failed"
    assert re.search(cause, server.error)
    assert "mcp.json: " in server.error
    assert "secret" not in server.error.partition("mcp.json")[2]


async def test_a_bad_entry_fails_alone(load, unruly, caplog):
    entry = {"command": sys.executable, "args": unruly.arguments()}
    bad, good = load({"bad": {**entry, "sandboxEnabled": True}, "good": entry})
    async with open_checked_session(bad, good) as session:
        assert (await session.call("good.echo")).ok
        assert not await bad.connect()
    assert caplog.messages == [bad.error]
    assert len(unruly.received("launched")) == 1


async def test_the_inputs_and_variables_of_vs_code(load, unruly):
    env = {"A": "${input:key}", "B": "${input:region}", "C": "a${pathSeparator}b${/}", "HOME": None}
    inputs = [{"id": "key", "default": "overruled"}, {"id": "region", "default": "north"}]
    servers = {"s": {"command": sys.executable, "args": unruly.arguments(), "env": env}}
    text = json.dumps({"inputs": inputs, "servers": servers})
    async with open_checked_session(*load(text, inputs={"key": "given"})) as session:
        seen = json.loads((await session.call("s.surroundings")).unwrap())["env"]
    assert [seen.get(name) for name in env] == ["given", "north", f"a{os.sep}b{os.sep}", None]


@pytest.mark.parametrize("version", [1, 2])
async def test_the_settings_of_opencode(load, unruly, tmp_path, monkeypatch, version):
    monkeypatch.setenv("TOKEN", "t")
    (tmp_path / "key.txt").write_text("from a file\n")
    env = {"A": "<{env:TOKEN}>", "B": "{file:key.txt}", "C": "{env:UNSET_VARIABLE}", "D": "${TOKEN}"}
    entry = {"type": "local", "command": [sys.executable, *unruly.arguments()], "environment": env}
    servers = {
        "servers": {**entry, "timeout": 45_000 if version == 1 else {"execution": 45_000}},
        "plain": entry,
        "off": {"enabled": False},
    }
    settings = {"experimental": {"tool_timeout": 120_000}, "agent": {"plan": {"tool_timeout": 500}}}
    if version == 1:
        settings["mcp"], settings["experimental"]["mcp_timeout"] = servers, 90_000
    else:
        settings["mcp"] = {"servers": servers, "timeout": {"startup": 60_000, "execution": 90_000}}
    async with open_checked_session(*load(json.dumps(settings))) as session:
        seen = json.loads((await session.call("plain.surroundings")).unwrap())["env"]
        assert {(tool.metadata["server"], tool.stall_after, tool.timeout) for tool in session.tools} == {
            ("servers", 45, math.inf),
            ("plain", 90, math.inf),
        }
    assert [seen[name] for name in env] == ["<t>", "from a file", "", "${TOKEN}"]
    assert load_timeouts(tmp_path / "mcp.json") == Timeouts(tool=120, agents={"plan": 0.5})

    async with open_checked_session(load(json.dumps(settings), timeout=7)[0]) as session:
        assert {tool.timeout for tool in session.tools} == {7}


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ({"tools": {"my_u_p*": False, "my_u_pid": True, "bash": False}}, {"echo", "pid"}),
        ({"tools": {"my_u_*": False}, "permission": {"my_u_e*": "allow"}}, {"echo"}),
        ({"tools": {"*": False, "my_u_pid": False}, "permission": {"*": "allow"}}, {"echo", "park"}),
        ({"permission": {"*": "deny", "my_u_e*": "allow", "my_u_pid": {"*": "ask"}}}, {"echo", "pid"}),
        ({"permission": {"my_u_*": {"/etc/*": "deny"}, "other_*": "deny"}}, {"echo", "pid", "park"}),
        ({"permission": "deny"}, set()),
        ({"permissions": [{"action": "my_u_p?d", "resource": "*", "effect": "deny"}]}, {"echo", "park"}),
    ],
)
async def test_tools_that_opencode_denies_are_left_out(load, unruly, rules, left):
    entry = {"type": "local", "command": [sys.executable, *unruly.arguments()]}
    async with open_checked_session(*load(json.dumps({"mcp": {"my u": entry}, **rules}))) as session:
        assert {name for name in ("echo", "pid", "park") if f"my u.{name}" in names(session)} == left


async def test_opencodes_timeout_is_also_for_a_servers_start(load, unruly):
    entry = {"type": "local", "command": [sys.executable, *unruly.arguments("silent")], "timeout": 200}
    (server,) = load(json.dumps({"mcp": {"u": entry}}))
    async with open_checked_session(server):
        assert "did not start within 0.2 s" in server.error


@pytest.mark.parametrize(("stated", "folder"), [({}, "."), ({"cwd": ".vscode"}, ".vscode")])
async def test_vs_code_starts_a_server_in_the_workspace(unruly, tmp_path, stated, folder):
    path = tmp_path / ".vscode" / "mcp.json"
    path.parent.mkdir()
    entry = {"command": sys.executable, "args": unruly.arguments(), "sandboxEnabled": False, **stated}
    path.write_text(json.dumps({"servers": {"s": entry}}))
    async with open_checked_session(*load_servers(path)) as session:
        seen = json.loads((await session.call("s.surroundings")).unwrap())
    assert seen["cwd"] == str((tmp_path / folder).resolve())


@pytest.mark.parametrize("place", ["${workspaceFolder}/.env", ".env"])
async def test_an_env_file(unruly, tmp_path, place):
    text = '\ufeffA=1\r\n# keys\r\nexport B="two words" # why\r\nC=pa${ss}\r\nD=overruled\r\n'
    (tmp_path / ".env").write_bytes(text.encode())
    path = tmp_path / ".vscode" / "mcp.json"
    path.parent.mkdir()
    entry = {"command": sys.executable, "args": unruly.arguments(), "envFile": place, "env": {"D": "4"}}
    path.write_text(json.dumps({"servers": {"s": entry}}))
    async with open_checked_session(*load_servers(path)) as session:
        seen = json.loads((await session.call("s.surroundings")).unwrap())["env"]
    assert [seen[name] for name in "ABCD"] == ["1", "two words", "pa${ss}", "4"]


def test_a_gateway_to_this_same_file_is_left_out(load, tmp_path):
    entries = {
        "same": {"command": "trio-tools", "args": ["serve", "--mcp", str(tmp_path / "mcp.json")]},
        "relative": {"command": ["trio-tools", "serve", "--mcp=./mcp.json"], "cwd": str(tmp_path)},
        "other": {"command": "trio-tools", "args": ["serve", "--mcp", str(tmp_path / "other.json")]},
    }
    assert [server.name for server in load(entries)] == ["other"]
