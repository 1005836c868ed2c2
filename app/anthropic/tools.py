"""Tool declarations, and the blocks that load, add and remove tools in the course of a conversation."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from app.wire import Body, JsonObject, hosted_notices, hosted_refusal, required
from engine import Chat, InvalidRequest, Tool


class ToolDefinition(Body):
    type: str = Field("custom", max_length=64, description="A tool of any other type is left out.")
    name: str | None = None
    description: str = ""
    input_schema: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = Field(False, description="Hidden until a tool_reference or a tool_addition names it.")


class ToolChange(Body):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ToolDefinition | None = None


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Tools:
    """Those that are on offer at the end of a conversation."""

    def __init__(self, definitions: list[ToolDefinition]) -> None:
        self._tools: dict[str, Tool] = {}
        self._hosted: dict[str, str] = {}
        for index, definition in enumerate(definitions):
            if definition.name in self._tools:
                raise InvalidRequest(f"tools[{index}]: two tools are named {definition.name!r}. Rename one.", "tools")
            self._define(definition, f"tools[{index}]")
        # Anthropic's own search would have loaded the deferred tools, and it is left out.
        searchless = any(type.startswith("tool_search") for type in self._hosted.values())
        self._deferred = {tool.name for tool in definitions if tool.defer_loading and not searchless}
        self._removed: set[str] = set()

    @property
    def notices(self) -> list[str]:
        return hosted_notices(list(self._hosted.values()))

    def load(self, name: str | None) -> None:
        """It goes last, so that the prompt before it stays in the cache."""
        if name in self._deferred and name in self._tools:
            self._tools[name] = self._tools.pop(name)
        self._deferred.discard(name)

    def change(self, change: ToolChange, adding: bool, where: str) -> None:
        if change.definition:
            name = self._define(change.definition, f"{where}.definition")
        elif (name := required(change.name, f"{where}.name")) not in self._tools and name not in self._hosted:
            raise InvalidRequest(f"{where} names {name[:128]!r}, which is not in tools. Declare it there.", where)
        self.load(name)
        (self._removed.discard if adding else self._removed.add)(name)

    def offered(self, chat: Chat, choice: ToolUseChoice) -> Chat:
        chosen = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
        self.load(chosen)
        hidden = self._deferred | self._removed
        tools = tuple(tool for name, tool in self._tools.items() if name not in hidden)
        if chosen in self._hosted or (choice.type == "any" and self._hosted and not tools):
            raise hosted_refusal(chosen or next(iter(self._hosted)))
        return replace(
            chat,
            tools=tools,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=chosen,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
        )

    def _define(self, definition: ToolDefinition, where: str) -> str:
        if definition.type != "custom":
            self._hosted[name := definition.name or definition.type] = definition.type
            return name
        name = required(definition.name, f"{where}.name")
        schema = required(definition.input_schema, f"{where}.input_schema")
        self._tools[name] = Tool(name, definition.description, schema, definition.strict)
        return name
