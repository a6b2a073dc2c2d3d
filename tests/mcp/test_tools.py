import base64
import json
import re
import subprocess
import sys

import pytest
import pytest_asyncio

from agentloop import Document, ErrorRegistry, Image, Severity, StopReason
from agentloop.mcp import ServerRefused, ToolError, connect
from tests.mcp.rig import COMMAND, agent_for, call, outcome
from tests.mcp.server import NAMES, PNG
from tests.providers.server import Server

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tools():
    async with connect(COMMAND) as tools:
        yield tools


def text(words):
    return {"type": "text", "text": words}


def media(data, mime, kind="image"):
    return {"type": kind, "data": base64.b64encode(data).decode(), "mimeType": mime}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a.pdf", **fields}}


async def test_every_page_of_tools_is_declared_and_no_hint_is_trusted(tools):
    assert [each.name for each in tools] == NAMES
    assert tools[0].description == "The echo tool."
    assert {each.idempotent for each in tools} == {None}


async def test_an_agent_takes_them_beside_its_own(tools):
    def add(a: int, b: int) -> int:
        return a + b

    agent = agent_for([add, *tools], [call("add", a=1, b=2), call("echo", text="héllo\r\n")])
    result = await agent.run("go")
    assert [each.content for each in result.messages[2].results] == ["3", "héllo\r\n"]


@pytest.mark.parametrize(
    ("content", "structured", "shown"),
    [
        ([], None, ""),
        ([text("a"), text("b")], None, "a\nb"),
        ([], {"é": 1}, '{"é":1}'),
        ([], {"result": []}, '{"result":[]}'),
        ([text('{"n": 1, "m": 2}')], {"m": 2, "n": 1}, '{"n": 1, "m": 2}'),
        ([text("7")], {"result": 7}, "7"),
        ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
        ([text("Found one.")], {"id": 9}, 'Found one.\n{"id":9}'),
        ([text("Look:"), media(PNG, "image/png")], None, ("Look:", Image(PNG))),
        ([media(PNG, "image/jpeg")], None, (Image(PNG, media_type="image/png"),)),
        (
            [media(b"RIFF", "audio/wav", "audio")],
            None,
            (Document(b"RIFF", media_type="audio/wav"),),
        ),
        ([resource(text="words")], None, "[Resource file:///a.pdf]\nwords"),
        ([resource(blob="JVBERi0x")], None, (Document(b"%PDF-1", name="a.pdf"),)),
        ([{"type": "resource_link", "name": "a", "uri": "x://a"}], None, "[Link to a: x://a]"),
    ],
)
async def test_results_become_content(tools, content, structured, shown):
    given = await outcome(tools, "give", content=content, structuredContent=structured)
    assert given.result.content == shown


@pytest.mark.parametrize("data", ["", "A", "é", "bm90IGEgcG5n"])
async def test_a_damaged_image_is_noted_and_the_rest_is_kept(tools, data):
    image = {"type": "image", "data": data, "mimeType": "image/png"}
    given = await outcome(tools, "give", content=[text("kept"), image])
    assert re.fullmatch(r"kept\n\[.*damaged\.\]", given.result.content)


async def test_an_error_result_that_repeats_the_arguments_is_fixable_and_is_redacted(tools):
    said = "401 Unauthorized: connection refused at postgres://app:hunter2@db/x"
    failed = await outcome(tools, "fail", text=said)
    assert (failed.result.error_type, failed.result.severity) == ("ToolError", Severity.FIXABLE)
    assert "401 Unauthorized" in failed.result.content
    assert "hunter2" not in failed.result.content


async def test_a_rule_can_make_an_error_result_unfixable(tools):
    errors = ErrorRegistry()
    errors.register(ToolError, Severity.UNFIXABLE, when=lambda e: e.data == {"why": "licence"})
    fatal = call("give", content=[], isError=True, structuredContent={"why": "licence"})
    result = await agent_for(tools, call("fail", text="typo"), fatal, errors=errors).run("go")
    assert (result.stop_reason, result.error.tool) == (StopReason.UNFIXABLE_ERROR, "give")

    by_name = agent_for(
        tools, call("fail", text="no"), unfixable_errors=["agentloop.mcp.ToolError"]
    )
    assert (await by_name.run("go")).stop_reason is StopReason.UNFIXABLE_ERROR


async def test_names_that_providers_refuse_are_replaced_whatever_their_order():
    names = ["a.b", "a/b", "a_b", "files.read", "3d", "天気", "予報", "x" * 70, "x" * 71, "a b"]
    seen = []
    for listed in (names, names[::-1]):
        async with connect(COMMAND, env={"NAMES": json.dumps(listed)}) as tools:
            seen.append({(await outcome(tools, t.name)).result.content: t.name for t in tools})
    assert seen[0] == seen[1]
    assert list(seen[0]) == names
    assert [seen[0][n] for n in ("a_b", "files.read", "3d")] == ["a_b", "files_read", "_3d"]


async def test_tools_are_filtered_prefixed_and_given_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    async with connect(
        COMMAND,
        env={"GIVEN": "yes", "LAST_CURSOR": "5"},  # its last page points back at an earlier one
        cwd=tmp_path,
        prefix="lab",
        include=["env", "die*"],
        exclude=["die", "delete_*"],
        needs_approval=lambda arguments, context: "marker" in arguments,
    ) as tools:
        assert [each.name for each in tools] == ["lab_die_once", "lab_env"]
        env = json.loads((await outcome(tools, "lab_env")).result.content)
        assert (env["GIVEN"], env["cwd"]) == ("yes", str(tmp_path.resolve()))
        assert "OPENAI_API_KEY" not in env
        held = await agent_for(tools, call("lab_die_once", marker="m")).run("go")
        assert held.stop_reason is StopReason.AWAITING_APPROVAL


@pytest.mark.parametrize("setting", ["include", "exclude"])
async def test_a_misspelt_filter_is_refused(setting):
    with pytest.raises(ValueError, match="no tool that matches 'ecko'.*'echo'"):
        async with connect(COMMAND, **{setting: ["ecko"]}):
            pass


async def test_an_endless_list_is_refused():
    with pytest.raises(ServerRefused, match="1,000 pages"):
        async with connect(COMMAND, env={"LAST_CURSOR": "endless"}):
            pass


@pytest.mark.parametrize(
    ("server", "settings", "words"),
    [
        ("uvx a-server", {}, "list of arguments"),
        ("http://", {}, "URL"),
        ([], {}, "list of strings"),
        (["server", 8000], {}, "list of strings"),
        (COMMAND, {"headers": {}}, "for a URL"),
        (COMMAND, {"env": {"KEY": None}}, "KEY"),
        (COMMAND, {"prefix": "my server"}, "prefix"),
        (COMMAND, {"include": "echo"}, "list of tool names"),
        (COMMAND, {"connect_timeout": 0}, "above 0"),
        (COMMAND, {"trust_hints": "no"}, "True or False"),
    ],
)
async def test_wrong_arguments_are_explained(server, settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        async with connect(server, **settings):
            pass


@pytest.mark.parametrize("value", ["Bearer secret\n", "Bearer ", "sécret", None])
async def test_a_header_that_cannot_be_sent_is_refused_without_repeating_it(value):
    async with Server() as listener:
        with pytest.raises(ValueError, match="'Authorization' cannot be sent") as refused:
            async with connect(listener.url, headers={"Authorization": value}):
                pass
    assert "cret" not in str(refused.value)


async def test_without_the_extra_the_import_says_how_to_get_it():
    code = "import sys; sys.modules['mcp'] = None; import agentloop.mcp"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[mcp]"' in done.stderr


async def test_a_servers_progress_notifications_are_the_calls_progress(tools):
    events, given = [], call("give", content=[text("Done")], steps=2)
    await agent_for(tools, [given]).run("go", on_event=events.append)
    assert [event.data for event in events if event.type == "tool_progress"] == [
        {"progress": done, "total": 2, "message": f"step {done}"} for done in range(2)
    ]
