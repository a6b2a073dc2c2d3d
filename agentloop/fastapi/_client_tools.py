"""Tools that a client declares and carries out itself."""

from collections.abc import Iterator
from typing import Any

from agentloop._tools.tool import NAME, Tool
from agentloop.fastapi._problems import to_json


def client_tools(declared: Any, max_tools: int, max_chars: int) -> list[Tool]:
    """Takes a list of tools, or an object of them by name. Raises ValueError."""
    if not isinstance(declared, list | dict):
        raise ValueError(
            "tools is not a list. Send objects with a name, description and parameters"
        )
    if len(declared) > max_tools:
        raise ValueError(f"there are {len(declared):,} tools, and the limit is {max_tools:,}")
    if (size := len(to_json(declared))) > max_chars:
        raise ValueError(f"the tools total {size:,} characters, and the limit is {max_chars:,}")
    named = declared.items() if isinstance(declared, dict) else [(None, each) for each in declared]
    tools = [_tool(name, fields) for name, fields in named]
    if len({tool.name for tool in tools}) < len(tools):
        raise ValueError("two tools have the same name. Rename one")
    return tools


def _tool(name: object, fields: object) -> Tool:
    fields = fields if isinstance(fields, dict) else {}
    name, description = name or fields.get("name"), fields.get("description") or ""
    if not (isinstance(name, str) and NAME.fullmatch(name) and isinstance(description, str)):
        raise ValueError(
            "a tool has a bad name or description. Send text, and for the name up to 64 ASCII "
            "letters, digits, '_' or '-'"
        )
    schema = fields.get("parameters") or {}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} are not the JSON Schema of an object")
    if not all(reference.startswith("#") for reference in _references(schema)):
        raise ValueError(f"the parameters of {name} refer to another document. Use $defs")
    # The server does not validate arguments against it: a client's pattern could take for ever.
    schema = {"type": "object", "properties": {}} | schema
    return Tool(
        name=name, description=description, parameters=schema, function=_in_client, external=True
    )


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        keys = "$ref", "$dynamicRef", "$recursiveRef"
        yield from (schema[key] for key in keys if isinstance(schema.get(key), str))
        schema = list(schema.values())
    for member in schema if isinstance(schema, list) else ():
        yield from _references(member)


def _in_client(arguments: dict[str, Any]) -> Any:
    """An external tool's function is never called."""
