import os
import ssl

import anyio
import httpx
import httpx2
import pytest
import trustme

from tests.providers.server import Server

TRANSPORTS = ["httpx", "aiohttp", "own httpx", "own httpx2"]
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
def built_in(request):
    """Each transport whose connections agentloop owns."""
    return request.param


@pytest.fixture(params=["httpx", "aiohttp", httpx, httpx2], ids=TRANSPORTS)
async def new_http(request):
    """Makes a value for `Client(http=)`, from the environment as it is then, for each transport."""
    made = []

    def make():
        if isinstance(request.param, str):
            return request.param
        trust = os.getenv("SSL_CERT_FILE")  # loading the system's certificates is slow
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if trust:
            context.load_verify_locations(trust)
        limits = request.param.Limits(max_connections=None)
        made.append(request.param.AsyncClient(verify=context, limits=limits))
        return made[-1]

    yield make
    for client in made:
        await client.aclose()


@pytest.fixture
def http(new_http):
    return new_http()


@pytest.fixture
def tls(monkeypatch, tmp_path):
    """A server's context, with a certificate for 127.0.0.1 that the environment trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    return context


@pytest.fixture(params=["whole", "streamed"])
def on_event(request):
    """Runs a test with and without streaming."""
    return (lambda event: None) if request.param == "streamed" else None
