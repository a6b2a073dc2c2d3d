"""Stores and clients that were used before their process forked."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.fastapi.serving import ROOT, client_of, until
from tests.providers.server import Server
from tests.providers.wire import text_reply

APP = "tests.stores.preloaded"


@pytest.fixture
async def provider():
    async with Server() as server:
        server.replies = [lambda request: text_reply(text=request.body["messages"][-1]["content"])]
        yield server


@pytest.mark.parametrize(
    ("case", "runs"), [("parent_closes", 7), ("parent_is_writing", 9), ("child_exits_normally", 3)]
)
async def test_every_completed_run_is_stored(place, store, case, runs):
    command = [sys.executable, "-Wignore::DeprecationWarning", "-m", "tests.stores.forking"]
    done = subprocess.run(
        [*command, case, place.address], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
    completed = done.stdout.split()
    assert len(completed) >= runs
    assert sorted(await store.list()) == sorted(completed)
    for id in completed:
        assert len(await store.load(id)) == 2


@pytest.mark.parametrize("http", ["httpx", "aiohttp"])
async def test_preloaded_gunicorn_workers_lose_no_run(place, store, provider, http, tmp_path):
    settings = {"STORE": place.address, "HTTP": http, "OPENAI_BASE_URL": provider.url}
    log, workers, ids = tmp_path / "log", set(), []

    async def ask(client):
        ids.append(id := f"c{len(ids)}")
        response = await client.get(f"/{id}")
        assert response.text == id, log.read_text()
        workers.add(int(response.headers["worker"]))

    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        options = "--preload", "--workers=3", f"--bind=fd://{listener.fileno()}"
        master = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, f"--config=python:{APP}", f"{APP}:app"],
            cwd=ROOT,
            env=os.environ | settings | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            async with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                while len(workers) < 3:
                    await asyncio.gather(*(ask(client) for _ in range(6)))
                os.kill(workers.pop(), signal.SIGTERM)  # the master forks a replacement
                await until(lambda: log.read_text().count("Booting worker") == 4)
                await asyncio.gather(*(ask(client) for _ in range(6)))
        finally:
            os.killpg(master.pid, signal.SIGKILL)
            master.wait()
    assert not re.search("Traceback|Task was destroyed|Unclosed", log.read_text())
    assert sorted(await store.list()) == sorted([*ids, "master"])
    for id in ids:
        assert (await store.load(id))[-1].text == id


@pytest.mark.parametrize("http", ["httpx", "aiohttp"])
async def test_a_child_never_uses_its_parents_connection_to_a_provider(provider, http):
    program = f"""
import asyncio, os
from agentloop import Agent, Client
agent, loop = Agent("openai-chat:m", client=Client(http={http!r})), asyncio.new_event_loop()
def ask(prompt):
    print(loop.run_until_complete(agent.run(prompt)).output, flush=True)
ask("before")
if os.fork() == 0:
    ask("child")
    loop.run_until_complete(agent.aclose())
    os._exit(0)
os.wait()
ask("after")
"""
    environment = os.environ | {"OPENAI_BASE_URL": provider.url}
    command = [sys.executable, "-c", program]
    done = await asyncio.to_thread(
        subprocess.run, command, env=environment, timeout=60, capture_output=True, check=True
    )
    assert (done.stdout.split(), provider.connections) == ([b"before", b"child", b"after"], 2)
    assert not re.search(b"Traceback|Unclosed", done.stderr)  # the parent never closed its loop
