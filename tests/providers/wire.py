"""Replies in each API's form, and ways to make one exchange."""

import json

import httpx
import pytest

from agentloop import (
    CallArgs,
    Client,
    Discarded,
    ModelError,
    Provider,
    TextDelta,
    ToolResult,
    ToolResultMessage,
    ToolSpec,
    UserMessage,
    get_response,
)
from tests.providers import aws
from tests.providers.server import as_events, as_json

APIS = ["openai-chat", "openai", "anthropic", "gemini"]
DONE = b"data: [DONE]\n\n"
LOOKUP = ToolSpec(
    name="lookup",
    description="Look up a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}},
)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def completion(finish="stop", usage=None, **message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": usage or {"prompt_tokens": 10, "completion_tokens": 2}}


def response(*output, **fields):
    usage = {"input_tokens": 10, "output_tokens": 2}
    return {"status": "completed", "error": None, "output": list(output), "usage": usage} | fields


def message_item(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def message(*content, stop="end_turn", usage=None):
    usage = usage or {"input_tokens": 10, "output_tokens": 2}
    return {"type": "message", "content": list(content), "stop_reason": stop, "usage": usage}


def message_events(*blocks, stop="end_turn"):
    """Each block is its start, then its deltas."""
    events = [{"type": "message_start", "message": message(stop=None)}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": 2, "input_tokens": None}
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
    return [*events, {"type": "message_stop"}]


def candidate(*parts, finish="STOP", **fields):
    only = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish, **fields}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 2}
    return {"candidates": [only], "usageMetadata": usage}


def text_body(api, text="Hello"):
    api = "gemini" if api == "vertex" else api
    if api == "bedrock":
        return aws.converse({"text": text})
    if api == "openai":
        return response(message_item(text))
    if api == "anthropic":
        return message({"type": "text", "text": text})
    return candidate({"text": text}) if api == "gemini" else completion(content=text)


def text_reply(api="openai-chat", text="Hello"):
    return as_json(text_body(api, text))


def text_events(api, *texts):
    """A whole stream. Its last item marks it as complete."""
    if api == "openai":
        deltas = [{"type": "response.output_text.delta", "delta": text} for text in texts]
        return [
            *deltas,
            {"type": "response.completed", "response": response(message_item("".join(texts)))},
        ]
    if api == "anthropic":
        deltas = [{"type": "text_delta", "text": text} for text in texts]
        return message_events(({"type": "text", "text": ""}, *deltas))
    if api == "gemini":
        return [*(candidate({"text": text}, finish=None) for text in texts), candidate()]
    ending = b"".join(as_events(chunk("stop"), DONE).chunks)
    return [*(chunk(content=text) for text in texts), ending]


def thinking_calls(api, text="Looking.", calls=(("c1", "lookup", {"city": "Oslo"}),)):
    """A reply that calls tools, with opaque state in which "SIGNED" appears."""
    api = "gemini" if api == "vertex" else api
    if api == "bedrock":
        uses = [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in calls]
        thinking = {"reasoningContent": {"reasoningText": {"text": "", "signature": "SIGNED"}}}
        return aws.converse(thinking, {"text": text}, *uses, stop="tool_use")
    if api == "openai":
        reasoning = {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "encrypted_content": "SIGNED",
        }
        items = [
            {"type": "function_call", "id": f"fc_{at}", "call_id": id, "name": name}
            | {"arguments": json.dumps(arguments)}
            for at, (id, name, arguments) in enumerate(calls)
        ]
        return response(reasoning, message_item(text, id="msg_1"), *items)
    if api == "anthropic":
        uses = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
        thinking = {"type": "thinking", "thinking": "", "signature": "SIGNED"}
        return message(thinking, {"type": "text", "text": text}, *uses, stop="tool_use")
    if api == "gemini":
        parts = [{"functionCall": {"id": i, "name": n, "args": a}} for i, n, a in calls]
        signed = [part | {"thoughtSignature": "SIGNED00"} for part in parts[:1]]
        return candidate({"text": text}, *signed, *parts[1:])
    made = [{"id": i, "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a in calls]
    details = [{"type": "reasoning.encrypted", "data": "SIGNED", "index": 0}]
    return completion("tool_calls", content=text, tool_calls=made, reasoning_details=details)


async def ask(client, on_event=None, **fields):
    """The `Reply` to exactly these call arguments."""
    args = CallArgs(**{"model": "acme:m", "messages": [UserMessage("Hi")]} | fields)
    replies = []

    async def around(_, send):
        replies.append(await send(args))
        return replies[-1]

    client = client.replace(around_request=around)
    await get_response("Hi", model=args.model, client=client, on_event=on_event)
    return replies[-1]


async def failure(client, **fields):
    with pytest.raises(ModelError) as caught:
        await ask(client, **fields)
    return caught.value


async def exchange(api, scripted, on_event=None, prefix="acme", name="m", **fields):
    """One exchange in memory, in exactly these chunks: the reply, and the body that was sent."""
    sent = []

    async def chunks():
        for piece in scripted.chunks:
            yield piece

    def respond(request):
        sent.append(json.loads(request.content.decode()))
        return httpx.Response(scripted.status, headers=scripted.headers, content=chunks())

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as http:
        providers = {prefix: Provider(api=api, base_url="http://127.0.0.1")}
        client = Client(providers=providers, http=http, max_attempts=1)
        return await ask(client, on_event, model=f"{prefix}:{name}", **fields), sent[0]


async def decoded(api, scripted, on_event=None):
    return (await exchange(api, scripted, on_event))[0]


async def encoded(api, **fields):
    return (await exchange(api, text_reply(api), **fields))[1]


async def step(api, history=None, **fields):
    """A history that has gained a signed call and its result."""
    history = history or [UserMessage("Hi")]
    reply, _ = await exchange(api, as_json(thinking_calls(api)), messages=history, **fields)
    call = reply.message.tool_calls[0]
    result = ToolResult(tool_call_id=call.id, tool=call.name, content="Rain")
    return [*history, reply.message, ToolResultMessage([result])]


def error_reply(message, status=400, **fields):
    return as_json({"error": {"message": message, **fields}}, status)


def answer(api, request, text="Hello"):
    """A reply in the form that the request asked for."""
    if request.path.endswith("converse-stream"):
        return aws.as_frames(*aws.events([{"text": piece} for piece in text]))
    if request.body.get("stream") or "stream" in request.path:
        return as_events(*text_events(api, *text))
    return text_reply(api, text)


def visible_text(events):
    """What a reader shows once it has applied every event."""
    text = ""
    for event in events:
        if isinstance(event, Discarded):
            text = ""
        elif isinstance(event, TextDelta):
            text += event.text
    return text
