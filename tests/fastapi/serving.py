"""Running an app under uvicorn, in this event loop or in a process, and reading its streams."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import uvicorn

ROOT = Path(__file__).parents[2]
PATIENCE = 60


class _Server(uvicorn.Server):
    capture_signals = staticmethod(contextlib.nullcontext)


@contextlib.asynccontextmanager
async def serving(app):
    # With no lifespan, the app builds its middleware at the first request, after a test set it up.
    server = _Server(uvicorn.Config(app, port=0, lifespan="off", log_config=None, ws="none"))
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    try:
        async with client_of(f"http://127.0.0.1:{port}") as client:
            yield client
    finally:
        task.cancel()  # uvicorn's own shutdown sleeps for a fifth of a second
        server.servers[0].close()
        await asyncio.wait([task, *server.server_state.tasks], timeout=PATIENCE)
        for connection in [*server.server_state.connections]:  # Node keeps its own alive
            connection.transport.abort()


def client_of(url):
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


class Process:
    """`python -m ...`, for a module that starts uvicorn. Its output is in `log`."""

    def __init__(self, arguments, folder, **environment):
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
        while not (found := re.search(r"running on (http://\S+:(\d+))", self.log)):
            assert self._process.poll() is None, self.log
            time.sleep(0.02)
        self.url, self.port = found[1], int(found[2])
        self.terminate, self.poll = self._process.terminate, self._process.poll

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        self.terminate()
        self._process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.wait()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def events_of(text):
    """The JSON of each event, parsed as strictly as a browser does."""

    def refuse(constant):
        raise ValueError(f"JSON has no {constant}")

    lines = [line for line in re.split("[\r\n]", text) if line.startswith("data: ")]
    return [json.loads(line.removeprefix("data: "), parse_constant=refuse) for line in lines]


def streamed_text(events):
    return "".join(event["text"] for event in events if event["type"] == "text_delta")


@contextlib.asynccontextmanager
async def connected(port, path, body):
    """A POST on a bare socket, which is dropped when the block ends. Gives its reader."""
    content = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(content)}\r\n\r\n"
        f"{content}".encode()
    )
    try:
        yield reader
    finally:
        writer.transport.abort()


class Gate:
    """Something for a tool or a model to wait at."""

    def __init__(self):
        self.reached, self.opened, self.cancelled = (asyncio.Event() for _ in range(3))

    async def wait(self):
        self.reached.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return "done"
