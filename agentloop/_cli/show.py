"""`agentloop show`: a stored or dumped conversation, and why it stopped."""

import sys
from argparse import Namespace
from pathlib import Path

from agentloop._cli.endings import BadInput, Status
from agentloop._cli.inputs import is_postgres, store_at
from agentloop._cli.terminal import Style, Terminal
from agentloop._cli.timeline import Timeline
from agentloop._loop.history import History
from agentloop._loop.records import replay
from agentloop._types.messages import AssistantMessage, FinishReason, ToolResultMessage
from agentloop._types.serialise import load_messages
from agentloop._types.severity import Severity
from agentloop._types.stops import CUT_SHORT, StopReason

MAX_DUMP_BYTES = 2**30

_SQLITE = b"SQLite format 3\0"


async def show(given: Namespace) -> int:
    timeline = Timeline(Terminal(sys.stdout), full=given.full)
    dump = None if is_postgres(given.source) else _dump_in(given.source)
    if dump is None:
        await _show_stored(given, timeline)
        return Status.OK
    if given.id or given.tenant:
        raise BadInput("A dump holds one conversation. Leave out the id and --tenant.")
    history = History(load_messages(dump))
    _tell(history, timeline)
    if reason := _evident_reason(history):
        timeline.stop(reason, None)
    else:
        why = "with no answer. A dump does not say why: a limit, repeats, an exception or a cancel"
        timeline.ending(why, None, Style.YELLOW)
    return Status.OK


def _dump_in(source: str) -> bytes | None:
    """None if it is an SQLite database."""
    try:
        with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
            data = file.read(len(_SQLITE))
            if data == _SQLITE and source != "-":
                return None
            if source == "-" or Path(source).stat().st_size <= MAX_DUMP_BYTES:
                data += file.read(MAX_DUMP_BYTES)
                if len(data) <= MAX_DUMP_BYTES:
                    return data
    except OSError as error:
        shown = "that URL" if "://" in source or "password=" in source else repr(source)
        raise BadInput(
            f"Cannot read {shown}: {error.strerror}. "
            "Name a message dump, an SQLite store or a postgresql:// URL."
        ) from None
    raise BadInput("This is over 1 GiB, the most that a dump may be. Check the path.")


async def _show_stored(given: Namespace, timeline: Timeline) -> None:
    async with store_at(given.source, given.tenant) as store:
        if not given.id:
            ids = await store.list()
            if not ids:
                Terminal(sys.stderr).line("No conversations. To see a tenant's, add --tenant.")
            for id in ids:
                timeline.terminal.line(id if id.isprintable() else ascii(id))
            return
        records = await store.read(given.id)
    if records is None:
        raise BadInput(f"There is no conversation {given.id!r}. Leave out the id to list them.")
    stored = replay(given.id, records)
    _tell(stored, timeline)
    last = stored.last_run
    if last and last.stop_reason:
        timeline.stop(last.stop_reason, stored.usage(), last.error)
    elif last and last.ended:
        timeline.ending("in an exception, or by being cancelled", stored.usage())
    else:
        why = "not yet: its run is under way, or its worker died"
        timeline.ending(why, stored.usage(), Style.YELLOW)


def _tell(history: History, timeline: Timeline) -> None:
    for message in history.messages:
        timeline.message(message)
    for call in history.pending:
        timeline.pending(call)


def _evident_reason(history: History) -> StopReason | None:
    match history.messages[-1:]:
        case _ if history.pending:
            return StopReason.AWAITING_APPROVAL
        case [AssistantMessage(tool_calls=(), internal=False, cut_short=cut_short)]:
            return CUT_SHORT.get(cut_short or FinishReason.STOP, StopReason.COMPLETED)
        case [ToolResultMessage(results)] if any(r.severity is Severity.UNFIXABLE for r in results):
            return StopReason.UNFIXABLE_ERROR
    return None
