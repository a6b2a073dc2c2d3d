import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from agentloop import Agent, Conversation, Ladder, SelfCorrect, get_response
from agentloop.testing import ScriptedModel

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "command",
    [
        ["mypy", "--strict", HERE / "outputs.py"],
        ["pyright", "--pythonpath", sys.executable, "--project", HERE],
    ],
    ids=lambda command: command[0],
)
def test_a_type_checker_accepts_the_right_lines_and_no_others(command, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks PyPI for a newer one
    checked = subprocess.run(
        [sys.executable, "-m", *command], cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("function", "whole"),
    [(Agent.__init__, Agent), (Agent.replace, Agent), (get_response, get_response)],
)
def test_the_overloads_cover_every_argument(function, whole):
    *named, rest = inspect.signature(typing.get_overloads(function)[-1]).parameters.values()
    (options,) = typing.get_args(rest.annotation)
    typed = {*options.__annotations__, *(parameter.name for parameter in named)}
    assert typed - {"self"} == set(inspect.signature(whole).parameters)


def test_the_deps_type_can_be_left_out_at_run_time():
    assert typing.get_args(Agent[int]) == typing.get_args(Conversation[int]) == (int, typing.Any)


def test_a_misspelt_setting_is_named_with_the_right_spelling():
    with pytest.raises(TypeError, match=r"replace\(\).*'temprature'. Did you mean 'temperature'"):
        Agent("openai:m").replace(temprature=1)


async def test_a_new_output_type_replaces_the_type_of_the_agents_ladder():
    model = ScriptedModel(["1", "[1]", "2"])
    agent = Agent(model, retry_strategy=Ladder(int, SelfCorrect()))
    assert (await agent.replace(output_type=list[int]).run("?")).output == [1]
    assert (await agent.run("?")).output == 2
