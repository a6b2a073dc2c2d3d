"""Prepares images and documents for an API."""

import base64
import codecs
import mimetypes
import os
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from agentloop import _log
from agentloop._types.content import Content, Document, Image, Part, parts_of
from agentloop._types.messages import Message, ToolResultMessage, UserMessage, memo

PDF = "application/pdf"
WEB_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_ENDINGS = ("json", "xml", "yaml", "toml", "javascript", "sql", "x-sh")
_MARK = os.urandom(16).hex()
"""Encloses a placeholder. It is never sent, so no text can imitate one."""
_BASE64_STEP = 3 * 2**18
"""Encoding holds the GIL, so a thread must do it in steps for the event loop to keep running."""
_MAX_QUICK_BYTES = 2**21


def sendable(content: Content, accepts: Callable[[Image | Document], bool]) -> list[Part]:
    """Drop blank text, turn text files into text, and replace unsupported files with a note.

    Raising instead would make a history permanently unusable once a tool returned such a file.
    """
    parts: list[Part] = []
    for part in parts_of(content):
        if isinstance(part, str):
            if part.strip():
                parts.append(part)
        elif isinstance(part, Document) and part.data and _is_text(media_type(part)):
            utf16 = part.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = part.data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
            parts.append(f"[Document {file_name(part)}]\n{text}\n[End of document]")
        elif accepts(part):
            parts.append(part)
        else:
            _log.warning("attachment_not_sent", media_type=media_type(part), by_url=bool(part.url))
            source = part.url or media_type(part)
            parts.append(f"[An attachment ({source}) is left out: this model does not support it.]")
    return parts


def media_type(media: Image | Document) -> str:
    if media.media_type:
        return media.media_type.partition(";")[0].strip().lower()
    guessed = mimetypes.guess_type(urlsplit(media.url or "").path)[0]
    return guessed or ("image/jpeg" if isinstance(media, Image) else PDF)


def file_name(document: Document) -> str:
    return document.name or "document" + (mimetypes.guess_extension(media_type(document)) or "")


def base64_of(media: Image | Document) -> str:
    """A placeholder that `splice` replaces, so that a file never passes through a JSON encoder."""
    return f"{_MARK}{id(media)}{_MARK}"


def splice(encoded: bytes, message: Message) -> tuple[bytes, ...]:
    """Split a message's JSON at its placeholders, and put its files between the pieces."""
    if not (files := _files(message)):
        return (encoded,)
    by_id = {id(file): file for file in files}
    first, *rest = encoded.split(_MARK.encode())
    pieces = [first]
    for placeholder, following in zip(rest[::2], rest[1::2], strict=True):
        data = memoryview(by_id[int(placeholder)].data)
        for start in range(0, len(data), _BASE64_STEP):
            pieces += base64.b64encode(data[start : start + _BASE64_STEP]), b""
        pieces[-1] = following
    return tuple(pieces)


def is_slow_to_encode(messages: Sequence[Message], model: str) -> bool:
    """Whether the messages that are new to this model have files that would stall an event loop."""
    size, seen = 0, (is_slow_to_encode, model)
    for message in reversed(messages):
        if seen in memo(message):
            break
        memo(message)[seen] = True
        for file in _files(message):
            size += len(file.data)
    return size > _MAX_QUICK_BYTES


def _files(message: Message) -> list[Image | Document]:
    files = []
    if isinstance(message, ToolResultMessage):
        for result in message.results:
            if not isinstance(result.content, str):
                files += attachments_in(result.content)
    elif isinstance(message, UserMessage) and not isinstance(message.content, str):
        files += attachments_in(message.content)
    return files


def url_of(media: Image | Document) -> str:
    return media.url or f"data:{media_type(media)};base64,{base64_of(media)}"


def join_text(parts: list[Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def attachments_in(parts: Sequence[Part]) -> list[Any]:
    return [part for part in parts if not isinstance(part, str)]


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/") or media_type.endswith(_TEXT_ENDINGS)
