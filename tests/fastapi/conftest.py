import pytest
from fastapi import FastAPI

from agentloop.stores import SQLiteStore
from tests.fastapi.front_ends import js, node, serve  # noqa: F401
from tests.fastapi.serving import serving


@pytest.fixture
def app():
    return FastAPI()


@pytest.fixture
async def http(app):
    """A client of `app`, which a test may still add routes to."""
    async with serving(app) as client:
        yield client


@pytest.fixture
async def store(tmp_path):
    async with SQLiteStore(tmp_path / "conversations.db") as opened:
        yield opened
