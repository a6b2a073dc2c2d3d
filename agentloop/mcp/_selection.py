"""Selects which of a server's tools to use, and gives them names that providers accept."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable

from mcp import types

from agentloop import _log
from agentloop._tools.tool import NAME
from agentloop.mcp._definitions import why_unusable

_MAX_PREFIX = 32


class ToolSelection:
    def __init__(self, prefix: str, include: Iterable[str] | None, exclude: Iterable[str]) -> None:
        if not isinstance(prefix, str) or (
            prefix and not (NAME.fullmatch(prefix) and len(prefix) <= _MAX_PREFIX)
        ):
            raise ValueError(
                f"The prefix {prefix!r} is not valid in a tool name. "
                f"Use up to {_MAX_PREFIX} ASCII letters, "
                "digits, '_' or '-', starting with a letter or '_'."
            )
        self._prefix = prefix if prefix[-1:] in ("", "_", "-") else f"{prefix}_"
        self._include = None if include is None else _patterns("include", include)
        self._exclude = _patterns("exclude", exclude)

    def apply(self, listed: Iterable[types.Tool]) -> dict[str, types.Tool]:
        """The tools to declare, by the name that the model sees."""
        offered = {tool.name: tool for tool in listed}
        # A misspelt exclusion would give the model the tool that it was meant to hide.
        for pattern in (*(self._include or ()), *(p for p in self._exclude if "*" not in p)):
            if not any(_matches(name, [pattern]) for name in offered):
                raise ValueError(
                    f"The MCP server has no tool that matches {pattern!r}. include and exclude "
                    f"take its own names, with no prefix: {sorted(offered)!r:.2000}"
                )
        for pattern in self._exclude:
            if not any(_matches(name, [pattern]) for name in offered):
                _log.warning("mcp_exclusion_unused", pattern=pattern)
        names = _provider_safe_names(
            self._prefix, [name for name, tool in offered.items() if not why_unusable(tool)]
        )
        selected = {}
        for name, tool in offered.items():
            is_included = self._include is None or _matches(name, self._include)
            if not is_included or _matches(name, self._exclude):
                continue
            if reason := why_unusable(tool):
                _log.warning("mcp_tool_skipped", tool=name[:200], reason=reason)
            else:
                selected[names[name]] = tool
        return selected


def idempotent_hint_of(tool: types.Tool) -> bool | None:
    """The server's hint. With no hint the result is None (unknown), not False."""
    hints = tool.annotations
    return None if hints is None else hints.read_only_hint or hints.idempotent_hint


def _patterns(setting: str, given: Iterable[str]) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'{setting} must be a list of tool names: {setting}=["read_*", "search"].')
    return patterns


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.fullmatch(re.escape(p).replace(r"\*", ".*"), name, re.DOTALL) for p in patterns)


def _provider_safe_names(prefix: str, originals: Iterable[str]) -> dict[str, str]:
    """Map each name to a valid one. Histories store these, so they must not depend on order."""
    plain = {
        name: re.sub(r"^(?![A-Za-z_])", "_", prefix + re.sub(r"[^A-Za-z0-9_-]", "_", name))
        for name in originals
    }
    uses = Counter(plain.values())
    return {
        name: safe
        if len(safe) <= 64 and (uses[safe] == 1 or safe == prefix + name)
        else f"{safe[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, safe in plain.items()
    }
