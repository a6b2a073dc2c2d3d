"""Loading what the arguments name: an agent, a prompt and a store."""

import codecs
import importlib
import importlib.util
import io
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from agentloop._cli.exit_status import BadInput
from agentloop._loop.agent import Agent
from agentloop.stores import PostgresStore, SQLiteStore
from agentloop.stores._store import DatabaseStore

MAX_PROMPT_BYTES = 16 * 2**20


def load_agent(target: str, model: str | None) -> Agent[Any]:
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise BadInput(f"{target!r} is not an agent's path. Write module:name or file.py:name.")
    module = _import_module(source)
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        agents = ", ".join(key for key, value in vars(module).items() if isinstance(value, Agent))
        advice = f"Its agents are: {agents}." if agents else "Make one at the module's top level."
        raise BadInput(f"{source} has no Agent called {name!r}. {advice}")
    try:
        return agent if model is None else agent.replace(model=model)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _import_module(source: str) -> ModuleType:
    """An exception in the module's own code propagates, so that its traceback is shown."""
    sys.path.insert(0, str(Path.cwd()))
    if source.endswith(".py"):
        path = Path(source)
        spec = importlib.util.spec_from_file_location(f"_agent_{path.stem}", path)
        if not (path.is_file() and spec and spec.loader):
            raise BadInput(f"There is no file {source!r}. Check the path.")
        sys.path.insert(0, str(path.resolve().parent))
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    missing = BadInput(f"There is no module {source!r}. Run from its folder, or give its file.py.")
    if source.startswith("."):
        raise missing
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def read_prompt(argument: str | None) -> str:
    if argument is None and sys.stdin.isatty():
        raise BadInput("There is no prompt. Give one as an argument, or pipe it in.")
    if argument is None or argument == "-":
        if (data := read_at_most(sys.stdin.buffer, MAX_PROMPT_BYTES)) is None:
            raise BadInput(f"The prompt is over {MAX_PROMPT_BYTES >> 20} MiB. Shorten it.")
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if utf16 else "utf-8-sig")
            argument = text.read().rstrip()
        except UnicodeDecodeError as error:
            raise BadInput(
                f"The prompt is not text at byte {error.start}. Save it as UTF-8."
            ) from None
    if not argument.strip():
        raise BadInput("The prompt is empty. Give one as an argument, or pipe it in.")
    return argument


def read_at_most(file: BinaryIO, limit: int, start: bytes = b"") -> bytes | None:
    """`start` and the rest of the file, or None if that is over `limit` bytes.

    It reads in chunks, because `file.read(limit)` allocates the whole limit first.
    """
    data = io.BytesIO()
    data.write(start)
    while chunk := file.read(2**16):
        data.write(chunk)
        if data.tell() > limit:
            return None
    return data.getvalue()


def is_postgres(location: str) -> bool:
    return location.startswith(("postgres://", "postgresql:", "postgresql+"))


def open_store(location: str, tenant: str | None) -> DatabaseStore:
    if not is_postgres(location) and ("://" in location or "password=" in location):
        raise BadInput("A store must be an SQLite file's path, or a postgresql:// URL.")
    try:
        store = PostgresStore(location) if is_postgres(location) else SQLiteStore(location)
        return store if tenant is None else store.for_tenant(tenant)
    except (ValueError, ImportError) as error:
        raise BadInput(str(error)) from None
