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
asked = {}  # by the id of a request of ours, the call that waits for its answer
roots = []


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


@tool
def report(request, steps):
    token = request["params"]["_meta"]["progressToken"]
    for step in steps:
        send(method="notifications/progress", params={"progressToken": token, "progress": step, "total": 1})
    say(request, "done")


@tool
def announce(request, **notification):
    send(**notification)
    say(request, "announced")


@tool
def ask(request, **question):
    asked[f"ask {request['id']}"] = request
    send(id=f"ask {request['id']}", **question)


@tool
def known_roots(request):
    say(request, json.dumps(roots))


@tool
def guarded(request):
    say(request, "it ran")


def mirror(request, **arguments):
    send(id=request["id"], result={"structuredContent": arguments})


def describe(name):
    listed = {"name": name, "inputSchema": {"type": "object"}}
    if name == "guarded":
        listed["_meta"] = {"anthropic/requiresUserInteraction": True}
        listed["icons"] = [{"src": "data:image/png;base64,AAAA"}]
        listed["fieldOfTheFuture"] = 1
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


def handle_library(request, method, params):
    """In the modes "library A" and "library B" it has resources and prompts, a page for each."""
    shelf = MODE.split()[1]
    uri = params.get("uri", "")
    if shelf == "bare" and method.endswith("/list"):
        result = {"resources": None} if method == "resources/list" else {"prompts": [{}]}
    elif method == "resources/list":
        page = params.get("cursor", "1")
        result = {"resources": [{"name": page, "uri": f"book://{shelf}/{page}"}]}
        result |= {"nextCursor": "2"} if page == "1" else {}
    elif method == "resources/templates/list":
        result = {"resourceTemplates": [{"name": "loan", "uriTemplate": f"loan://{shelf}/{{id}}"}]}
    elif method == "resources/read" and uri.endswith("/hang"):
        return
    elif method == "resources/read" and (shelf in uri or uri.startswith("both:")):
        result = {"contents": [{"uri": uri, "text": f"from {shelf}"}], "_meta": {"shelf": shelf}}
    elif method == "prompts/list":
        result = {"prompts": [{"name": "review"}]}
    elif method == "prompts/get":
        text = f"{shelf} {params['name']} {params.get('arguments')}"
        result = {"messages": [{"role": "user", "content": {"type": "text", "text": text}}]}
    elif method == "completion/complete":
        result = {"completion": {"values": [shelf, params["ref"].get("name", "")]}}
    elif method in ("resources/subscribe", "resources/unsubscribe", "logging/setLevel", f"shelf/{shelf}"):
        result = {}
    else:
        code = -32002 if method == "resources/read" else -32601
        send(id=request["id"], error={"code": code, "message": f"Not on {shelf}"})
        return
    send(id=request["id"], result=result)


def handle(request):
    method = request.get("method")
    if method is None and request["id"] == "roots":
        roots[:] = request.get("result", {}).get("roots", [])
    elif MODE == "curious" and method == "notifications/initialized":
        form = {"message": "Ready?", "requestedSchema": {"type": "object", "properties": {}}}
        send(id="idle", method="elicitation/create", params=form)
    elif method is None and request["id"] == "idle":
        pass
    elif method is None:
        say(asked.pop(request["id"]), json.dumps(request.get("result") or request["error"]))
    elif MODE.endswith("rooted") and method in (
        "notifications/initialized",
        "notifications/roots/list_changed",
    ):
        send(id="roots", method="roots/list")
    elif method == "initialize":
        capabilities = {} if MODE == "toolless" else {"tools": {"listChanged": True}}
        if MODE.startswith("library"):
            capabilities |= {
                "resources": {"subscribe": True},
                "prompts": {},
                "completions": {},
                "logging": {},
            }
        advice = "Handle with care. " * 150 + "The end." if MODE == "wordy" else "Handle with care."
        about = {"name": "unruly", "version": "1"}
        greeting = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": about}
        send(id=request["id"], result={**greeting, "instructions": advice})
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
    elif MODE.startswith("library") and "id" in request:
        handle_library(request, method, request.get("params", {}))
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
    if MODE == "many":
        TOOLS.update({f"get_{n}_things_from_the_store": mirror for n in range(120)})
    if MODE == "dialects":
        TOOLS.update(dict.fromkeys(ODD_SCHEMAS, mirror))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        record(request)
        handle(request)
    record({"method": "end of input"})


main()
