"""The tools, resources and prompts that the conformance suite's scenarios ask for. See conformance.mjs."""

import json
import sys
import time


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Inside."}}


IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
CHOICES = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2)]
OPTIONS = {"type": "string", "enum": ["option1", "option2"]}
CONTENTS = {
    "test_simple_text": [text("Words.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [text("Words."), IMAGE, embedded("test://mixed-content-resource")],
}
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": OPTIONS,
        "titledSingle": {"type": "string", "oneOf": CHOICES},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        "untitledMulti": {"type": "array", "items": OPTIONS},
        "titledMulti": {"type": "array", "items": {"anyOf": CHOICES}},
    },
}
OTHER_TOOLS = ["test_error_handling", "test_tool_with_logging", "test_tool_with_progress", "test_sampling"]
PROMPTS = {
    "test_simple_prompt": lambda arguments: text("Words."),
    "test_prompt_with_arguments": lambda arguments: text(str(arguments)),
    "test_prompt_with_embedded_resource": lambda arguments: embedded(arguments["resourceUri"]),
    "test_prompt_with_image": lambda arguments: IMAGE,
}
messages = map(json.loads, sys.stdin)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def ask(method, **params):
    send(id="question", method=method, params=params)
    answer = next(each for each in messages if each.get("id") == "question")
    return {"content": [text(json.dumps(answer))]} if "result" in answer else {"content": [], "isError": True}


def call(name, meta):
    if name in FORMS:
        return ask(
            "elicitation/create",
            message="Well?",
            requestedSchema={"type": "object", "properties": FORMS[name]},
        )
    if name == "test_sampling":
        return ask(
            "sampling/createMessage", messages=[{"role": "user", "content": text("Well?")}], maxTokens=9
        )
    for step in (0, 50, 100):
        if name == "test_tool_with_logging":
            send(method="notifications/message", params={"level": "info", "data": f"At {step}."})
        elif name == "test_tool_with_progress":
            send(method="notifications/progress", params={**meta, "progress": step, "total": 100})
        time.sleep(0.02)
    return {"content": CONTENTS.get(name, [text("Done.")]), "isError": name == "test_error_handling"}


def answer(method, params):
    match method:
        case "initialize":
            capabilities = {name: {} for name in ("tools", "prompts", "logging", "completions")}
            capabilities["resources"] = {"subscribe": True}
            about = {"name": "conformance", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": about}
        case "tools/list":
            names = [*CONTENTS, *FORMS, *OTHER_TOOLS]
            return {
                "tools": [
                    {"name": each, "description": each, "inputSchema": {"type": "object"}} for each in names
                ]
            }
        case "tools/call":
            return call(params["name"], params.get("_meta"))
        case "resources/list":
            return {"resources": [{"uri": "test://static-text", "name": "text", "description": "Text."}]}
        case "resources/read":
            body = {"blob": "AAAA"} if "binary" in params["uri"] else {"text": params["uri"]}
            return {"contents": [{"uri": params["uri"], "mimeType": "text/plain", **body}]}
        case "prompts/list":
            return {"prompts": [{"name": each, "description": each} for each in PROMPTS]}
        case "prompts/get":
            return {
                "messages": [{"role": "user", "content": PROMPTS[params["name"]](params.get("arguments"))}]
            }
        case "completion/complete":
            return {"completion": {"values": []}}
        case "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe":
            return {}


for message in messages:
    if "id" in message:
        result = answer(message["method"], message.get("params", {}))
        if result is None:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
        else:
            send(id=message["id"], result=result)
