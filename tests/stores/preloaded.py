"""A WSGI app for `gunicorn --preload`. The master uses its store and client before it forks."""

import asyncio
import os

from agentloop import Agent, Client
from tests.stores.forking import open_store

store = open_store(os.environ["STORE"])
agent = Agent("openai-chat:m", client=Client(http=os.environ["HTTP"]))
# The master's loop stays open, so the workers inherit a live connection to the provider.
master = asyncio.new_event_loop()
master.run_until_complete(agent.conversation(id="master", store=store).run("master"))


def app(environ, start_response):
    id = environ["PATH_INFO"].strip("/")
    result = asyncio.run(agent.conversation(id=id, store=store).run(id))
    start_response("200 OK", [("worker", str(os.getpid()))])
    return [result.output.encode()]


def child_exit(server, worker):
    """A gunicorn hook. The master closes its store while the other workers keep writing."""
    master.run_until_complete(store.aclose())
