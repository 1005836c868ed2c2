"""Tool declarations, and the blocks that load, add and remove tools in the course of a conversation."""

from typing import Literal

from pydantic import Field

from app.protocols.anthropic.client_tools import CLIENT_TOOLS
from app.protocols.common.tool_catalog import Entry, ToolCatalog, described, hosted_refusal, unavailable_tool
from app.protocols.common.wire import Body, Items, JsonObject, required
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

    @property
    def is_search(self) -> bool:
        return self.type.startswith("tool_search")

    def add_to(self, catalog: ToolCatalog, where: str, deferred: bool = False) -> str:
        """Returns the tool's name."""
        if self.is_search:
            name = self.name or self.type
            catalog.hosted.append(name)
            return name
        if self.type == "custom":
            name = required(self.name, f"{where}.name")
            tool = Tool(name, self.description, required(self.input_schema, f"{where}.input_schema"))
        elif self.type in CLIENT_TOOLS:
            tool = CLIENT_TOOLS[self.type]
            name = self.name or tool.name
        else:
            raise unavailable_tool(self.type, where)
        description = described(tool.description, "Examples of arguments", self.input_examples)
        catalog.add(Entry(Tool(name, description, tool.parameters, self.strict), name, deferred=deferred))
        return name


def catalog_of(definitions: list[ToolDefinition]) -> ToolCatalog:
    catalog = ToolCatalog()
    # Anthropic's own search would have found the deferred tools, so in its place they are all shown.
    has_search = any(definition.is_search for definition in definitions)
    for index, definition in enumerate(definitions):
        catalog.check_unused(definition.name, f"tools[{index}]")
        deferred = definition.defer_loading and bool(definition.name) and not has_search
        definition.add_to(catalog, f"tools[{index}]", deferred)
    return catalog


class ToolChange(Body):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ToolDefinition | None = None

    def apply(self, catalog: ToolCatalog, adding: bool, where: str) -> None:
        if self.definition:
            name = self.definition.add_to(catalog, f"{where}.definition")
        else:
            name = required(self.name, f"{where}.name")
        if name not in catalog.entries and name not in catalog.hosted:
            raise InvalidRequest(f"{where} names {name[:128]!r}, which is not in tools. Declare it there.", where)
        catalog.load(name)
        if adding:
            catalog.removed.discard(name)
        else:
            catalog.removed.add(name)


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def apply(self, catalog: ToolCatalog, chat: Chat) -> Chat:
        """The chat with the tools that are on offer at its end."""
        if self.type != "tool":
            return catalog.offer(chat, catalog.visible(), "required" if self.type == "any" else self.type)
        forced = required(self.name, "tool_choice.name")
        if forced in catalog.hosted:
            raise hosted_refusal(forced)
        catalog.load(forced)
        return catalog.offer(chat, catalog.visible(), "required", forced)
