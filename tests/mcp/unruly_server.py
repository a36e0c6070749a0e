"""A stdio MCP server that misbehaves on request: `unruly_server.py LOG [MODE]`.

It does one thing at a time and speaks protocol 2025-11-25, with no SDK in the way. Everything
that it reads is appended to LOG, so that tests can see what reached it.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LOG = Path(sys.argv[1])
MODE = sys.argv[2] if len(sys.argv) > 2 else "plain"
ODD_NAMES = ["get-item", "get_item", "get.item", "class", "3d", "x" * 100 + "a", "x" * 100 + "b"]
SLEEPER = [sys.executable, "-c", "import time; time.sleep(120)"]
ODD_SCHEMAS = {
    "empty": {"type": "object", "properties": []},
    "null": {"type": "object", "properties": None, "required": None},
    "draft4": {
        "properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True}}
    },
    "nullable": {"properties": {"n": {"type": "integer", "nullable": True}}, "required": ["n"]},
    "dangling": {"properties": {"n": {"$ref": "#/definitions/Gone"}, "any": True}},
    "misspelt": {"properties": {"n": {"type": "whole number"}}},
}
TOOLS = {}
parked = []


def record(entry):
    with LOG.open("a") as log:
        log.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def say(request, text):
    send(id=request["id"], result={"content": [{"type": "text", "text": str(text)}]})


def tool(function):
    TOOLS[function.__name__] = function
    return function


@tool
def echo(request, **arguments):
    say(request, json.dumps(arguments))


@tool
def pid(request):
    say(request, os.getpid())


@tool
def surroundings(request):
    say(request, json.dumps({"cwd": os.getcwd(), "env": dict(os.environ)}))


@tool
def reply(request, **message):
    send(id=request["id"], **message)


@tool
def typed(request, **message):
    send(id=request["id"], **message)


@tool
def listy(request, result):
    send(id=request["id"], result=result)


@tool
def table(request, length, distinct):
    rows = [{"id": n % distinct} for n in range(length)]
    send(id=request["id"], result={"content": [], "structuredContent": {"rows": rows}})


@tool
def sleep(request, seconds):
    time.sleep(seconds)
    say(request, "rested")


@tool
def block(request, until):
    while not os.path.exists(until):
        time.sleep(0.01)
    say(request, "released")


@tool
def park(request):
    parked.append(request)


@tool
def spawn(request):
    say(request, subprocess.Popen(SLEEPER, start_new_session=True).pid)


@tool
def crash(request, heir=False):
    if heir:
        record({"heir": subprocess.Popen(SLEEPER).pid})
    print("chatter\n" * 5000 + "disk on fire", file=sys.stderr, flush=True)
    os._exit(3)


@tool
def blurt(request):
    sys.exit(f"cannot log in with {sys.argv[3:]} and {os.environ['AUTH'].split()[1]}")


@tool
def retire(request):
    say(request, "goodbye")
    os._exit(0)


@tool
def hang_up(request):
    os.close(1)
    time.sleep(120)


@tool
def wedge(request):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say(request, os.getpid())
    time.sleep(120)


@tool
def tick(request, count, interval):
    token = request["params"]["_meta"]["progressToken"]
    for step in range(1, count + 1):
        time.sleep(interval)
        report = {"progressToken": token, "progress": step, "total": count, "message": f"step {step}"}
        send(method="notifications/progress", params=report)
    say(request, "done")


@tool
def noisy(request):
    sys.stderr.write("e" * 2**20)
    sys.stderr.flush()
    write(b'Listening...\n\xff\xfe\n\n{"level": "info", "id": %d}\n[1]\n{"cut": \n' % request["id"])
    write(b'{"a":' * 100_000 + b"\nno newline after this")
    say(request, "heard")


@tool
def garbled(request):
    write(b'{"jsonrpc": "2.0", "id": %d, "result": {"content": ' % request["id"])
    write(b'[{"type": "text", "text": "a\xffb \\ud83d"}]}}\r\n')


@tool
def flood(request, mebibytes):
    say(request, "x" * (mebibytes * 2**20))


@tool
def grow(request):
    TOOLS["sprout"] = TOOLS.pop("pid")
    send(method="notifications/tools/list_changed")
    say(request, "grown")


def mirror(request, **arguments):
    send(id=request["id"], result={"structuredContent": arguments})


def describe(name):
    listed = {"name": name, "inputSchema": {"type": "object"}}
    if name == "table":
        rows = {"type": "array", "uniqueItems": True}
        listed["outputSchema"] = {"type": "object", "properties": {"rows": rows}}
    if name == "listy":
        listed["inputSchema"] = {"properties": {"result": {}}, "additionalProperties": False}
        listed["outputSchema"] = {"type": "array"}
    if name == "typed":
        properties = {"n": {"type": "integer"}, "word": {"type": "string", "pattern": r"^\p{L}+$"}}
        listed["inputSchema"] = listed["outputSchema"] = {"type": "object", "properties": properties}
    return listed


def list_tools(request):
    tools = [describe(name) for name in TOOLS]
    page = int(request.get("params", {}).get("cursor") or 0)
    result = {"tools": tools}
    if MODE == "paged":
        result = {"tools": tools[page : page + 2]}
        if page + 2 < len(tools):
            result["nextCursor"] = str(page + 2)
    elif MODE == "endless":
        result = {"tools": [], "nextCursor": str(page + 1)}
    elif MODE == "vast":
        result = {"tools": [describe(f"t{page}_{n}") for n in range(3000)], "nextCursor": str(page + 1)}
    elif MODE == "sloppy":
        tools += [describe("echo"), describe("\n")]
    elif MODE == "dialects":
        schemas = ODD_SCHEMAS.items()
        result = {
            "tools": [{"name": name, "inputSchema": each, "outputSchema": each} for name, each in schemas]
        }
    elif MODE == "audiences":
        extras = {
            "task": {"execution": {"taskSupport": "required"}},
            "maybe_task": {"execution": {"taskSupport": "optional"}},
            "app": {"_meta": {"ui": {"visibility": ["app"]}}},
            "both": {"_meta": {"ui": {"visibility": ["model", "app"]}}},
        }
        result = {"tools": [describe(name) | extra for name, extra in extras.items()]}
    elif MODE == "terse":
        huge = {"type": "object", "properties": {"n": {"pattern": "a{99999999999}"}}}
        tools = [{"name": "echo", "inputSchema": {}}, {"name": "pid"}, {"name": "park", "inputSchema": huge}]
        tools.append({"name": "reply", "inputSchema": None, "outputSchema": {"type": "array"}})
        result = {"tools": tools, "nextCursor": ""}
    elif MODE == "restless":
        send(method="notifications/tools/list_changed")
    send(id=request["id"], result=result)


def handle(request):
    method = request.get("method")
    if method == "initialize":
        capabilities = {} if MODE == "toolless" else {"tools": {"listChanged": True}}
        about = {"name": "unruly", "version": "1"}
        greeting = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": about}
        send(id=request["id"], result={**greeting, "instructions": "Handle with care."})
    elif method == "tools/list" and parked and MODE == "overloaded":
        send(id=request["id"], error={"code": -32603, "message": "Try later"})
        if LOG.read_text().count("tools/list") == 4:
            say(parked.pop(), "at last")
    elif method == "tools/list" and MODE != "toolless":
        list_tools(request)
    elif method == "tools/call":
        TOOLS[request["params"]["name"]](request, **request["params"]["arguments"])
    elif method == "notifications/cancelled":
        while parked:
            say(parked.pop(), "too late")
    elif MODE == "brittle" and method == "server/discover":
        sys.stdin.buffer.readline()  # as the SDK's reading thread does
        sys.exit("a request before initialize")
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})


def main():
    record({"method": "launched"})
    if LOG.with_suffix(".broken").exists():
        sys.exit("no licence key")
    if MODE == "silent":
        time.sleep(120)
    while MODE == "sociable" and LOG.read_text().count("launched") < 3:
        time.sleep(0.01)
    if MODE == "odd":
        TOOLS.clear()
        TOOLS.update(dict.fromkeys(ODD_NAMES, lambda request: say(request, request["params"]["name"])))
    if MODE == "dialects":
        TOOLS.update(dict.fromkeys(ODD_SCHEMAS, mirror))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        record(request)
        handle(request)
    record({"method": "end of input"})


main()
