"""The files in histories/ were recorded with the first release. Never write them again."""

from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from agentloop.temporal import AgentWorkflow


@pytest.mark.parametrize("name", ["approvals", "approved-after-time-limit", "cancelled", "running"])
async def test_a_workflow_of_an_earlier_release_replays(name):
    recorded = (Path(__file__).parent / "histories" / f"{name}.json").read_text()
    history = WorkflowHistory.from_json(name, recorded)
    replayed = await Replayer(workflows=[AgentWorkflow]).replay_workflow(history)
    assert replayed.replay_failure is None
