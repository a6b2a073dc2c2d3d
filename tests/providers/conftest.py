import os

import anyio
import pytest

from tests.providers.server import Server

VENDORS = "OPENAI ANTHROPIC GOOGLE GEMINI OLLAMA GROQ OPENROUTER DEEPSEEK MISTRAL AZURE"


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in list(os.environ):
        if name.partition("_")[0] in VENDORS.split() or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
async def server():
    async with Server() as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The backoffs that were asked for, none of which is waited out."""
    asked, sleep = [], anyio.sleep

    async def record(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr(anyio, "sleep", record)
    return asked


@pytest.fixture(params=["httpx", "aiohttp"])
def http(request):
    return request.param


@pytest.fixture(params=["whole", "streamed"])
def on_event(request):
    """Runs a test with and without streaming."""
    return (lambda event: None) if request.param == "streamed" else None
