"""Tool declarations, and the blocks that load, add and remove tools in the course of a conversation."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from app.protocols.anthropic.client_tools import CLIENT_TOOLS
from app.protocols.common.wire import Body, Items, JsonObject, described, hosted_refusal, required, unavailable_tool
from engine import Chat, InvalidRequest, Tool


class ToolDefinition(Body):
    refused = dict.fromkeys(("parameters", "function"), "give the tool a name and an input_schema")

    type: str = Field("custom", max_length=64, description="Or a version of bash, text_editor, memory or tool_search.")
    name: str | None = None
    description: str = ""
    input_schema: JsonObject | None = None
    input_examples: Items[JsonObject] = []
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
        self._searches: list[str] = []
        for index, definition in enumerate(definitions):
            if definition.name in self._tools:
                raise InvalidRequest(f"tools[{index}]: two tools are named {definition.name!r}. Rename one.", "tools")
            self._define(definition, f"tools[{index}]")
        # Anthropic's own search would have found the deferred tools, so in its place they are all shown.
        self._deferred = {tool.name for tool in definitions if tool.defer_loading and not self._searches}
        self._removed: set[str] = set()

    def load(self, name: str | None) -> None:
        """It goes last, so that the prompt before it stays in the cache."""
        if name in self._deferred and name in self._tools:
            self._tools[name] = self._tools.pop(name)
        self._deferred.discard(name)

    def change(self, change: ToolChange, adding: bool, where: str) -> None:
        if change.definition:
            name = self._define(change.definition, f"{where}.definition")
        elif (name := required(change.name, f"{where}.name")) not in self._tools and name not in self._searches:
            raise InvalidRequest(f"{where} names {name[:128]!r}, which is not in tools. Declare it there.", where)
        self.load(name)
        (self._removed.discard if adding else self._removed.add)(name)

    def offered(self, chat: Chat, choice: ToolUseChoice) -> Chat:
        chosen = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
        self.load(chosen)
        hidden = self._deferred | self._removed
        tools = tuple(tool for name, tool in self._tools.items() if name not in hidden)
        if chosen in self._searches or (choice.type == "any" and self._searches and not tools):
            raise hosted_refusal(chosen or self._searches[0])
        return replace(
            chat,
            tools=tools,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=chosen,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
        )

    def _define(self, definition: ToolDefinition, where: str) -> str:
        if definition.type.startswith("tool_search"):
            self._searches.append(name := definition.name or definition.type)
            return name
        if definition.type == "custom":
            name = required(definition.name, f"{where}.name")
            tool = Tool(name, definition.description, required(definition.input_schema, f"{where}.input_schema"))
        elif definition.type in CLIENT_TOOLS:
            tool = CLIENT_TOOLS[definition.type]
            name = definition.name or tool.name
        else:
            raise unavailable_tool(definition.type, where)
        description = described(tool.description, "Examples of arguments", definition.input_examples)
        self._tools[name] = Tool(name, description, tool.parameters, definition.strict)
        return name
