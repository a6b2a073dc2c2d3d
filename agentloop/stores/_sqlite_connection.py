"""A connection to an SQLite file, the thread that uses it, and what both do at a fork.

No connection to a file may be open while the process forks. SQLite keeps one table, for the whole
process, of the locks that it holds on each file. A child inherits that table but not the locks, so
even its new connections would take none. Another process would then believe that it is the file's
last user, and delete the write-ahead log that the child is still committing to.

So a fork waits for the operations in progress and closes every connection. Parent and child each
open a new one at their next operation.
"""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

T = TypeVar("T")

MEMORY = ":memory:"


class SQLiteConnection:
    """Opens on first use. `open` and `close` may be called only from a function given to `run`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._new_thread()
        _process.add(self)

    async def run(self, operation: Callable[[], T]) -> T:
        """Run the operation in this connection's thread. A fork waits until it has ended."""

        def run() -> T:
            with self._lock:
                return operation()

        _process.check_for_fork()
        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def exists(self) -> bool:
        return self._db is not None or os.path.exists(self.path)

    def open(self) -> sqlite3.Connection:
        if self._db is None:
            # The wait for a lock is short, so that one operation cannot hold up the thread.
            self._db = sqlite3.connect(
                self.path, timeout=0.1, isolation_level=None, check_same_thread=False
            )
        return self._db

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def discard(self) -> None:
        """Close it for good. The garbage collector calls this in any thread, so it cannot wait."""
        if self._lock.acquire(blocking=False):  # otherwise a fork is about to close it
            try:
                self.close()
            finally:
                self._lock.release()
        _process.connections.discard(self)

    def _close_file(self) -> None:
        if self.path != MEMORY:  # that has no locks, and closing it would erase it
            self.close()

    def _new_thread(self) -> None:
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agentloop sqlite")


class _Process:
    """All the connections of this process."""

    def __init__(self) -> None:
        self.connections: set[SQLiteConnection] = set()
        self._reset()

    def add(self, connection: SQLiteConnection) -> None:
        self.check_for_fork()
        with self._lock:
            self.connections.add(connection)

    def before_fork(self) -> None:
        self.check_for_fork()
        self._lock.acquire()
        for connection in self.connections.copy():
            self._paused.enter_context(connection._lock)
            connection._close_file()

    def after_fork_in_parent(self) -> None:
        self._paused.close()
        self._lock.release()

    def check_for_fork(self) -> None:
        """Threads do not survive a fork, so a child starts its own."""
        if self._pid != os.getpid():
            for connection in self.connections.copy():
                connection._new_thread()
                connection._close_file()  # still open if C code forked without Python's hooks
            self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._paused = ExitStack()
        self._pid = os.getpid()


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_process.before_fork,
        after_in_parent=_process.after_fork_in_parent,
        after_in_child=_process.check_for_fork,
    )
