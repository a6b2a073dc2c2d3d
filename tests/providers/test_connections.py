"""Connections are reused, and closed however their owner ends."""

import asyncio
import gc
import gzip
import subprocess
import sys

import httpx
import httpx2
import pytest

from agentloop import ModelError
from tests.providers.server import HANG, ScriptedReply, as_events
from tests.providers.wire import APIS, ask, text_events, text_reply


@pytest.mark.parametrize("api", APIS)
async def test_a_stream_read_to_its_end_leaves_its_connection_reusable(server, built_in, api):
    server.replies = [as_events(*text_events(api, "Hello"))]
    async with server.client(api, http=built_in) as client:
        for _ in range(3):
            await ask(client, lambda event: None)
        assert server.connections == 1
    await server.all_closed()
    assert (await ask(client)).message.text == "Hello"


async def test_a_second_burst_opens_no_new_connection(server, built_in):
    server.replies = [text_reply()]
    client = server.client(http=built_in)
    for _ in range(2):
        await asyncio.gather(*(ask(client) for _ in range(40)))
    assert server.connections == 40


async def test_what_a_burst_left_idle_is_closed(server, monkeypatch):
    monkeypatch.setattr("agentloop._providers.transports.over_httpx.KEEP_ALIVE", -1)
    server.replies = [text_reply()]
    client = server.client()
    await asyncio.gather(*(ask(client) for _ in range(5)))
    server.replies = [HANG]
    with pytest.raises(ModelError):
        await ask(client.replace(timeout=0.1, max_attempts=1))
    await server.all_closed()


async def test_a_client_that_is_dropped_closes_its_connections(server, built_in):
    server.replies = [text_reply()]
    await ask(server.client(http=built_in))
    gc.collect()
    await server.all_closed()


async def test_a_second_event_loop_works_with_no_warning(server, built_in):
    server.replies = [text_reply()]
    program = f"""
import asyncio, gc, sys
from agentloop import Client, Provider, get_response
provider = Provider(api="openai-chat", base_url={server.url!r})
client = Client(providers=dict(acme=provider), http={built_in!r}, max_concurrency=1)
async def main():
    await asyncio.gather(*(get_response("Hi", model="acme:m", client=client) for _ in range(2)))
for _ in range(2):
    asyncio.run(main())
    gc.collect()
async def drop_at_the_last_moment():
    own = Client(providers=dict(acme=provider), http={built_in!r})
    await asyncio.gather(*(get_response("Hi", model="acme:m", client=own) for _ in range(9)))
asyncio.run(drop_at_the_last_moment())
gc.collect()
print("genai_prices" in sys.modules)
"""
    pipe = asyncio.subprocess.PIPE
    flags = ["-W", "always::ResourceWarning", "-c", program]
    child = await asyncio.create_subprocess_exec(sys.executable, *flags, stdout=pipe, stderr=pipe)
    assert await child.communicate() == (b"False\n", b"")
    assert (server.connections, len(server.requests)) == (2 + 9, 4 + 9)


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_the_users_own_client_is_used_and_left_open(server, library):
    (plain,) = text_reply().chunks
    server.replies = [ScriptedReply([gzip.compress(plain)], 200, {"content-encoding": "gzip"})]

    async def read_it(response):
        await response.aread()

    async with library.AsyncClient(
        headers={"x-own": "1"}, event_hooks={"response": [read_it]}
    ) as own:
        async with server.client(http=own) as client:
            assert (await ask(client)).message.text == "Hello"
        assert (own.is_closed, server.requests[0].headers["x-own"]) == (False, "1")


async def test_closing_a_client_does_not_lose_a_request_in_flight(server, built_in, waits):
    arrived = asyncio.Event()
    server.replies = [lambda _: arrived.set() or HANG, text_reply()]
    client = server.client(http=built_in)
    asking = asyncio.create_task(ask(client))
    await arrived.wait()
    await client.aclose()
    assert (await asking).message.text == "Hello"


async def test_aiohttp_runs_without_httpx(server):
    server.replies = [text_reply()]
    program = f"""
import asyncio, sys
sys.modules["httpx"] = None
from agentloop import Agent, Client, Provider
provider = Provider(api="openai-chat", base_url={server.url!r})
agent = Agent("acme:m", client=Client(providers=dict(acme=provider), http="aiohttp"))
print(asyncio.run(agent.run("Hi")).output)
"""
    output = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", program])
    assert output == b"Hello\n"
