"""Where a test keeps its conversations. A place can be handed to another process."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlencode

from psycopg.conninfo import conninfo_to_dict

from agentloop.stores import PostgresStore, SQLiteStore
from tests.stores import postgres


@dataclass
class File:
    path: str

    def open(self, **options):
        return SQLiteStore(self.path, **options)

    @property
    def address(self):
        return self.path

    def sql(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


@dataclass
class Schema:
    url: str

    def open(self, **options):
        return PostgresStore(self.url, **options)

    @property
    def address(self):
        """As the command line takes it."""
        return f"postgresql://?{urlencode(conninfo_to_dict(self.url))}"

    def sql(self, statement):
        return postgres.sql(self.url, statement)
