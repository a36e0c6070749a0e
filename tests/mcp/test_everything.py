"""The same requests to the protocol's reference server, directly and through the gateway.

Replies are compared as JSON. Each difference that is taken out here is listed in notes/gateway.md.
"""

import json
import re
import shutil
import subprocess
import sys
from unittest.mock import ANY

import pytest

from tests.support.processes import ROOT

SERVER = ROOT / ".venv/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and SERVER.exists()),
    reason="needs Node.js and @modelcontextprotocol/server-everything, which .ci/run installs",
)

ANSWERS = {
    "roots/list": {"roots": [{"uri": "file:///project", "name": "project"}]},
    "elicitation/create": {"action": "accept", "content": {"name": "Ada", "integer": 7, "check": True}},
}
STATIC = "demo://resource/static/document/features.md"
TEMPLATE = {"type": "ref/resource", "uri": "demo://resource/dynamic/text/{resourceId}"}
CALLS = [
    ("echo", {"message": "héllo"}),
    ("get-sum", {"a": 1, "b": 2.5}),
    ("get-annotated-message", {"messageType": "error", "includeImage": True}),
    ("get-resource-links", {"count": 3}),
    ("get-resource-reference", {"resourceType": "Text", "resourceId": 2}),
    ("get-structured-content", {"location": "Chicago"}),
    ("get-tiny-image", {}),
    ("gzip-file-as-resource", {"name": "a.gz", "data": "data:text/plain,hello"}),
    ("trigger-long-running-operation", {"duration": 0.2, "steps": 4}),
    ("get-roots-list", {}),
    ("trigger-elicitation-request", {}),
    ("trigger-url-elicitation", {"url": "https://example.com/consent", "elicitationId": "e1"}),
    (
        "trigger-url-elicitation",
        {"url": "https://example.com/consent", "elicitationId": "e2", "errorPath": True},
    ),
    ("get-env", {}),
]


def requests(prefix):
    prompt = {"type": "ref/prompt", "name": f"{prefix}completable-prompt"}
    for name, arguments in CALLS:
        yield "tools/call", {"name": prefix + name, "arguments": arguments, "_meta": {"progressToken": "t"}}
    for method in ("ping", "tools/list", "prompts/list", "resources/list", "resources/templates/list"):
        yield method, {}
    for uri in (STATIC, "demo://resource/dynamic/text/3", "demo://resource/session/a.gz", "demo://absent"):
        yield "resources/read", {"uri": uri}
    yield "prompts/get", {"name": f"{prefix}simple-prompt"}
    yield "prompts/get", {"name": f"{prefix}args-prompt", "arguments": {"city": "Oslo"}}
    yield "prompts/get", {"name": f"{prefix}args-prompt"}
    yield (
        "prompts/get",
        {"name": f"{prefix}resource-prompt", "arguments": {"resourceType": "Text", "resourceId": "1"}},
    )
    yield "completion/complete", {"ref": prompt, "argument": {"name": "department", "value": "S"}}
    yield "completion/complete", {"ref": TEMPLATE, "argument": {"name": "resourceId", "value": "1"}}
    yield "logging/setLevel", {"level": "debug"}
    yield "resources/subscribe", {"uri": STATIC}
    yield "resources/unsubscribe", {"uri": STATIC}


def converse(command, prefix):
    """For each request, all that came back until its reply: questions, notifications and the reply."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def send(**message):
            server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            server.stdin.flush()

        def read_until(is_last):
            messages = []
            while not (messages and is_last(messages[-1])):
                # The server stamps its resources with the time of day, and some questions with a new id.
                line = re.sub(rb"created at [^\"]*|[0-9a-f]{8}-[0-9a-f-]{27}", b"", server.stdout.readline())
                message = json.loads(line)
                if message.get("method") in ANSWERS:
                    send(id=message.pop("id"), result=ANSWERS[message["method"]])
                    message.setdefault("params", {})
                if not message.get("method", "").endswith("list_changed"):
                    messages.append(message)
            return messages

        def request(method, params):
            send(id=1, method=method, params=params)
            return read_until(lambda message: "method" not in message)

        try:
            capabilities = {"roots": {"listChanged": True}, "elicitation": {"form": {}, "url": {}}}
            about = {"name": "differential", "version": "1"}
            opening = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": about}
            (greeting,) = request("initialize", opening)
            send(method="notifications/initialized")
            assert "Roots updated" in str(
                read_until(lambda message: message["method"] == "notifications/message")
            )
            return greeting["result"], [(each, request(*each)) for each in requests(prefix)]
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_replies_differ_only_in_names_and_as_the_manual_says(tmp_path):
    settings = tmp_path / "mcp.json"
    settings.write_text(json.dumps({"mcpServers": {"e": {"command": "node", "args": [str(SERVER)]}}}))
    their_greeting, direct = converse(["node", SERVER], "")
    our_greeting, relayed = converse([sys.executable, "-m", "trio_tools", "serve", "--mcp", settings], "e_")

    assert our_greeting["instructions"] == f"# The tools of e\n\n{their_greeting['instructions']}"
    assert {**our_greeting["capabilities"], "tasks": ANY} == their_greeting["capabilities"]
    for ((method, params), theirs), (_, ours) in zip(direct, relayed, strict=True):
        their_result, our_result = theirs[-1].get("result"), ours[-1].get("result")
        if method in ("tools/list", "prompts/list"):
            for item in our_result[method.partition("/")[0]]:
                item["name"] = item["name"].removeprefix("e_")
        if method == "tools/list":
            their_result["tools"] = [
                each for each in their_result["tools"] if each["execution"]["taskSupport"] != "required"
            ]
            for tool in their_result["tools"]:
                tool.get("outputSchema", {}).pop("$schema", None)
            for tool in our_result["tools"]:
                if "outputSchema" in tool:
                    tool["outputSchema"] = tool["outputSchema"]["anyOf"][1]
        if params.get("name") == "get-env":
            their_variables, our_variables = (
                json.loads(each["content"][0]["text"]) for each in (their_result, our_result)
            )
            assert their_variables.items() <= our_variables.items()
        else:
            assert ours == theirs, (method, params)
