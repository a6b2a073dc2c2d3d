import asyncio
import contextlib
import enum
import sqlite3
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath

import pandas
import pytest
from pydantic import BaseModel, SecretStr

from agentloop import Agent, Document, Image, ToolFinished
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, playing, result_of, results


class Account(BaseModel):
    opened: date
    password: SecretStr


class Page(BaseModel):
    rows: Iterable[int]


@dataclass
class Point:
    x: int


class Status(enum.StrEnum):
    OPEN = "open"


def database_rows():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        return db.execute("select 1 as id").fetchall()


SHOWN = [
    ('plain "text"', 'plain "text"'),
    ("", ""),
    (None, "null"),
    (0, "0"),
    (False, "false"),
    ([], "[]"),
    (Status.OPEN, "open"),
    (["a", "b"], '["a","b"]'),
    ({"größe": (1, Decimal("2.50")), 3: {4}}, '{"größe":[1,"2.50"],"3":[4]}'),
    (
        Account(opened="2030-01-02", password="hunter2"),
        '{"opened":"2030-01-02","password":"**********"}',
    ),
    ({None: Page(rows=iter([1, 2]))}, '{"None":{"rows":[1,2]}}'),
    ([Point(1)], '[{"x":1}]'),
    (PurePosixPath("a/b"), '"a/b"'),
    (b"bytes", '"bytes"'),
    (range(2), "[0,1]"),
    (deque([1]), "[1]"),
    ({"a": 1}.values(), "[1]"),
    (types.MappingProxyType({"a": 1}), '{"a":1}'),
    (database_rows(), '[{"id":1}]'),
    (["not UTF-8 \udcff"], '["not UTF-8 \\udcff"]'),
]


@pytest.mark.parametrize(("value", "shown"), SHOWN, ids=[ascii(shown) for _, shown in SHOWN])
async def test_text_is_shown_as_it_is_and_other_values_as_json(value, shown):
    result = await result_of(playing(value))
    assert (result.content, result.is_error, result.severity) == (shown, False, None)
    assert type(result.content) is str


async def test_images_and_documents_stay_content():
    image = Image(b"\x89PNG\r\n\x1a\n", media_type="image/png")
    document = Document(b"%PDF-1.7", media_type="application/pdf")
    assert (await result_of(playing(image))).content == (image,)
    mixed = await result_of(playing(["Page:", image, {"n": 1}, document]))
    assert mixed.content == ("Page:", image, '{"n":1}', document)


async def test_a_long_result_is_clipped_in_the_middle_and_says_so():
    text = "start" + "x" * 300_000 + "end"
    clipped = (await result_of(playing(text))).content
    assert clipped.startswith("start") and clipped.endswith("end")
    assert len(clipped) < 201_000 and "characters" in clipped

    model = ScriptedModel([call("work"), "Done."])
    run = await Agent(model, tools=[playing(text)], max_result_chars=None).run("Go")
    assert results(run)[0].content == text


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


RAISED = [
    ValueError("no"),
    KeyError("k"),
    SystemExit(2),
    asyncio.CancelledError(),
    ExceptionGroup("several", [ValueError("no")]),
    Unprintable(),
]


@pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])
@pytest.mark.parametrize("error", RAISED, ids=lambda error: type(error).__name__)
async def test_every_exception_is_a_result_that_names_its_type(error, sync):
    def work():
        raise error

    events = []
    agent = Agent(ScriptedModel([call("work"), "Sorry."]), tools=[work if sync else playing(error)])
    run = await agent.run("Go", on_event=events.append)

    [result] = results(run)
    assert (result.is_error, result.error_type) == (True, type(error).__name__)
    assert [e.exception for e in events if isinstance(e, ToolFinished)] == [error]
    assert run.output == "Sorry."


async def test_stop_iteration_in_a_sync_tool_does_not_hang_the_run():
    def first():
        return next(iter([]))

    assert (await result_of(first)).error_type == "StopIteration"


async def test_pandas_values_keep_their_labels():
    def totals():
        sales = pandas.DataFrame({"fruit": ["pear", "pear"], "sold": [1, 2]})
        return [sales.groupby("fruit").sum(), pandas.Series({"due": pandas.NaT})]

    assert (await result_of(totals)).content == '[{"sold":{"pear":3}},{"due":null}]'
