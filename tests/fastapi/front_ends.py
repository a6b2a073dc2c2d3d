"""A service with both protocols, and a way to drive their official clients against it."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from agentloop.fastapi import AGUIRequest, AGUIResponse, VercelRequest, VercelResponse

HERE = Path(__file__).parent
PNG = "iVBORw0KGgoAAAANSUhEUg=="


class VercelBody(VercelRequest):
    max_attachments = max_tools = 2
    max_attachment_bytes = 100


class AGUIBody(AGUIRequest):
    max_attachments = max_tools = 2
    max_attachment_bytes = 100


@pytest.fixture
def serve(app, store):
    def add(agent, show=(), sdk=7, store=store, **options):
        conversation = agent.conversation(id="t", store=store)

        @app.post("/chat")
        async def chat(body: VercelBody):
            return VercelResponse(body.stream(agent, store, **options), body, show=show, sdk=sdk)

        @app.get("/chat/t")
        async def messages():
            await conversation.load()
            return VercelResponse.messages(conversation, show=show)

        @app.get("/chat/t/stream")
        async def resume():
            return VercelResponse(conversation.follow(), show=show, sdk=sdk)

        @app.post("/agui")
        async def agui(body: AGUIBody):
            return AGUIResponse(body.stream(agent, store, **options), body, show=show)

        @app.post("/connect")
        async def connect():
            return AGUIResponse(conversation.follow(), "t", show=show)

        return conversation

    return add


@pytest.fixture(scope="session")
def node():
    if not (shutil.which("node") and (HERE / "node_modules/ai6").exists()):
        pytest.skip("The clients are not installed: run `npm ci --prefix tests/fastapi`")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", HERE / "clients.mjs"], **pipes, text=True) as process:
        yield process
        process.kill()


@pytest.fixture
def js(node, http):
    """Runs JavaScript and gives what it returns. What it puts in `kept` stays in scope."""

    async def run(code):
        url = str(http.base_url).rstrip("/")
        print(json.dumps({"url": url, "code": code}), file=node.stdin, flush=True)
        answer = json.loads(await asyncio.to_thread(node.stdout.readline))
        assert "error" not in answer, answer["error"]
        return answer.get("value")

    return run


def texts(call_args):
    """What the model was sent, without tool results."""
    messages = call_args.messages
    return [text for m in messages if (text := getattr(m, "content", getattr(m, "text", "")))]
