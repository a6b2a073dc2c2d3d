"""Programs that fork while they use a store: `python -m tests.stores.forking CASE DATABASE`.

Each prints the id of every run that completed.
"""

import asyncio
import multiprocessing
import os
import sys
import threading

from agentloop import Agent
from agentloop.stores import PostgresStore, SQLiteStore
from agentloop.testing import ScriptedModel

agent = Agent(ScriptedModel(lambda _: "Hi."))
processes = multiprocessing.get_context("fork")


def open_store(database):
    return SQLiteStore(database) if database.endswith(".db") else PostgresStore(database)


def run(store, id):
    result = asyncio.run(agent.conversation(id=id, store=store).run("Hello."))
    assert result.stop_reason == "completed"
    os.write(1, f"{id}\n".encode())


def parent_closes(database):
    """The child writes through an inherited store and a new one, after the parent has closed."""
    stores = [open_store(database), open_store(database)]
    for number, store in enumerate(stores):
        run(store, f"parent-{number}")
    barrier = processes.Barrier(2, timeout=60)

    def child():
        own = open_store(database)
        run(stores[0], "inherited-1")
        run(own, "own-1")
        barrier.wait()
        barrier.wait()
        run(stores[0], "inherited-2")
        run(own, "own-2")

    (process := processes.Process(target=child)).start()
    barrier.wait()
    run(stores[0], "parent-after")
    for store in stores:
        asyncio.run(store.aclose())
    barrier.wait()
    process.join()


def parent_is_writing(database):
    """Every fork happens while another thread runs one conversation after another."""
    store, done = open_store(database), threading.Event()
    run(store, "first")

    def write():
        number = 0
        while not done.is_set():
            run(store, f"parent-{(number := number + 1)}")

    (writer := threading.Thread(target=write)).start()
    for number in range(8):
        (process := processes.Process(target=run, args=(store, f"child-{number}"))).start()
        process.join()
    done.set()
    writer.join()


def child_exits_normally(database):
    """The child's clean-up must not close the parent's connections."""
    store = open_store(database)
    run(store, "before")
    if os.fork() == 0:
        run(store, "child")
        sys.exit()
    os.wait()
    run(store, "after")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
