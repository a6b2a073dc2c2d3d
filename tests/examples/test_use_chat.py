"""React's `useChat`, in Chromium, against the example service under uvicorn."""

import base64
import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from tests.fastapi.front_ends import PNG
from tests.fastapi.serving import PATIENCE, ROOT, Process

EXAMPLE = ROOT / "examples/use_chat"
pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and (EXAMPLE / "node_modules").exists()),
    reason="This needs Chromium, and `npm ci --prefix examples/use_chat`",
)
expect.set_options(timeout=PATIENCE * 1000 // 2)


@pytest.fixture
async def page(tmp_path):
    subprocess.run(["npm", "run", "--silent", "build"], cwd=EXAMPLE, check=True)
    arguments = ["examples.use_chat", "--port=0", f"--data={tmp_path / 'chats.db'}"]
    with Process(arguments, tmp_path) as server:
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page, errors = await browser.new_page(timezone_id="Europe/Oslo"), []
            page.on("pageerror", lambda error: errors.append(error))
            await page.goto(server.url)
            yield page
            await browser.close()
        assert (errors, "Traceback" in server.log) == ([], False)


async def test_a_whole_chat(page):
    replies = page.locator(".assistant")

    async def click(name):
        await page.get_by_role("button", name=name).last.click()

    async def say(text):
        await page.get_by_label("Message").fill(text)
        await click("Send")

    async def answered(count, text):
        await expect(replies).to_have_count(count)
        await expect(replies.last.locator("p").last).to_have_text(text)
        await expect(page.locator("form")).to_have_attribute("aria-busy", "false")

    # A reload while the answer streams
    long = "<b>word</b> " * 60
    await say(long)
    await expect(replies).to_contain_text("word")
    await page.reload()
    await answered(1, f"Message 1 has 0 files, and says: {long}")

    # An edit, an attachment and a regeneration
    page.once("dialog", lambda dialog: dialog.accept("Edited"))
    await click("Edit")
    await answered(1, "Message 1 has 0 files, and says: Edited")
    image = {"name": "a.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG)}
    await page.get_by_label("Attachments").set_input_files(image)
    await say("Look")
    await answered(2, "Message 2 has 1 files, and says: Look")
    await page.reload()
    async with page.expect_request("**/api/chat"):
        await click("Regenerate")
    await answered(2, "Message 2 has 1 files, and says: Look")

    # The browser's own tool, and Stop
    await say("Which time zone am I in?")
    await answered(3, "Europe/Oslo")
    await say(long * 5)
    await expect(replies.last).to_contain_text("word")
    await click("Stop")
    await expect(page.get_by_role("alert")).to_contain_text("cancelled")

    # An approval, with a reload before it and another while its call runs
    await say("Book a table")
    await expect(page.get_by_role("button", name="Approve")).to_be_visible()
    await page.reload()
    await expect(page.locator("form")).to_have_attribute("aria-busy", "false")
    await click("Approve")
    await expect(replies.last).to_contain_text("Calling the restaurant")
    await page.reload()
    await answered(5, "A table for 2 is booked.")
    await expect(replies.last.locator(".tool")).to_have_count(1)
    await click("Regenerate")
    await expect(page.get_by_role("alert").last).to_contain_text("cannot be undone")
    await page.reload()
    await answered(5, "A table for 2 is booked.")
