"""The ways in which a stream's bytes are divided into events. Each module has an `EventParser`."""

import re
from typing import ClassVar, Protocol


class Framing(Protocol):
    """Parses one stream into events, each of which is JSON. An error is `{"error": ...}`."""

    content_type: ClassVar[bytes]
    """What the content type of such a stream contains."""
    start: ClassVar[re.Pattern[bytes]]
    """Recognises such a stream under the wrong content type."""

    def feed(self, chunk: bytes) -> list[bytes]: ...

    def close(self) -> list[bytes]: ...
