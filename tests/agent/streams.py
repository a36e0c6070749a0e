"""A reply as each API streams it."""

import json

from trio_tools.agent import anthropic_messages, openai_chat, openai_responses


def encode(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def anthropic_events(say, number):
    blocks = []
    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(say.thinking)]
        deltas.append({"type": "signature_delta", "signature": f"sealed-{number}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if say.text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in pieces(say.text)])
        )
    for id, name, arguments in say.calls:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *pieces(arguments)]]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    return anthropic_stream(
        blocks, "max_tokens" if say.truncated else "tool_use" if say.calls else "end_turn"
    )


def anthropic_stream(blocks, stop_reason):
    usage = {"input_tokens": 4, "cache_read_input_tokens": 6, "output_tokens": 1}
    message = {
        "id": "msg",
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": "m",
        "usage": usage,
    }
    yield {"type": "message_start", "message": message}
    yield {"type": "ping"}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 3}}
    yield {"type": "message_stop"}


def chat_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def chat_events(say, number):
    yield chat_chunk({"role": "assistant", "content": None, "refusal": None})
    yield from (chat_chunk({"reasoning_content": piece}) for piece in pieces(say.thinking))
    yield from (chat_chunk({"content": piece}) for piece in pieces(say.text))
    for index, (id, name, arguments) in enumerate(say.calls):
        call = {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        if say.thinking and index == 0:
            call["extra_content"] = {"google": {"thought_signature": f"sealed-{number}"}}
        yield chat_chunk({"tool_calls": [call]})
        for piece in pieces(arguments):
            yield chat_chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chat_chunk({}, "length" if say.truncated else "tool_calls" if say.calls else "stop")
    yield {**chat_chunk({}), "choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}
    yield "[DONE]"


def responses_events(say, number):
    items = []
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        item = {"type": "reasoning", "summary": summary, "encrypted_content": f"sealed-{number}"}
        items.append((item, "reasoning_summary_text", say.thinking))
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        items.append(({"type": "message", "role": "assistant", "content": content}, "output_text", say.text))
    for id, name, arguments in say.calls:
        item = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
        items.append((item, "function_call_arguments", arguments))
    yield {"type": "response.created", "response": {"id": "resp", "status": "in_progress", "output": []}}
    for index, (item, kind, text) in enumerate(items):
        cut = say.truncated and index == len(items) - 1
        item.update(id=f"item_{number}_{index}", status="incomplete" if cut else "completed")
        yield from (
            {"type": f"response.{kind}.delta", "output_index": index, "delta": p} for p in pieces(text)
        )
        yield {"type": f"response.{kind}.done", "output_index": index}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = "incomplete" if say.truncated else "completed"
    response = {"id": "resp", "status": status, "output": [item for item, _, _ in items]}
    yield {
        "type": f"response.{status}",
        "response": {**response, "usage": {"input_tokens": 10, "output_tokens": 3}},
    }


EVENTS = {anthropic_messages: anthropic_events, openai_chat: chat_events, openai_responses: responses_events}
ERRORS = {
    anthropic_messages: {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    openai_chat: {"error": {"type": "server_error", "message": "Overloaded"}},
    openai_responses: {"type": "error", "code": "server_error", "message": "Overloaded"},
}
