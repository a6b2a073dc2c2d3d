import subprocess
import sys

import pytest

from tests.compatibility.api import PINNED, lines

EXTRAS = "fastapi mcp opentelemetry temporalio psycopg httpx2 aiohttp genai_prices"


def test_the_public_api_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(lines())
    assert sorted(pinned - found) == [], "this breaks programs that were written against it"
    assert sorted(found - pinned) == [], "to add these for good: python -m tests.compatibility.api"


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_importing_and_building_an_agent_loads_no_extra():
    ran = python("import sys, agentloop; agentloop.Agent('openai:m'); print(*sys.modules)")
    assert "agentloop" in ran.stdout.split()
    assert set(ran.stdout.split()).isdisjoint(EXTRAS.split())


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        *((name, f"import agentloop.{name}") for name in ("fastapi", "mcp", "otel", "temporal")),
        ("postgres", "from agentloop.stores import PostgresStore; PostgresStore('postgresql://')"),
        ("aiohttp", "from agentloop import Client; Client(http='aiohttp')"),
    ],
)
def test_a_missing_extra_gives_the_command_that_adds_it(extra, use):
    ran = python(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()})); {use}")
    assert ran.stderr.endswith(f'pip install ".[{extra}]"\n')
