"""Servers that list invalid tools, send too much, or are down at start-up."""

import asyncio
import json
import sys

import pytest
from structlog.testing import capture_logs

from agentloop import Severity
from agentloop.mcp import connect
from tests.mcp.rig import COMMAND, RAW_COMMAND, HttpServer, agent_for, call, eventually, outcome

TOO_MANY = 33 * 1024 * 1024
EMPTY = {"type": "object", "properties": {}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
REPAIRED = [
    ({}, EMPTY),
    ({"inputSchema": None}, EMPTY),
    ({"inputSchema": {"type": "object", "properties": []}}, EMPTY),
    ({"inputSchema": CITY | {"required": None, "$schema": 7}}, CITY),
    ({"inputSchema": CITY | {"required": ["city", 3]}}, CITY | {"required": ["city"]}),
    ({"inputSchema": CITY | {"type": ["object", "null"]}}, CITY),
    ({"inputSchema": {"properties": CITY["properties"]}}, CITY),
    ({"inputSchema": json.dumps(CITY)}, CITY),
    ({"inputSchema": CITY, "outputSchema": {"type": "array"}, "description": ["a"]}, CITY),
    ({"inputSchema": CITY, "annotations": {"readOnlyHint": "maybe"}, "icons": 1, "_meta": 2}, CITY),
    (
        {"inputSchema": {"properties": {"required": CITY | {"required": None}, "any": None}}},
        {"type": "object", "properties": {"required": CITY, "any": {}}},
    ),
]
UNUSABLE = [
    None,
    {"inputSchema": CITY},
    {"name": "list", "inputSchema": {"type": "array"}},
    {"name": "prose", "inputSchema": "a city"},
    {"name": "task", "execution": {"taskSupport": "required"}},
]


@pytest.fixture(autouse=True)
async def no_task_is_left():
    yield
    await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})


def warnings(logs, event):
    return [line for line in logs if (line["event"], line["log_level"]) == (event, "warning")]


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_invalid_tools_are_repaired_or_left_out_with_a_warning(transport):
    listed = [{"name": f"tool{n}", **given} for n, (given, _) in enumerate(REPAIRED)]
    env = {"TOOLS": json.dumps(UNUSABLE + listed)}
    async with HttpServer(RAW_COMMAND, **env) as http:
        opening = connect(http.url) if transport == "http" else connect(RAW_COMMAND, env=env)
        with capture_logs() as logs:
            async with opening as tools:
                assert [each.parameters for each in tools] == [schema for _, schema in REPAIRED]
                assert (await outcome(tools, "tool0", text="ran")).result.content == "ran"
    assert len(warnings(logs, "mcp_tool_skipped")) == len(UNUSABLE)


async def test_excluding_an_unusable_tool_silences_its_warning():
    env = {"TOOLS": json.dumps([UNUSABLE[2], {"name": "send"}])}
    with capture_logs() as logs:
        async with connect(RAW_COMMAND, env=env, exclude=["list"]) as tools:
            assert [each.name for each in tools] == ["send"]
    assert not warnings(logs, "mcp_tool_skipped")


async def test_a_servers_error_text_is_redacted_like_any_other_error():
    async with connect(COMMAND) as tools:
        failed = await outcome(tools, "fail", text="No match for /find?k=hunter2")
    assert "No match for /find?k=***" in failed.result.content


async def assert_only_that_call_fails(tools, **arguments):
    large, small = await asyncio.gather(
        outcome(tools, "send", **arguments), outcome(tools, "send", text="é", times=100_000)
    )
    assert "byte limit" in large.result.content
    assert large.result.severity is Severity.FIXABLE
    assert small.result.content == "é" * 100_000


async def test_a_line_past_the_limit_fails_only_its_own_call():
    async with connect(RAW_COMMAND) as tools:
        await assert_only_that_call_fails(tools, times=TOO_MANY)
        await assert_only_that_call_fails(tools, times=TOO_MANY, id_last=True)
        assert (await outcome(tools, "send", noise=TOO_MANY)).result.content == "x"


async def test_a_body_past_the_limit_fails_only_its_own_call():
    async with HttpServer(RAW_COMMAND) as http, connect(http.url) as tools:
        await assert_only_that_call_fails(tools, endless=True)
        await assert_only_that_call_fails(tools, times=TOO_MANY, gzip=True)
        await assert_only_that_call_fails(tools, times=TOO_MANY, gzip=True, events=True)
        assert (await outcome(tools, "send", gzip=True)).result.content == "x"


@pytest.mark.parametrize("body", [{"endless": True}, {"times": 5_000_000, "gzip": True}])
async def test_a_huge_error_body_is_cut_and_its_status_still_counts(body):
    async with HttpServer(RAW_COMMAND) as http, connect(http.url) as tools:
        failed = await outcome(tools, "send", status=401, **body)
    assert failed.exception.status_code == 401
    assert len(failed.exception.__cause__.response.content) == 256 * 1024


async def test_an_optional_server_that_is_down_gives_its_tools_when_it_is_back():
    async with HttpServer(RAW_COMMAND) as http:
        await http.kill()
        with capture_logs() as logs:
            async with connect(http.url, optional=True) as tools:
                assert (await agent_for(tools).run("go")).output == "done"
                assert tools == []
                await http.start()
                await eventually(lambda: tools)
                result = await agent_for(tools, call("send", text="back")).run("go")
    assert result.messages[2].results[0].content == "back"
    assert tools[0].optional
    assert str(http.port) in warnings(logs, "mcp_unavailable")[0]["error"]


async def test_an_optional_command_is_started_once_it_can_be(tmp_path):
    async with connect(RAW_COMMAND, cwd=tmp_path / "later", optional=True) as tools:
        assert tools == []
        (tmp_path / "later").mkdir()
        await eventually(lambda: tools)


async def test_an_optional_server_that_hangs_does_not_stop_the_start_or_the_exit():
    mute = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    async with connect(mute, optional=True, connect_timeout=0.2) as tools:
        assert tools == []


async def test_a_misspelt_filter_that_shows_only_later_is_logged_and_gives_no_tools(tmp_path):
    with capture_logs() as logs:
        opening = connect(RAW_COMMAND, cwd=tmp_path / "later", optional=True, exclude=["sned"])
        async with opening as tools:
            (tmp_path / "later").mkdir()
            await eventually(lambda: warnings(logs, "mcp_tools_not_loaded"))
    assert tools == []
