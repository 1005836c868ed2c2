"""The tools of one request, in any protocol.

To the model every tool is a function. The catalog remembers each one's type, so that its calls go back in that form.
"""

import json
from dataclasses import dataclass, replace
from typing import Literal

from app.protocols.common.wire import unsupported
from engine import Chat, InvalidRequest, Tool


@dataclass(frozen=True)
class Entry:
    tool: Tool
    """As the model sees it. Its name includes the namespace."""
    name: str
    """As the client knows it."""
    type: str = "function"
    namespace: str | None = None
    deferred: bool = False


class ToolCatalog:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        """By the name that the model calls, in the order of the prompt."""
        self.hosted: list[str] = []
        """Declared tools that the imitated service runs itself, and that this server lacks."""
        self.removed: set[str] = set()
        self._offered: set[str] = set()

    def check_unused(self, name: str | None, where: str) -> None:
        if name and name in self.entries:
            raise InvalidRequest(f"{where}: two tools are named {name[:128]!r}. Rename one.", "tools")

    def add(self, entry: Entry) -> None:
        """One that replaces a deferred tool goes last, so that the prompt before it stays in the prefix cache."""
        old = self.entries.get(entry.tool.name)
        if old and old.deferred:
            del self.entries[entry.tool.name]
        self.entries[entry.tool.name] = entry

    def load(self, name: str | None) -> None:
        """Show the model a deferred tool."""
        if name in self.entries:
            self.add(replace(self.entries[name], deferred=False))

    def visible(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.deferred and name not in self.removed]

    def offer(
        self, chat: Chat, names: list[str], mode: Literal["auto", "none", "required"], forced: str | None = None
    ) -> Chat:
        """The chat with the named tools."""
        if mode == "required" and self.hosted and not names:
            raise hosted_refusal(self.hosted[0])
        self._offered = set(names)
        tools = tuple(entry.tool for name, entry in self.entries.items() if name in self._offered)
        return replace(chat, tools=tools, tool_choice=mode, required_tool=forced)

    def called(self, name: str) -> Entry:
        """A model may call a tool that it was not offered. No grammar shaped that call, so it counts as a function."""
        entry = self.entries.get(name) or Entry(Tool(name), name)
        return entry if name in self._offered else replace(entry, type="function")


def unavailable_tool(type: str, where: str) -> InvalidRequest:
    message = f"{where}: the server does not provide a tool of the type {type!r}. Leave it out, or declare a function."
    return InvalidRequest(message, "tools")


def hosted_refusal(type: str) -> InvalidRequest:
    return unsupported("tool_choice", f"it forces {type}, which the server does not provide, so declare a function")


def described(description: str, label: str, facts: object) -> str:
    """A tool's description, with facts that the model's format has no other place for."""
    return f"{description}\n{label}: {json.dumps(facts, ensure_ascii=False)}".strip() if facts else description
