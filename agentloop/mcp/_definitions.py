"""Repairs the tool definitions in a server's listing, before the SDK validates them.

The SDK rejects a whole listing if one tool in it is invalid. So each tool is rebuilt here from the
fields that agentloop uses. One that cannot be used keeps its name, for `include` and `exclude`.
"""

import json
from contextlib import suppress
from typing import Any

from mcp import types
from mcp.client import MCPMessage, SendNext

from agentloop import _log

_UNUSABLE = "agentloop/unusable"
# The JSON Schema keywords that hold a schema or a list of schemas, and those that map names to them
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


async def repair_listing(message: MCPMessage, send: SendNext) -> dict[str, Any]:
    """A middleware for the SDK's client."""
    result = await send(message)
    if message.method != "tools/list":
        return result
    listed = result.get("tools") or []  # Go encodes an empty list as null
    if not isinstance(listed, list):
        return result
    tools = []
    for tool in listed:
        if isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]:
            tools.append(_repair_tool(tool))
        else:
            _log.warning("mcp_tool_skipped", tool=f"{tool!r:.200}", reason="it has no name")
    return result | {"tools": tools}


def why_unusable(tool: types.Tool) -> str | None:
    return (tool.meta or {}).get(_UNUSABLE)


def _repair_tool(tool: dict[str, Any]) -> dict[str, Any]:
    schema = _input_schema(tool.get("inputSchema") or tool.get("input_schema") or {})
    repaired: dict[str, Any] = {"inputSchema": schema or {"type": "object"}}
    for field in "name", "title", "description":
        if isinstance(tool.get(field), str):
            repaired[field] = tool[field]
    hints, execution = tool.get("annotations"), tool.get("execution")
    if isinstance(hints, dict):
        repaired["annotations"] = {
            name: hints[name]
            for name in ("readOnlyHint", "idempotentHint")
            if isinstance(hints.get(name), bool)
        }
    if schema is None:
        repaired["_meta"] = {_UNUSABLE: "its inputSchema does not describe a JSON object"}
    elif isinstance(execution, dict) and execution.get("taskSupport") == "required":
        repaired["_meta"] = {_UNUSABLE: "it runs only as an MCP task"}
    return repaired


def _input_schema(schema: Any) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, dict):
            kind = schema.get("type") or "object"
            if "object" in (str(k).lower() for k in (kind if isinstance(kind, list) else [kind])):
                return {**_repair_schema(schema or {"properties": {}}), "type": "object"}
    return None


def _repair_schema(schema: Any) -> Any:
    """Drop the keywords whose value has the wrong type, at any depth. Providers reject them."""
    if isinstance(schema, list):
        return [_repair_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    repaired: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SUBSCHEMAS:
            named = value.items() if isinstance(value, dict) else ()
            repaired[keyword] = {
                name: _repair_schema(each) if isinstance(each, dict | bool) else {}
                for name, each in named
            }
        elif keyword == "required":
            names = [value] if isinstance(value, str) else value
            if isinstance(names, list):
                repaired[keyword] = [name for name in names if isinstance(name, str)]
        elif keyword in ("$schema", "title", "description"):
            if isinstance(value, str):
                repaired[keyword] = value
        elif value is not None or keyword in ("default", "const"):
            repaired[keyword] = _repair_schema(value) if keyword in _SUBSCHEMAS else value
    return repaired
