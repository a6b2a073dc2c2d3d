"""The routes. A run outlives the request that starts it, and any worker can serve any request."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Final

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import StringConstraints

from agentloop import Conversation, Model
from agentloop.fastapi import (
    ChatRequest,
    ResumeRequest,
    RunResponse,
    add_exception_handlers,
    transcript,
    wait_for_runs,
)
from agentloop.stores import PostgresStore, SQLiteStore
from examples.support.agent import support_agent
from examples.support.database import open_postgres, open_sqlite
from examples.support.script import scripted_model
from examples.support.shop import SCHEMA, Shop

PAGE = Path(__file__).with_name("page")
SHOW: Final = ("arguments", "results", "progress")
"""These tools handle only the customer's own data. Error text stays on the server."""

router = APIRouter()


def create_app(
    data: Path, model: str | Model | None = None, postgres: str | None = None
) -> FastAPI:
    app = FastAPI(title="Support", lifespan=lifespan)
    app.state.agent = support_agent(model or scripted_model())
    app.state.model_name = model if isinstance(model, str) else "Scripted model, real tools"
    if postgres:
        app.state.store = PostgresStore(postgres, lease=10)
        app.state.query = open_postgres(postgres, SCHEMA)
    else:
        data.mkdir(parents=True, exist_ok=True)
        app.state.store = SQLiteStore(data / "conversations.db", lease=10)
        app.state.query = open_sqlite(data / "shop.db", SCHEMA)
    add_exception_handlers(app)
    app.include_router(router)
    app.mount("/page", StaticFiles(directory=PAGE))
    return app


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with app.state.agent, app.state.store:
        yield
        await wait_for_runs(timeout=20)


def visitor_of(request: Request) -> str | None:
    """Put your authentication here. Until you do, each browser is a customer of its own."""
    cookie = request.cookies.get("visitor", "")
    return cookie if re.fullmatch("[0-9a-f]{32}", cookie) else None


async def open_shop(request: Request) -> Shop:
    if not (customer := visitor_of(request)):
        raise HTTPException(401, "This browser has no session. Allow cookies, and reload the page.")
    return Shop(request.app.state.query, customer)


MyShop = Annotated[Shop, Depends(open_shop)]
ChatId = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]


async def open_chat(chat_id: ChatId, request: Request, shop: MyShop) -> Conversation:
    """The client chooses the id, so it is looked up among this customer's conversations only."""
    store = request.app.state.store.for_tenant(shop.customer)
    chat: Conversation = request.app.state.agent.conversation(id=chat_id, store=store)
    return chat


MyChat = Annotated[Conversation, Depends(open_chat)]


@router.get("/")
async def page(request: Request) -> FileResponse:
    customer = visitor_of(request) or secrets.token_hex(16)
    await Shop(request.app.state.query, customer).add_sample_orders()
    # The policy also keeps another site from framing the Approve button.
    policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
    headers = {"content-security-policy": policy, "cache-control": "no-store"}
    response = FileResponse(PAGE / "index.html", headers=headers)
    secure = request.url.scheme == "https"
    response.set_cookie("visitor", customer, max_age=30 * 86400, httponly=True, secure=secure)
    return response


@router.get("/account")
async def account(request: Request, shop: MyShop) -> dict[str, Any]:
    return {
        "model": request.app.state.model_name,
        "backend_up": await shop.backend_is_up(),
        "paid": await shop.paid_refunds(),
        "chats": await request.app.state.store.for_tenant(shop.customer).overview(limit=50),
    }


@router.post("/backend")
async def switch_backend(up: Annotated[bool, Body(embed=True)], shop: MyShop) -> None:
    await shop.switch_backend(up=up)


@router.get("/chats/{chat_id}")
async def read(chat: MyChat) -> dict[str, Any]:
    waiting = await chat.waiting_messages()  # this loads the conversation too
    return {
        "messages": transcript(chat, show=SHOW),
        "waiting": transcript(waiting),
    }


@router.get("/chats/{chat_id}/events", response_class=RunResponse)
async def follow(
    chat: MyChat, last_event_id: Annotated[str | None, Header()] = None
) -> RunResponse:
    return RunResponse(chat.follow(after=last_event_id), show=SHOW)


@router.post("/chats/{chat_id}/messages")
async def say(body: ChatRequest, chat: MyChat, shop: MyShop) -> None:
    if not await chat.send(body.prompt):  # no run is going
        await chat.start(body.prompt, deps=shop)


@router.post("/chats/{chat_id}/resume")
async def resume(body: ResumeRequest, chat: MyChat, shop: MyShop) -> None:
    """Approve, deny or answer a pending call. With an empty body, try again after a stop."""
    # agentloop would ignore a late answer. Someone who denies a paid refund should hear of it.
    await chat.load()
    if {*body.approvals, *body.results} - {call.id for call in chat.pending}:
        raise HTTPException(409, "That had already been answered, perhaps in another tab.")
    await chat.start(approvals=body.approvals, results=body.results, deps=shop)


@router.post("/chats/{chat_id}/cancel")
async def cancel(chat: MyChat) -> None:
    await chat.cancel()
