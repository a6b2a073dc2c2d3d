"""A broken database session ends the run, and the advice says why."""

import pytest
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from agentloop import Agent, Context, ToolCall
from agentloop.testing import ScriptedModel


class Table(DeclarativeBase):
    pass


class Seat(Table):
    __tablename__ = "seats"
    number: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
async def sessions(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/seats.db")
    async with engine.begin() as connection:
        await connection.run_sync(Table.metadata.create_all)
    yield async_sessionmaker(engine)
    await engine.dispose()


def booking(*steps):
    calls = [[ToolCall(name="book", arguments={"seat": n}) for n in step] for step in steps]
    return ScriptedModel([*calls, "Booked."])


@pytest.mark.parametrize(
    ("steps", "advice"),
    [([[1, 2, 3]], "cannot be shared"), ([[1], [1], [2], [3]], "until a rollback")],
)
async def test_one_session_for_every_call_ends_the_run_with_advice(sessions, steps, advice):
    async def book(context: Context, seat: int):
        context.deps.add(Seat(number=seat))
        await context.deps.commit()

    async with sessions() as session:
        result = await Agent(booking(*steps), tools=[book]).run("Book", deps=session)
    assert result.stop_reason == "unfixable_error"
    assert advice in result.error.advice
    assert "for each call" in result.error.advice


async def test_a_session_for_each_call_survives_parallel_calls_and_a_duplicate(sessions):
    async def book(context: Context, seat: int):
        async with context.deps.begin() as session:
            session.add(Seat(number=seat))

    result = await Agent(booking([1, 2, 3], [1], [4]), tools=[book]).run("Book", deps=sessions)
    assert result.stop_reason == "completed"
    async with sessions() as session:
        assert await session.scalar(select(func.count(Seat.number))) == 4
