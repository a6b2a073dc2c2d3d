"""Bedrock's replies, and a check of any of its JSON against botocore's service model."""

import base64
import functools
import json
import re
import struct
import zlib

from tests.providers.server import ScriptedReply

_TYPES = {"string": str, "blob": str, "boolean": bool, "integer": int, "long": int}


@functools.cache
def _service():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime")


def check(value, shape):
    """botocore's own validator leaves out patterns, enums and maximums."""
    shape = _service().shape_for(shape) if isinstance(shape, str) else shape
    kind, rules, where = shape.type_name, shape.metadata, f"{shape.name}: {value!r:.200}"
    if kind == "structure":
        if not shape.is_document_type:
            assert set(rules.get("required", ())) <= value.keys() <= shape.members.keys(), where
            assert not shape.is_tagged_union or len(value) == 1, where
            for name, member in value.items():
                check(member, shape.members[name])
        return
    if kind == "list":
        assert isinstance(value, list), where
        for member in value:
            check(member, shape.member)
    elif kind != "map":
        assert isinstance(value, _TYPES.get(kind, (int, float))), where
    value = base64.b64decode(value, validate=True) if kind == "blob" else value
    size = value if isinstance(value, int | float) else len(value)
    assert rules.get("min", size) <= size <= rules.get("max", size), where
    assert value in rules.get("enum", [value]), where
    assert "pattern" not in rules or re.fullmatch(rules["pattern"], value), where


def _counts(**usage):
    usage = {"inputTokens": 10, "outputTokens": 2, "totalTokens": 12} | usage
    return {"usage": usage, "metrics": {"latencyMs": 1}}


def converse(*content, stop="end_turn", **usage):
    message = {"role": "assistant", "content": list(content)}
    body = {"output": {"message": message}, "stopReason": stop, **_counts(**usage)}
    check(body, "ConverseResponse")
    return body


def events(*blocks, stop="end_turn"):
    """Each block is a list of deltas. A call's begins with its start."""
    made = [{"messageStart": {"role": "assistant"}}]
    for index, block in enumerate(blocks):
        for each in block:
            part = "start" if "name" in each.get("toolUse", ()) else "delta"
            made.append({f"contentBlock{part.title()}": {part: each, "contentBlockIndex": index}})
        made.append({"contentBlockStop": {"contentBlockIndex": index}})
    return [*made, {"messageStop": {"stopReason": stop}}, {"metadata": _counts()}]


def frame(headers, payload, other_headers=b""):
    encoded = other_headers + b"".join(
        struct.pack(">B", len(name))
        + name.encode()
        + struct.pack(">BH", 7, len(text))
        + text.encode()
        for name, text in headers.items()
    )
    data = struct.pack(">II", len(encoded) + len(payload) + 16, len(encoded))
    data += struct.pack(">I", zlib.crc32(data)) + encoded + payload
    return data + struct.pack(">I", zlib.crc32(data))


def as_frames(*events):
    def framed(event):
        if not isinstance(event, dict):
            return event
        check(event, "ConverseStreamOutput")
        ((name, payload),) = event.items()
        kind = "exception" if name.endswith("Exception") else "event"
        return frame({":message-type": kind, f":{kind}-type": name}, json.dumps(payload).encode())

    content_type = {"content-type": "application/vnd.amazon.eventstream"}
    return ScriptedReply(list(map(framed, events)), 200, content_type)
