"""The official client checks each event's shape and order, and builds its messages from them."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from agentloop import Agent, AssistantMessage, ModelError, UnfixableError, tool
from agentloop.fastapi import AGUIRequest, AGUIResponse
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, playing

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    not (shutil.which("node") and (HERE / "node_modules").exists()),
    reason="@ag-ui/client is not installed: run `npm ci --prefix tests/fastapi`",
)


@pytest.fixture
def turn(app, http, store):
    async def run(agent, **options):
        @app.post("/agui", response_class=AGUIResponse)
        async def agui(body: AGUIRequest):
            conversation = agent.conversation(id=body.thread_id, store=store)
            events = conversation.stream(body.prompt, approvals=body.approvals)
            return AGUIResponse(events, body, **options)

        command = ["node", HERE / "client.mjs", str(http.base_url.join("/agui"))]
        ran = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, "")
        held = json.loads(ran.stdout)
        return held["events"], [(m["role"], m.get("content")) for m in held["messages"]]

    return run


async def test_a_discarded_attempt_is_removed_from_the_clients_messages(turn):
    model = ScriptedModel([["Looking.", call("work")], "not a number", "7"])
    events, messages = await turn(Agent(model, tools=[playing("secret")], output_type=int))
    assert any(event.get("delta") == "number" for event in events)
    assert messages == [
        ("user", "Hello"),
        ("assistant", "Looking."),
        ("tool", "ok"),
        ("assistant", "7"),
    ]
    assert "secret" not in json.dumps(events)


async def test_thinking_and_results_arrive_when_shown(turn):
    model = ScriptedModel(
        [call("work"), AssistantMessage("Done.", thinking="Let me see")], delay=0.02
    )
    options = {"show": {"thinking", "results"}, "heartbeat": 0.005}
    _, messages = await turn(Agent(model, tools=[playing("42")]), **options)
    assert messages[2:] == [("tool", "42"), ("reasoning", "Let me see"), ("assistant", "Done.")]


async def test_an_approval_is_an_interrupt_that_the_client_resumes(turn):
    pay = playing("paid")
    agent = Agent(ScriptedModel([call("work"), "Paid."]), tools=[tool(pay, needs_approval=True)])
    events, messages = await turn(agent)
    assert [event["type"] for event in events].count("TOOL_CALL_START") == len(pay.times) == 1
    assert messages[-2:] == [("tool", "ok"), ("assistant", "Paid.")]


@pytest.mark.parametrize(
    ("reply", "code"),
    [(ModelError("secret", kind="auth"), "model_error"), (call("work"), "unfixable_error")],
)
async def test_a_failure_is_a_run_error(turn, reply, code):
    events, _ = await turn(Agent(ScriptedModel([reply]), tools=[playing(UnfixableError("secret"))]))
    assert (events[-1]["type"], events[-1]["code"]) == ("RUN_ERROR", code)
    assert "secret" not in json.dumps(events)
