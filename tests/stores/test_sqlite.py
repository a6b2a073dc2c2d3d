import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agentloop import StoreError
from agentloop.stores import SQLiteStore
from tests.stores.test_conversations import say


@pytest.fixture
def locked(file):
    with closing(sqlite3.connect(file.path, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield connection


async def test_the_event_loop_runs_while_the_file_is_locked(file, locked):
    async with file.open() as store:
        running = asyncio.create_task(say(store, "c"))
        await asyncio.wait([running], timeout=0.3)
        assert not running.done()
        locked.execute("COMMIT")
        assert (await running).output == "Hi."


async def test_a_lock_held_past_the_timeout_is_an_error(file, locked):
    async with file.open(timeout=0.1) as store:
        with pytest.raises(StoreError, match="locked.*raise timeout="):
            await say(store, "c")


async def test_reading_creates_no_file(file):
    async with file.open() as store:
        assert (await store.load("c"), await store.list()) == (None, [])
    assert not Path(file.path).exists()


async def test_the_file_may_hold_your_own_tables(file):
    file.sql("CREATE TABLE orders AS SELECT 7")
    file.sql("PRAGMA user_version = 42")
    async with file.open() as store:
        await say(store, "c")
    assert file.sql("SELECT * FROM orders, pragma_user_version") == [(7, 42)]


async def test_a_file_in_a_newer_format_is_not_modified(file):
    file.sql("CREATE TABLE agentloop_format AS SELECT 2 AS version")
    before = Path(file.path).read_bytes()
    async with file.open() as store:
        with pytest.raises(StoreError, match="format version 2"):
            await say(store, "c")
    assert Path(file.path).read_bytes() == before


@pytest.mark.parametrize(
    ("path", "said"),
    [("notes.txt", "path of an SQLite database"), ("no/such.db", "folder exists"), (".", "folder")],
)
async def test_a_wrong_path_is_explained(tmp_path, path, said):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 99)
    async with SQLiteStore(tmp_path / path) as store:
        with pytest.raises(StoreError, match=said):
            await say(store, "c")
    assert notes.read_text() == "Not a database. " * 99


async def test_a_relative_path_is_fixed_when_the_store_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with SQLiteStore("a b?é#.db") as store:
        monkeypatch.chdir("..")
        await say(store, "c")
    assert [path.name for path in tmp_path.iterdir()] == ["a b?é#.db"]


async def test_a_store_in_memory_lasts_until_it_is_closed():
    async with SQLiteStore(":memory:") as store:
        await say(store, "c")
        assert await store.list() == ["c"]
    assert await store.list() == []
