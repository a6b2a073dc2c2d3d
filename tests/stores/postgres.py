"""A real PostgreSQL server in a temporary folder, reached through a socket file in it."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo


def find_programs():
    """The folder that holds initdb, or None."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


class Postgres:
    def __enter__(self):
        self._programs = find_programs()
        self._folder = tempfile.mkdtemp(prefix="agentloop-pg-")
        self._as = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self._folder, "nobody")
            self._as["user"] = "nobody"
        settings = "--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C", "--no-sync"
        initdb = [self._programs / "initdb", *settings, "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._as)
        self.url = make_conninfo(host=self._folder, port=5432, user="test", dbname="postgres")
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._folder)

    def start(self):
        log = Path(self._folder, "log")
        where = "-D", "data", "-k", self._folder, "-p", "5432", "-c", "listen_addresses="
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *where], stderr=output, **self._as
            )
        while self._process.poll() is None:
            try:
                return psycopg.connect(self.url).close()
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")

    def stop(self, how=signal.SIGINT):
        """SIGINT drops the clients and shuts down. SIGQUIT is a crash, with recovery to follow."""
        self._process.send_signal(how)
        self._process.wait()

    def new_schema(self):
        """A connection string under which there are no tables yet."""
        name = f"test_{uuid.uuid4().hex}"
        sql(self.url, f"CREATE SCHEMA {name}")
        return make_conninfo(self.url, options=f"-csearch_path={name}")


class PgBouncer:
    """In transaction mode. Its clients take turns on two connections to each database."""

    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")

    def __init__(self, server):
        self._server = server

    def __enter__(self):
        folder, name = self._server._folder, f"test_{uuid.uuid4().hex}"
        sql(self._server.url, f"CREATE DATABASE {name}")
        Path(folder, "users").write_text('"test" ""')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host={folder} port=5432\n"
            f"[pgbouncer]\nunix_socket_dir = {folder}\nlisten_port = 6432\n"
            "auth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        self.url = make_conninfo(self._server.url, port=6432, dbname=name)
        command = [self.program, "--quiet", "pgbouncer.ini"]
        self._process = subprocess.Popen(command, **self._server._as)
        while self._process.poll() is None:
            try:
                sql(self.url, "SELECT 1")
                return self
            except psycopg.OperationalError:
                time.sleep(0.02)
        raise RuntimeError("PgBouncer did not start.")

    def __exit__(self, *exc_info):
        self._process.terminate()
        self._process.wait()


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
