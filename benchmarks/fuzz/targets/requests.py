"""What a service's clients send: the bodies of each protocol, and cursors."""

import base64
import contextlib
import functools
import json
import zlib

import httpx
from fastapi import FastAPI

from agentloop import CannotResume
from agentloop.fastapi import (
    AGUIRequest,
    AGUIResponse,
    ChatRequest,
    ResumeRequest,
    RunResponse,
    VercelRequest,
    VercelResponse,
    add_exception_handlers,
    wait_for_runs,
)
from benchmarks.fuzz.targets.stored import SHOW, ListStore, new_agent

app = FastAPI()
add_exception_handlers(app)
HTTP = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


class Vercel(VercelRequest):
    max_attachments = max_tools = 2


class AGUI(AGUIRequest):
    max_attachments = max_tools = 2


@app.post("/vercel")
async def vercel(body: Vercel):
    return VercelResponse(body.stream(app.state.agent, app.state.store, id="a"), body, show=SHOW)


@app.post("/vercel/unstored")
async def vercel_unstored(body: Vercel):
    return VercelResponse(app.state.agent.stream(body.prompt, body.history), body, show=SHOW)


@app.post("/ag-ui")
async def agui(body: AGUI):
    return AGUIResponse(body.stream(app.state.agent, app.state.store, id="a"), body, show=SHOW)


@app.post("/ag-ui/unstored")
async def agui_unstored(body: AGUI):
    return AGUIResponse(app.state.agent.stream(body.prompt, body.history), body, show=SHOW)


@app.post("/chat")
async def chat(body: ChatRequest):
    app.state.chat = app.state.agent.conversation(body.history)
    return RunResponse(app.state.chat.stream(body.prompt), show=SHOW)


@app.post("/resume")
async def resume(body: ResumeRequest):
    events = app.state.chat.stream(approvals=body.approvals, results=body.results)
    return RunResponse(events, show=SHOW)


async def post(paths, data):
    """A body to a line, for one conversation. Each is refused with a 4xx, or gets JSON events."""
    app.state.agent, app.state.store = new_agent(), ListStore()
    app.state.chat = app.state.agent.conversation()
    for body in data.split(b"\n", 3):
        for path in paths:
            headers = {"content-type": "application/json"}
            response = await HTTP.post(path, content=body, headers=headers)
            assert response.status_code < 500, response.text
            for line in response.content.splitlines():
                if line.startswith(b"data: ") and line != b"data: [DONE]":
                    json.loads(line[6:])
            await wait_for_runs()


PICTURE = base64.b64encode(b"GIF89a").decode()
TOOLS = [{"name": "ask", "description": "Ask.", "parameters": {"type": "object", "properties": {}}}]


def _lines(*bodies):
    return "\n".join(map(json.dumps, bodies)).encode()


def vercel_seeds():
    def body(*messages, **more):
        return {"id": "a", "messages": messages, "tools": TOOLS, **more}

    file = {"type": "file", "mediaType": "image/gif", "url": f"data:image/gif;base64,{PICTURE}"}
    prompt = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}, file]}
    approval = {"id": "pay1", "approved": True, "reason": "Yes"}
    parts = [
        {"type": "step-start"},
        {"type": "text", "text": "Wait."},
        {"type": "tool-pay", "toolCallId": "pay1", "state": "approval-responded"},
        {"type": "tool-locate", "toolCallId": "locate1", "state": "output-available"},
    ]
    parts[2]["approval"], parts[3]["output"] = approval, {"x": 1}
    reply = {"id": "2", "role": "assistant", "parts": parts, "metadata": {}}
    yield _lines(body(prompt), body(prompt, reply, messageId="2"))
    yield _lines(body(prompt), body(prompt, trigger="regenerate-message", messageId="2"))
    yield _lines(body(prompt), body(prompt, reply, prompt | {"id": "3"}))


def agui_seeds():
    def body(run, *messages, **more):
        return {"threadId": "a", "runId": run, "messages": messages, "tools": TOOLS, **more}

    image = {"type": "image", "source": {"type": "data", "value": PICTURE, "mimeType": "image/gif"}}
    prompt = {"id": "1", "role": "user", "content": [{"type": "text", "text": "Hi"}, image]}
    call = {"id": "locate1", "type": "function", "function": {"name": "locate", "arguments": "{}"}}
    reply = {"id": "2", "role": "assistant", "content": "Wait.", "toolCalls": [call]}
    result = {"id": "3", "role": "tool", "toolCallId": "locate1", "content": '{"x": 1}'}
    decision = {"interruptId": "pay1", "status": "resolved", "payload": {"approved": True}}
    yield _lines(body("r1", prompt), body("r2", prompt, reply, result, resume=[decision]))
    yield _lines(body("r1", prompt), body("r2", prompt, reply, prompt | {"id": "4"}))


def chat_seeds():
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    answers = {"approvals": {"pay3": True}, "results": {"locate3": {"x": 1}}, "errors": {}}
    yield _lines({"prompt": "Go", "history": history}, answers)
    yield _lines({"prompt": "Go"}, {"approvals": {"pay1": "No"}, "errors": {"locate1": "No GPS"}})


FOLLOWED = new_agent().conversation(id="a", store=ListStore())


async def cursors(data):
    """The bytes as a cursor, and then with the encoding and checksum that a fuzzer cannot guess."""
    sealed = base64.urlsafe_b64encode(data + zlib.crc32(data).to_bytes(4)).rstrip(b"=")
    for cursor in data, sealed:
        with contextlib.suppress(CannotResume):
            async with FOLLOWED.follow(after=cursor.decode(errors="surrogateescape")) as events:
                async for event in events:
                    assert event.to_json() and events.cursor


async def cursor_seeds():
    seen = []
    for prompt, answers in ("Go", {}), (None, {"pay1": True}):
        results = answers and {"locate1": {"x": 1}}
        async with FOLLOWED.stream(prompt, approvals=answers, results=results) as events:
            seen += [events.cursor async for _ in events]
    seeds = [base64.urlsafe_b64decode(cursor + "==")[:-4] for cursor in seen]
    sealed = base64.urlsafe_b64encode(seeds[0] + zlib.crc32(seeds[0]).to_bytes(4))
    assert sealed.decode().rstrip("=") == seen[0], "Cursors have a new format."
    return [*seeds, seen[0].encode()]


TARGETS = {
    "vercel": (functools.partial(post, ["/vercel", "/vercel/unstored"]), vercel_seeds),
    "ag-ui": (functools.partial(post, ["/ag-ui", "/ag-ui/unstored"]), agui_seeds),
    "chat-request": (functools.partial(post, ["/chat", "/resume"]), chat_seeds),
    "cursors": (cursors, cursor_seeds),
}
