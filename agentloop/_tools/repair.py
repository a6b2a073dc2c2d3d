"""Repairs a tool call that is invalid as the model wrote it, but has only one possible meaning.

The schema says which values have the wrong type. Each that the tool's validator also rejects is
replaced by its one reading in an allowed type, until the call validates. If it never does, the call
is left as it was. A call with no such value is not validated here, so validators run no more often.
"""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import ValidationError, from_json

from agentloop import _log
from agentloop._providers.codecs.provider_state import replayable, restore_parts, state_data
from agentloop._tools.schema_types import Mismatch, Path, SchemaTypes
from agentloop._tools.tool import Tool
from agentloop._types.messages import AssistantMessage, ToolCall, memo

_MAX_ROUNDS = 8
"""Each round uncovers one more level of JSON inside a string."""
_CONTROL_TOKEN = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_NAME_IN_NAMESPACE = r"\A(?:functions?|tools?|default_api)[./:]|:\d+\Z"
_TIME_FORMATS = "date", "date-time", "time", "duration"
_OMIT = object()


class _Edit(NamedTuple):
    repair: str
    path: Path
    value: Any


def repair_calls(message: AssistantMessage, tools: Mapping[str, Tool]) -> AssistantMessage:
    """The message with its calls repaired, or the same object if none was. It never raises."""
    calls, changed = [], False
    for call in message.tool_calls:
        try:
            calls.append(_repair(call, tools))
        except Exception:  # a validator's bug or a broken schema: executing the call reports it
            calls.append(call)
        changed |= calls[-1] is not call
    if not changed:
        return message
    # A provider's state is tied to the names of the calls. Tie it to the repaired names.
    state = message.state
    if state and (data := replayable(message, state.provider, state.model)):
        parts = restore_parts(message, data)
        state = replace(
            state, data=state_data(parts, message.text, calls, data.get("after"), data.get("cloud"))
        )
    return replace(message, tool_calls=calls, state=state)


def _repair(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    name, arguments, repairs = call.name, call.arguments, []
    if name not in tools:
        name = _declared_name(name, tools)
        repairs.append("tool_name")
    if call.malformed is not None:
        arguments = _decoded(call.malformed)
        repairs.append("encoded_twice")
    if name not in tools or not isinstance(arguments, dict):
        return call
    tool = tools[name]
    types = memo(tool).get(SchemaTypes)
    if types is None:
        types = memo(tool)[SchemaTypes] = SchemaTypes(tool.parameters)
    for _ in range(_MAX_ROUNDS):
        mismatches = types.mismatches(arguments)
        if not (mismatches or repairs):
            return call
        edits = [edit for each in mismatches if (edit := _only_reading(each, tool))]
        if not (edits or repairs):
            return call
        valid, edits = (
            _confirm(tool, arguments, edits) if tool._signature else (not mismatches, edits)
        )
        if valid and repairs:
            for repair in dict.fromkeys(repairs):
                _log.info("call_repaired", tool=name, repair=repair)
            return replace(call, name=name, arguments=arguments, malformed=None)
        if not edits:
            break
        arguments = _edited(arguments, edits)
        repairs += [edit.repair for edit in edits]
    return call


def _declared_name(written: str, tools: Mapping[str, Tool]) -> str:
    """The name without control tokens or a chat template's namespace, unless it names two tools."""
    pieces = filter(None, map(str.strip, re.split(_CONTROL_TOKEN, written)))
    first, *rest = [re.sub(_NAME_IN_NAMESPACE, "", piece) for piece in pieces] or [written]
    return written if any(other in tools and other != first for other in rest) else first


def _only_reading(mismatch: Mismatch, tool: Tool) -> _Edit | None:
    """The same value in a type that is allowed, if no information is lost or guessed."""
    path, value, expected = mismatch
    if value is None:
        return _Edit("null_for_default", path, _OMIT) if expected.optional else None
    # Not a float or a bool: 1.10 was parsed as 1.1, and true could be "true", "True" or "yes".
    if type(value) is int and str in expected.types:
        is_time = any(each.get("format") in _TIME_FORMATS for each in expected.alternatives)
        return None if is_time else _Edit("integer_for_string", path, str(value))
    if type(value) is str and type(decoded := _decoded(value)) in expected.types - {str}:
        # pydantic reads "7" as a number by itself, except for a Literal or in strict mode.
        has_choices = any("enum" in each or "const" in each for each in expected.alternatives)
        converts = tool._signature and tool._signature.converts_text
        if not (converts and isinstance(decoded, int | float)) or has_choices:
            return _Edit("json_in_string", path, decoded)
    return None


def _confirm(tool: Tool, arguments: dict[str, Any], edits: list[_Edit]) -> tuple[bool, list[_Edit]]:
    """Whether the arguments are valid, and the edits of the values that validation rejects."""
    try:
        tool._validate(arguments)
    except ValidationError as error:
        # A location also names the members of unions, so only a path's two ends are compared.
        locations = [fault["loc"] for fault in error.errors(include_url=False)]
        rejected = {(location[0], str(key)) for location in locations for key in location}
        return False, [edit for edit in edits if (edit.path[0], str(edit.path[-1])) in rejected]
    return True, []


def _decoded(value: Any) -> Any:
    """The value inside any number of layers of JSON text. Text that is not JSON stays text."""
    try:
        while isinstance(value, str):
            decoded = from_json(value)
            json.dumps(decoded, allow_nan=False)  # NaN or 1e999 could not be stored or sent back
            value = decoded
    except (ValueError, TypeError):
        pass
    return value


def _edited(arguments: dict[str, Any], edits: list[_Edit]) -> dict[str, Any]:
    arguments = copy.deepcopy(arguments)
    for edit in edits:
        parent: Any = arguments
        for key in edit.path[:-1]:
            parent = parent[key]
        if edit.value is _OMIT:
            parent.pop(edit.path[-1], None)
        else:
            parent[edit.path[-1]] = edit.value
    return arguments
