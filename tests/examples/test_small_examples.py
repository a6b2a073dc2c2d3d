"""Each one-file example runs with no key, and shows what it says it does."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from agentloop import RetriesExhausted, get_response
from agentloop.testing import ScriptedModel

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    ran = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


def test_one_custom_error_is_mended_and_another_ends_the_run():
    lines = output_of("custom_error.py")
    assert [line.split(":")[0] for line in lines[:3]] == ["fixable", "ok", "unfixable"]
    assert "Stopped as unfixable_error after 3 model calls." in lines


def test_the_custom_strategy_rejects_missing_and_false_citations():
    lines = output_of("custom_strategy.py")
    assert [line.split(":")[0] for line in lines[:3]] == ["rejected", "rejected", "accepted"]
    assert lines[3] == "Sources: [2]"


async def test_the_custom_strategy_gives_up_after_three_answers():
    strategy = runpy.run_path(EXAMPLES / "custom_strategy.py")["CitesSources"]()
    model = ScriptedModel(["No idea.", "", "See [9]."])
    with pytest.raises(RetriesExhausted):
        await get_response("Free?", model=model, retry_strategy=strategy, deps={1: "Yes."})
    assert len(model.calls) == 3


def test_the_handler_answers_until_its_database_is_down():
    assert output_of("fastapi_handler.py") == [
        '200 "It has shipped."',
        '200 "I cannot find it."',
        '503 {"detail":"No answer: unfixable_error."}',
    ]


async def test_the_handler_refuses_a_blank_question():
    transport = httpx.ASGITransport(runpy.run_path(EXAMPLES / "fastapi_handler.py")["app"])
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
        assert (await http.post("/ask", json={"text": " \n"})).status_code == 422


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_computer_user_corrects_a_move_stays_small_and_stops_with_its_browser():
    mended, killed, stopped, *_, ending, largest, whole = output_of("computer_use.py")
    assert mended.startswith("Step 1, fixable: ValueError")
    assert killed.startswith("The button reads 99.")
    assert stopped.startswith("Step 201, unfixable")
    assert ending == "Stopped as unfixable_error after 201 model calls."
    assert int(largest.split()[-2]) < min(100, int(whole.split()[-2]) / 5)
