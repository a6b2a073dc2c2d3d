"""A computer-use agent. It fixes an off-screen move, and stops at once when its browser is killed.

    pip install . playwright
    python examples/computer_use.py [--steps 200]

It needs Chromium on the PATH. The model is scripted; the browser, the tools and their errors are
real. With a real model, pass "provider:name" to `computer_agent`.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

from playwright.async_api import Browser, Page, async_playwright

from agentloop import (
    Agent,
    CallArgs,
    Context,
    Event,
    Image,
    Limits,
    Model,
    ToolCall,
    ToolFinished,
    dump_messages,
    keep_last_images,
    trim_history,
)
from agentloop.testing import ScriptedModel

WIDTH, HEIGHT = 640, 400
PAGE = """<button style="position: fixed; inset: 150px 220px; font-size: 40px"
    onclick="this.textContent++">0</button>"""


@dataclass
class Screen:
    page: Page
    x: int = 0
    y: int = 0


async def screenshot(context: Context[Screen]) -> Image:
    """Look at the screen."""
    return Image(await context.deps.page.screenshot())


async def move(context: Context[Screen], x: int, y: int) -> str:
    """Move the mouse."""
    if not (0 <= x < WIDTH and 0 <= y < HEIGHT):
        raise ValueError(f"({x}, {y}) is off the {WIDTH}x{HEIGHT} screen")
    await context.deps.page.mouse.move(x, y)
    context.deps.x, context.deps.y = x, y
    return "moved"


async def click(context: Context[Screen]) -> str:
    """Click where the mouse is."""
    await context.deps.page.mouse.click(context.deps.x, context.deps.y)
    return "clicked"


def computer_agent(model: str | Model) -> Agent:
    # Nothing is registered: the built-in rules know that a closed browser stays closed.
    return Agent(
        model,
        instructions="You work a browser with the tools.",
        tools=[screenshot, move, click],
        parallel_tools=False,
        prepare=[keep_last_images(3), trim_history(4000)],
        limits=Limits(steps=1000),
    )


def script(call_args: CallArgs) -> ToolCall:
    step = call_args.context.usage.model_calls
    if step < 2:
        return ToolCall(name="move", arguments={"x": 320 if step else 3200, "y": 200})
    return ToolCall(name="screenshot" if step % 2 else "click")


@contextlib.asynccontextmanager
async def chromium() -> AsyncIterator[Browser]:
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise SystemExit("There is no chromium on the PATH. Install it, and run this again.")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program)


async def kill(browser: Browser) -> None:
    session = await browser.new_browser_cdp_session()
    processes = (await session.send("SystemInfo.getProcessInfo"))["processInfo"]
    os.kill(next(each["id"] for each in processes if each["type"] == "browser"), signal.SIGKILL)


async def main(steps: int) -> None:
    model = ScriptedModel(script)
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        await page.set_content(PAGE)

        async def watch(event: Event) -> None:
            if isinstance(event, ToolFinished) and event.error:
                print(f"Step {len(model.calls)}, {event.error.severity}: {event.error.message}")
            elif isinstance(event, ToolFinished) and len(model.calls) == steps:
                print(f"The button reads {await page.inner_text('button')}. Killing the browser.")
                await kill(browser)

        agent = computer_agent(model)
        result = await agent.run("Keep clicking the button.", deps=Screen(page), on_event=watch)
    largest = max(len(dump_messages(call_args.messages)) for call_args in model.calls)
    print(f"Stopped as {result.stop_reason} after {result.usage.model_calls} model calls.")
    print(f"Largest request: {largest // 1000} kB")
    print(f"Whole history: {len(dump_messages(result.messages)) // 1000} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="before the browser is killed")
    asyncio.run(main(max(parser.parse_args().steps, 2)))
