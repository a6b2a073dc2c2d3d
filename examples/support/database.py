"""Just enough SQL access for the shop, on SQLite or PostgreSQL. Use your own in its place.

Each query is a transaction with a connection of its own, so parallel tool calls share nothing.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

Rows: TypeAlias = list[tuple[Any, ...]]
Query: TypeAlias = Callable[..., Awaitable[Rows]]
"""Takes a statement, and a value for each `?` in it."""


def open_sqlite(path: Path, schema: str) -> Query:
    def query(statement: str, *values: object) -> Rows:
        with closing(sqlite3.connect(path)) as db, db:
            return db.execute(statement, values).fetchall()

    with closing(sqlite3.connect(path)) as db:
        db.executescript(schema)
    return lambda *arguments: asyncio.to_thread(query, *arguments)


def open_postgres(url: str, schema: str) -> Query:
    import psycopg  # from agentloop's postgres extra

    def query(statement: str, *values: object) -> Rows:
        with psycopg.connect(url, autocommit=True) as db:
            cursor = db.execute(statement.replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []

    query(f"SELECT pg_advisory_xact_lock(hashtext('shop')); {schema}")  # workers start together
    return lambda *arguments: asyncio.to_thread(query, *arguments)
