"""Stores, which let a conversation outlive its process and continue in any worker."""

from agentloop._types.store import Lease, Store
from agentloop.stores._overview import Overview
from agentloop.stores._postgres import PostgresStore
from agentloop.stores._sqlite import SQLiteStore

__all__ = ["Lease", "Overview", "PostgresStore", "SQLiteStore", "Store"]
