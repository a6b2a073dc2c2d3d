"""A service's clients: `service_load.py APP PORT PID RATE SECONDS`.

It prints its figures as a line of JSON, and fails on any wrong answer.
"""

import asyncio
import gc
import json
import os
import random
import sys
import time
import uuid
from statistics import median

import aiohttp
import paced
import psutil
import workload

TOKENS = 100
LATENCY = 0.2


def ours(prompt):
    return "/chat", {"json": {"prompt": prompt}}, ("type", "text_delta", "text")


def peer_agno(prompt):
    form = {"message": prompt, "stream": "true"}
    return "/agents/support/runs", {"data": form}, ("event", "RunContent", "content")


def peer_pydantic_ai(prompt):
    message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": prompt}]}
    body = {"trigger": "submit-message", "id": uuid.uuid4().hex, "messages": [message]}
    return "/chat", {"json": body}, ("type", "text-delta", "delta")


REQUESTS = {each.__name__: each for each in (ours, peer_agno, peer_pydantic_ai)}
"""Each gives a path, a body, and an event of text: the field with its kind, that, and its text."""


async def chat(session, app, wait, tokens=TOKENS, latency=LATENCY):
    """Milliseconds to the first token, and each token's delay."""
    await asyncio.sleep(wait)
    size = workload.SERVICE_RESULT_SIZE
    prompt = workload.prompt(steps=3, size=size, tokens=tokens, latency=latency)
    path, body, (field, kind, text) = REQUESTS[app](prompt)
    began, pieces, event = time.monotonic_ns(), paced.Arrivals(), None
    async with session.post(path, **body) as response:
        if response.status != 200:
            raise AssertionError(f"The status is {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if event.get(field) == kind and event.get(text):
                    pieces.append(event[text])
    if not pieces:
        raise AssertionError(f"The answer has no text. Its last event is {event}.")
    return (pieces.times[0] - began) / 1e6, pieces.delays(tokens)


async def connections():
    """How many the worker has opened to the provider, by protocol."""
    url = os.environ["OPENAI_BASE_URL"].removesuffix("/v1") + "/counts/connections"
    async with aiohttp.request("GET", url) as response:
        counts = await response.json()
    counts["HTTP/1.1"] -= 1  # this one
    return counts


async def main(app, port, pid, rate, seconds):
    worker, rate, choose = psutil.Process(int(pid)), float(rate), random.Random(0)
    count = max(round(rate * float(seconds)), 1)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # each chat is another user's
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        # A running service has finished its imports, and has connections to its provider.
        await asyncio.gather(*(chat(session, app, 0, 3, 0) for _ in range(round(3 * rate) + 1)))
        gc.disable()
        before = sum(worker.cpu_times()[:2])
        waits = (at / rate + choose.random() / paced.TOKENS_A_SECOND for at in range(count))
        chats = await asyncio.gather(*(chat(session, app, wait) for wait in waits))
        cpu = sum(worker.cpu_times()[:2]) - before
    opened = await connections()
    figures = {
        "cpu": cpu / count * 1e3,
        "first": median(first for first, _ in chats),
        **paced.delay_figures([delays for _, delays in chats]),
        "protocol": max(opened, key=opened.get),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
