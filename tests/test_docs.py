"""Every Python block in the README and the manual runs, a page at a time, in a fresh process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from agentloop import Client, ToolCall
from agentloop.testing import ScriptedModel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code, globals()):
    asyncio.run(coroutine)
"""


def code_of(page):
    """The page with its prose blanked, so that a traceback gives the page's line numbers."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    ran = subprocess.run(
        [sys.executable, "-c", RUNNER, str(page)],
        input=code_of(page),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_handler_streams_a_run():
    exec(BLOCK.search((ROOT / "README.md").read_text())[1], readme := {})
    model = ScriptedModel([ToolCall(name="order_status", arguments={"order_id": 7}), "Shipped."])
    readme["agent"] = readme["agent"].replace(client=Client(override=model))

    with TestClient(readme["app"]) as http:
        response = http.post("/chat", json={"prompt": "Where is order 7?"})

    assert response.headers["content-type"].startswith("text/event-stream")
    assert '"text":"Shipped."' in response.text
    assert model.calls[1].messages[-1].results[0].content == "shipped"


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(name):
    folders = ROOT / "agentloop", ROOT / "tests"
    files = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / name).read_text())
    assert named
    assert [each for each in named if not any(path.endswith(f"/{each}") for path in files)] == []
