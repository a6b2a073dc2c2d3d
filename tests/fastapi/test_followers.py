"""Started runs behind a real server, followed as server-sent events."""

import asyncio
import re
import shutil
from typing import Annotated

import pytest
from fastapi import Depends, Header
from playwright.async_api import async_playwright, expect

from agentloop import Agent, Context, Limits, ModelError, UnfixableError, tool
from agentloop.fastapi import RunResponse, add_exception_handlers, transcript, wait_for_runs
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import PATIENCE, ROOT, Gate, Process, events_of, streamed_text
from tests.fastapi.trials import read_events
from tests.loop.scripts import call, playing
from tests.test_docs import BLOCK

expect.set_options(timeout=PATIENCE * 1000 // 2)


@pytest.fixture
async def follow(app, http, store, tmp_path):
    """Gets the events of a conversation, through another store than the one that runs it."""
    add_exception_handlers(app)
    async with SQLiteStore(tmp_path / "conversations.db") as other:

        @app.get("/{id}/events")
        async def events(
            id: str,
            tenant: str = "",
            show: str = "",
            last_event_id: Annotated[str | None, Header()] = None,
        ):
            view = other.for_tenant(tenant) if tenant else other
            conversation = Agent(ScriptedModel([])).conversation(id=id, store=view)
            return RunResponse(conversation.follow(after=last_event_id), show=show.split())

        async def get(id="c", after=None, **query):
            headers = {} if after is None else {"last-event-id": after}
            return await http.get(f"/{id}/events", headers=headers, params=query)

        yield get
        await wait_for_runs(timeout=0)


def ids_of(response):
    return re.findall(r"^id: (.*)$", response.text, re.MULTILINE)


def worker(*script, tools=(), **settings):
    return Agent(ScriptedModel(script), tools=tools, **settings)


async def test_each_events_id_gives_exactly_the_rest_and_the_last_gives_204(follow, store):
    agent = worker(["Looking.", call("work")], "Done.", tools=[playing("ok")])
    await agent.conversation(id="c", store=store).run("Go")
    whole = await follow()
    events, ids = events_of(whole.text), ids_of(whole)
    assert len(events) == len(set(ids)) == 7
    for count, id in enumerate(ids, 1):
        rest = await follow(after=id)
        assert (events_of(rest.text), ids_of(rest)) == (events[count:], ids[count:])
    assert (rest.status_code, rest.content) == (204, b"")


async def test_a_started_run_outlives_its_request_and_its_followers(app, http, follow, store):
    gate, closed = Gate(), asyncio.Event()

    async def user():
        yield "user-1"
        closed.set()

    async def whoami(context: Context):
        await gate.wait()
        return context.deps

    @app.post("/start")
    async def start(user: Annotated[str, Depends(user)]):
        agent = worker(call("whoami"), "Done.", tools=[whoami])
        return await agent.conversation(id="c", store=store).start("Go", deps=user)

    await http.post("/start")
    await closed.wait()
    async with http.stream("GET", "/c/events") as response:
        async for cursor, event in read_events(response):  # noqa: B007
            if event["type"] == "tool_started":
                break
    rest = asyncio.create_task(follow(after=cursor, show="results"))
    gate.opened.set()
    events = events_of((await rest).text)
    assert (events[0]["call"]["result"], streamed_text(events)) == ("user-1", "Done.")


@pytest.mark.parametrize("show", ["", "arguments", "results", "errors", "usage"])
async def test_show_filters_a_follower(follow, store, show):
    secrets = {"arguments": "31337", "results": "payload", "errors": "reason-7", "usage": "tokens"}
    tools = [playing("payload", UnfixableError("reason-7"))]
    agent = worker(call("work", job=31337), call("work"), tools=tools, instructions="private")
    await agent.conversation(id="c", store=store).start("Go")
    data = str(events_of((await follow(show=show)).text))
    data = re.sub(r"'id': '[^']*'", "", data)
    assert [name for name, text in secrets.items() if text in data] == show.split()
    assert "private" not in data


async def test_a_malformed_or_foreign_cursor_is_a_422_problem(follow, store):
    for id in "c", "other":
        await worker("Done.").conversation(id=id, store=store).run("Go")
    own, foreign = ids_of(await follow())[0], ids_of(await follow("other"))[0]
    for cursor in "7", "<script>", own[:-2], own + "AAAA", "A" * 20_000, "é".encode(), foreign:
        response = await follow(after=cursor)
        assert response.headers["content-type"] == "application/problem+json"
        assert (response.status_code, response.json()["code"]) == (422, "cannot_resume")
    assert (await follow(after="")).status_code == 200


async def test_another_tenants_id_is_answered_like_an_unknown_one(http, follow, store):
    gate = Gate()
    agent = worker(call("wait"), tools=[gate.wait])
    await agent.conversation(id="c", store=store.for_tenant("acme")).start("Go")
    async with http.stream("GET", "/c/events?tenant=acme") as response:
        cursor, _ = await anext(read_events(response))
    for after, status in (None, 204), (cursor, 422):
        theirs, unknown = [await follow(id, after, tenant="rival") for id in ("c", "unknown")]
        assert (theirs.status_code, theirs.content) == (status, unknown.content)
        assert theirs.headers.keys() == unknown.headers.keys()


async def test_an_interruption_is_an_event_so_that_an_event_source_keeps_trying(follow, store):
    gate = Gate()
    conversation = worker(lambda _: gate.wait(), "Done.").conversation(id="c", store=store)
    await conversation.start("Go")
    await gate.reached.wait()
    await wait_for_runs(timeout=0)
    response = await follow()
    assert response.status_code == 200
    assert [event["code"] for event in events_of(response.text)] == ["run_interrupted"]
    await conversation.start()
    assert streamed_text(events_of((await follow()).text)) == "Done."


async def test_a_failure_is_an_event_and_then_a_status_that_ends_the_reconnecting(follow, store):
    agent = worker(call("work"), ModelError("private", kind="quota"), tools=[playing("ok")])
    await agent.conversation(id="c", store=store).start("Go")
    first = await follow()
    assert events_of(first.text)[-1]["code"] == "model_error"
    again = await follow(after=ids_of(first)[-1])
    assert (again.status_code, "private" in first.text + again.text) == (502, False)


async def test_a_transcript_tells_why_each_run_stopped_after_a_reload(store):
    def chat(*script, **settings):
        return worker(*script, **settings).conversation(id="c", store=store)

    await chat("Done.").run("1")
    await chat(call("work"), tools=[playing("ok")], limits=Limits(steps=1)).run("2")
    await chat(call("work"), tools=[playing(UnfixableError())]).run("3")
    with pytest.raises(ModelError):
        await chat(ModelError(kind="quota")).run("4")
    slow = Agent(ScriptedModel(["word " * 9999], delay=0.01)).conversation(id="c", store=store)
    await slow.start("5")
    async with slow.follow() as events:
        async for event in events:
            if event.type == "text_delta":
                await chat().cancel()
    await chat(call("work"), tools=[tool(playing("ok"), needs_approval=True)]).run("6")

    await (reloaded := chat()).load()
    entries = transcript(reloaded)
    assert [
        (entry["role"], entry["stop_reason"]) for entry in entries if "stop_reason" in entry
    ] == [
        ("assistant", "step_limit"),
        ("assistant", "unfixable_error"),
        ("user", "failed"),
        ("assistant", "cancelled"),
    ]
    assert [entry["content"][:4] for entry in entries if entry.get("cut_off")] == ["word"]


@pytest.fixture
async def page():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert errors == []


_LISTEN = """() => {
    window.text = "";
    window.source = new EventSource("/c/events");
    source.addEventListener("text_delta", (event) => text += JSON.parse(event.data).text);
}"""


async def test_an_event_source_resumes_by_itself_and_stops_after_the_end(page, http, follow, store):
    gate, clients, requests = Gate(), [], []

    async def pipe(reader, writer, seen):
        try:
            while data := await reader.read(65536):
                seen.append(data)
                writer.write(data)
        finally:
            writer.close()

    async def forward(reader, writer):
        clients.append(writer)
        back, onward = await asyncio.open_connection("127.0.0.1", http.base_url.port)
        await asyncio.gather(
            pipe(reader, onward, requests), pipe(back, writer, []), return_exceptions=True
        )

    class Pausing(ScriptedModel):
        async def generate(self, call_args, on_event=None):
            async def emit(event):
                await on_event(event)
                if event.text == "two ":
                    await gate.wait()

            return await super().generate(call_args, emit)

    await Agent(Pausing(["One two three."])).conversation(id="c", store=store).start("Count")
    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        await page.goto(f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/openapi.json")
        await page.evaluate(_LISTEN)
        await page.wait_for_function("text === 'One two '")
        for client in clients:
            client.transport.abort()
        gate.opened.set()
        await page.wait_for_function("source.readyState === EventSource.CLOSED")
        assert await page.evaluate("text") == "One two three."
        await page.close()
    resumed = [b"last-event-id" in r.lower() for r in requests if r.startswith(b"GET /c/events")]
    assert resumed == [False, True, True]


async def test_the_manuals_service_works_in_a_browser(page, tmp_path):
    manual = (ROOT / "docs" / "background-runs.md").read_text()
    code = BLOCK.search(manual)[1]
    (tmp_path / "chat.py").write_text(f"import os\nos.chdir({str(tmp_path)!r})\n{code}")
    (tmp_path / "chat.html").write_text(re.search(r"```html\n(.*?)```", manual, re.DOTALL)[1])
    answer = "assistant: " + "One word at a time. " * 6

    async def say(text):
        await page.fill("#text", text)
        await page.click("text=Send")
        await expect(page.locator("#text")).to_have_value("")

    command = ["uvicorn", "chat:app", "--port=0", f"--app-dir={tmp_path}", "--ws=none"]
    with Process(command, tmp_path) as server:
        await page.goto(server.url)
        await say("<b>Hi</b>")
        await say("And more")
        await page.reload()
        lines = ["user: <b>Hi</b>", answer, "user: And more"]
        await expect(page.locator("#log p")).to_have_text(lines)
        await expect(page.locator("#draft")).to_contain_text("One")
        await page.click("#stop")
        await expect(page.locator("#log p").last).to_contain_text("[cancelled]")
        await page.reload()
        await expect(page.locator("#log p")).to_have_text([*lines, re.compile(r"One.*\[cancelled")])
        await expect(page.locator("#draft")).to_be_empty()
        await expect(page.locator("#chats a")).to_have_text(["<b>Hi</b>"])
    assert "Traceback" not in server.log
