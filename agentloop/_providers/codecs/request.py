"""An encoder's input and output, and the assembly of a request body from encoded parts."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentloop._providers.adjustments import setting_key, temperature_setting
from agentloop._providers.json_bytes import dumps
from agentloop._providers.vendors import Vendor
from agentloop._types.calls import CallArgs, ToolSpec
from agentloop._types.messages import memo

_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """The provider and model that a request is encoded for."""

    provider: str
    model: str
    vendor: Vendor
    stream: bool = False
    dropped: frozenset[str] = frozenset()
    """The settings that this model refuses."""
    options: Mapping[str, Any] = field(default_factory=dict)

    def temperature(self, args: CallArgs) -> float | None:
        return None if temperature_setting(args) in self.dropped else args.temperature

    def effort(self, args: CallArgs) -> str | None:
        return None if self.dropped and f"effort={args.effort}" in self.dropped else args.effort

    def tool_choice(self, args: CallArgs) -> str | None:
        if not args.tools or ("tool_choice" in self.dropped and args.tool_choice != "none"):
            return None
        return args.tool_choice

    def accepts_schema(self, args: CallArgs) -> bool:
        schema = args.output_schema
        return schema is not None and not (
            self.dropped and setting_key("output_schema", schema) in self.dropped
        )


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """A request body. Its last field is the history, so that a paused turn can be appended."""

    body: bytes
    digest: str | None = None
    """A digest of everything that the reply's thinking will be bound to."""
    max_tokens: int | None = None

    def followed_by(self, items: Iterable[Any]) -> bytes:
        return b",".join([self.body[:-2], *map(dumps, items)]) + b"]}"


def encode_tools(
    tools: Sequence[ToolSpec], target: Target, declare: Callable[[ToolSpec], Any]
) -> bytes:
    """Encode the tools' declarations as the items of a JSON array, without its brackets."""
    wire = target.vendor.wire
    encoded = []
    for tool in tools:
        cache = memo(tool)
        if wire not in cache:
            cache[wire] = dumps(declare(tool))
        encoded.append(cache[wire])
    return b",".join(encoded)


def join_body(
    fields: dict[str, Any], target: Target, tools: bytes, history_field: str, history: list[bytes]
) -> bytes:
    """Assemble the body, copying the history only once. Fields that are None are left out."""
    if target.options:
        options = dict(target.options)
        if reserved := options.keys() & {history_field, "stream"}:
            raise ValueError(f"provider_options cannot set {min(reserved)!r}. Remove it.")
        tools = b",".join(filter(None, [tools, *map(dumps, options.pop("tools", None) or ())]))
        fields = _merged(fields, options)
    head = dumps({name: value for name, value in fields.items() if value is not None})[:-1]
    if head != b"{":
        head += b","
    if tools:
        head += b'"tools":[%b],' % tools
    pieces = history or [b""]
    pieces[0] = b'%b"%b":[%b' % (head, history_field.encode(), pieces[0])
    pieces[-1] += b"]}"
    return b",".join(pieces)


def legal_name(name: str) -> str:
    """Make a name valid. A model can invent any name, and its call must still be sent back."""
    name = _ILLEGAL_IN_NAME.sub("_", name[:64])
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"[:64]


def _merged(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(fields)
    for name, value in options.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping) and _extends(merged.get(name), value):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged


def _extends(ours: object, theirs: Mapping[str, Any]) -> bool:
    """Whether to merge two objects. One with a different `type` has other fields, so replaces."""
    return isinstance(ours, Mapping) and theirs.get("type") in (None, ours.get("type"))
