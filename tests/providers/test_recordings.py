"""Real exchanges, read from the folders in AGENTLOOP_RECORDINGS and AGENTLOOP_RECORDINGS_NEXT."""

import base64
import functools
import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest

from agentloop import ModelError, TextDelta, ToolResult, ToolResultMessage, UserMessage
from tests.providers import sdk_types
from tests.providers.history_rules import RULES
from tests.providers.server import ScriptedReply
from tests.providers.wire import LOOKUP, decoded, encoded, exchange

FOLDER = os.environ.get("AGENTLOOP_RECORDINGS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="AGENTLOOP_RECORDINGS names no folder")
NEXT = os.environ.get("AGENTLOOP_RECORDINGS_NEXT")  # Bedrock, and web search
PATHS = [path for name in (FOLDER, NEXT) if name for path in sorted(Path(name).rglob("*.json"))]
each_recording = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


@functools.cache
def load(path):
    recording = json.loads(path.read_text(encoding="utf-8"))
    api = recording["api"].replace("openai-responses", "openai")
    raw = base64.b64decode(recording.get("body_base64", "")) or recording["body"].encode()
    expect = dict(recording["expect"])
    if pieces := expect.pop("text_pieces", None):
        expect |= {"text": "".join(pieces), "tool_calls": []}
    return recording | {"api": api, "raw": raw, "expect": expect, "pieces": pieces}


def scripted(recording, cuts=(), end=None):
    body = recording["raw"][:end]
    edges = [0, *sorted(cuts), len(body)]
    chunks = [body[start:stop] for start, stop in itertools.pairwise(edges)]
    return ScriptedReply(chunks, recording["status"], recording["headers"])


def outcome(reply, recording):
    text, cited = reply.message.text, {}
    if pieces := recording["pieces"]:
        cited = {"citation_urls": sorted(each.url for each in reply.message.citations)}
        if re.fullmatch("(\n\n)?".join(map(re.escape, pieces)), text):  # a gap follows a search
            text = "".join(pieces)
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.message.tool_calls]
    return {
        **cited,
        "text": text,
        "tool_calls": calls,
        "input_tokens": reply.usage.input_tokens,
        "output_tokens": reply.usage.output_tokens,
    }


@pytest.mark.parametrize("variable", ["AGENTLOOP_RECORDINGS", "AGENTLOOP_RECORDINGS_NEXT"])
def test_the_folder_holds_recordings(variable):
    folder = os.environ.get(variable) or pytest.skip(f"{variable} names no folder")
    assert any(path.is_relative_to(folder) for path in PATHS)


@each_recording
async def test_a_recording_decodes_to_what_is_expected_however_it_is_split(path):
    recording, chance = load(path), random.Random(path.name)
    size = len(recording["raw"])
    for count in (0, 3, 40, min(size, 1500)):
        reply, events = scripted(recording, chance.sample(range(size), min(count, size))), []
        try:
            reply = await decoded(recording["api"], reply, events.append if count else None)
            got = outcome(reply, recording)
        except ModelError as error:
            got = {"error": True, "retryable": error.retryable}
        assert got == recording["expect"]
        if count and "text" in got:
            assert "".join(e.text for e in events if type(e) is TextDelta) == reply.message.text


async def test_a_recorded_stream_that_stops_early_is_never_part_of_an_answer():
    refused = 0
    for path in PATHS:
        recording = load(path)
        if "stream" not in recording["headers"]["content-type"] or "error" in recording["expect"]:
            continue
        size = len(recording["raw"])
        for end in random.Random(path.name).sample(range(size), 12):
            try:
                got = outcome(
                    await decoded(recording["api"], scripted(recording, end=end)), recording
                )
            except ModelError as error:
                assert (error.kind, error.retryable) == ("incomplete_stream", True), path
                refused += 1
            else:  # cut after the finish reason, where only the usage is still to come
                assert got["text"] == recording["expect"]["text"], path
                assert got["tool_calls"] == recording["expect"]["tool_calls"], path
    assert refused


async def next_request(recording, api):
    """What is sent to `api` once the recorded reply has been answered."""
    reply, _ = await exchange(recording["api"], scripted(recording), tools=[LOOKUP])
    calls = reply.message.tool_calls
    results = [ToolResult(tool_call_id=c.id, tool=c.name, content="done") for c in calls]
    answer = ToolResultMessage(results) if calls else UserMessage("Go on")
    prefix = "acme" if api == recording["api"] else "other"
    messages = [UserMessage("Hi"), reply.message, answer]
    return await encoded(api, prefix=prefix, messages=messages, tools=[LOOKUP])


def values_under(node, names):
    if isinstance(node, dict):
        for key, value in node.items():
            yield from [value] if key in names and value else values_under(value, names)
    elif isinstance(node, list):
        for value in node:
            yield from values_under(value, names)


async def test_every_recorded_reply_continues_on_every_api_and_only_its_own_gets_its_state():
    opaque, replayed = ("signature", "thoughtSignature", "encrypted_content"), 0
    for recording in map(load, PATHS):
        if "error" in recording["expect"]:
            continue
        is_json = "json" in recording["headers"]["content-type"]
        signatures = list(values_under(json.loads(recording["body"]), opaque)) if is_json else []
        for api in RULES:
            body = await next_request(recording, api)
            same_api = api == recording["api"]
            if (
                not same_api
                or recording["vendor"] in ("openai", "anthropic", "google")
                or api == "bedrock"
            ):
                RULES[api](body)
                sdk_types.check(api, body)
            if recording["expect"]["text"] or recording["expect"]["tool_calls"]:
                sent = list(values_under(body, opaque))
                assert all((each in sent) == same_api for each in signatures), recording["source"]
                replayed += same_api and len(signatures)
    assert replayed


FREE_FORM = {"parameters", "input_schema", "parametersJsonSchema", "args", "input", "response"}


def field_paths(node, path=""):
    if isinstance(node, list):
        for value in node:
            yield from field_paths(value, path)
    elif isinstance(node, dict):
        for key, value in node.items():
            name = key.replace("_", "").lower()  # Gemini takes either spelling
            yield f"{path}.{name}"
            if key not in FREE_FORM or not path:
                yield from field_paths(value, f"{path}.{name}")


@pytest.mark.parametrize(
    ("api", "vendor"),
    [
        ("openai-chat", "openai"),
        ("openai", "openai"),
        ("anthropic", "anthropic"),
        ("gemini", "google"),
    ],
)
async def test_a_tool_step_uses_only_fields_that_the_vendor_was_recorded_accepting(api, vendor):
    ours = [r for r in map(load, PATHS) if (r["api"], r["vendor"]) == (api, vendor)]
    accepted = {p for r in ours if r["status"] == 200 for p in field_paths(r["request"])}
    with_calls = next(r for r in ours if r["expect"].get("tool_calls"))
    assert set(field_paths(await next_request(with_calls, api))) <= accepted
