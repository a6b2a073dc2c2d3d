"""`overview` and `prune`."""

from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from agentloop import Agent, Document, Image, ModelError
from agentloop.testing import ScriptedModel
from tests.loop.test_started_runs import Puppet, finish
from tests.stores.test_conversations import PNG, say

LARGE = Image(PNG + bytes(100_000))
TITLES = [
    ("  Two\r\n\tlines ", "Two lines"),
    ('"content":"x"}," \\u0041 \\ %s :now', '"content":"x"}," \\u0041 \\ %s :now'),
    ("nul \0, lone \ud800, \u00e9", "nul \0, lone \ufffd, \u00e9"),
    ("\U0001f600" * 1000, "\U0001f600" * 80),
    *((" " * spaces + "\u00e9\\" * 5000, "\u00e9\\" * 40) for spaces in range(8)),
    (["", "One", "two", LARGE, "three"], "One two"),
    ([LARGE, "After"], "After"),
    ([LARGE, LARGE, "Between", LARGE, "Last"], "Between"),
    ([LARGE, "Long " * 10_000], "Long " * 16),
    ([Document(b"a,b", media_type="text/csv", name='"content":"a'), "Sum it"], "Sum it"),
    ([LARGE], ""),
]


async def titles(store):
    return [each.title for each in await store.overview()]


async def test_the_title_is_the_start_of_any_prompt(store):
    for number, (prompt, _) in enumerate(TITLES):
        await say(store, str(number), prompt)
    assert await titles(store) == [title.strip() for _, title in reversed(TITLES)]


async def test_the_title_changes_only_when_the_first_prompt_is_rewound(store):
    conversation = Agent(ScriptedModel(lambda _: "Hi.")).conversation(id="c", store=store)
    for first in "First", "Edited", "Edited again":
        await conversation.run(first)
        await conversation.run('{"v":1,"rewind":0}')
        await conversation.rewind(2)
        assert await titles(store) == [first]
        await conversation.rewind(0)
        assert [(each.title, each.stop_reason) for each in await store.overview()] == [("", None)]


async def test_each_conversations_state_is_given(place, store):
    began = datetime.now(UTC)
    await say(store, "damaged")
    place.sql("UPDATE agentloop_records SET record = '[\"},\"\\q'")
    await say(store, "done")
    with pytest.raises(ModelError):
        failing = Agent(ScriptedModel([ModelError(kind="auth")]))
        await failing.conversation(id="raised", store=store).run("Go")
    await (going := Agent(Puppet()).conversation(id="going", store=store)).start("Go")
    listed = await store.overview()
    assert [(each.id, each.running, each.stop_reason) for each in listed] == [
        *(("going", True, None), ("raised", False, None)),
        *(("done", False, "completed"), ("damaged", False, None)),
    ]
    assert began < listed[1].updated < listed[0].updated < datetime.now(UTC)
    await going.cancel()
    await finish(going)
    assert [(e.running, e.stop_reason) for e in await store.overview(limit=1)] == [
        (False, "cancelled")
    ]


async def test_prune_keeps_what_is_recent_running_or_another_tenants(store):
    acme, other = store.for_tenant("acme"), store.for_tenant("other")
    for view in store, acme, other:
        await say(view, "old", view._tenant or "nobody")
    await (going := Agent(Puppet()).conversation(id="going", store=acme)).start("going")
    before = datetime.now(timezone(timedelta(hours=-11)))
    await say(acme, "recent", "recent")
    assert await acme.prune(before=before) == 1
    assert [await titles(view) for view in (store, acme, other)] == [
        *(["nobody"], ["recent", "going"], ["other"])
    ]
    assert (await store.prune(before=before), await titles(other)) == (1, ["other"])
    assert await going.cancel()
    await finish(going)


async def test_many_conversations_are_paged_and_pruned(place, store):
    await say(store, "newest")
    place.sql(
        """
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 450)
        INSERT INTO agentloop_conversations
        SELECT CAST(CAST(n AS text) AS BYTES), '', CAST(n AS text), n / 10, NULL, 0 FROM numbers
        """.replace("BYTES", "blob" if hasattr(place, "path") else "bytea")
    )
    pages = [await store.overview(limit=200, offset=offset) for offset in (0, 200, 400, 600)]
    assert [each.id for page in pages for each in page] == await store.list()
    assert (len(await store.overview()), len(await store.overview(limit=None))) == (50, 451)
    assert await store.prune(before=datetime.now(UTC) - timedelta(days=1)) == 450
    assert await store.list() == ["newest"]


@pytest.mark.parametrize(
    ("before", "error"), [(datetime.max, ValueError), (1e12, TypeError), (None, TypeError)]
)
async def test_prune_needs_a_time_with_a_zone(file, before, error):
    await say(store := file.open(), "c")
    with pytest.raises(error, match="time zone"):
        await store.prune(before=before)
    assert await store.list() == ["c"]


async def test_an_unused_store_is_left_unused(file):
    assert (await file.open().overview(), await file.open().prune(before=datetime.now(UTC))) == (
        [],
        0,
    )
    assert not Path(file.path).exists()
