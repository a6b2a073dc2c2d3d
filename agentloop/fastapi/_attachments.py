"""Images and documents from a client. Only bytes are taken, so nobody is made to fetch a URL."""

import base64
from contextlib import suppress
from dataclasses import dataclass

from agentloop._types.content import Document, Image

_TEXT_TYPES = "text/plain", "text/csv", "text/markdown", "application/json"
_MAX_NAME = 256


@dataclass(frozen=True, slots=True)
class Attachment:
    """An attachment as it was sent. `encoded` is its base64, or None if it is only referred to."""

    encoded: str | None
    media_type: str
    name: str | None = None

    @property
    def size(self) -> int:
        encoded = self.encoded or ""
        return len(encoded) * 3 // 4 - encoded[-2:].count("=")

    def decode(self) -> Image | Document:
        """Raises ValueError. The bytes decide the format, unless they are text."""
        if self.encoded is None:
            raise ValueError("an attachment is a link, which is never fetched. Send it as base64")
        try:
            data = base64.b64decode(self.encoded, validate=True)
        except ValueError:
            raise ValueError("an attachment is not valid base64. Encode it again") from None
        name = "".join(filter(str.isprintable, (self.name or "")[:_MAX_NAME])) or None
        declared = self.media_type.partition(";")[0].strip().lower()
        with suppress(ValueError):
            if declared in _TEXT_TYPES:
                return Document(data.decode("utf-8-sig").encode(), media_type=declared, name=name)
        with suppress(ValueError):
            document = Document(data, name=name)
            return Image(data) if document.media_type.startswith("image/") else document
        raise ValueError(
            "an attachment is empty or in an unknown format. Send PNG, JPEG, GIF, WebP or PDF, or "
            f"UTF-8 text as one of {', '.join(_TEXT_TYPES)}"
        )


def to_base64(media: Image | Document) -> str:
    return base64.b64encode(media.data).decode()
