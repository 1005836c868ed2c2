"""OpenAI's tool declarations and `tool_choice`, which Ollama takes too.

Chat nests their fields under their type; the Responses API does not.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field

from app.protocols.common.client_tools import CLIENT_TOOLS
from app.protocols.common.tool_catalog import Entry, ToolCatalog, described, hosted_refusal, unavailable_tool
from app.protocols.common.wire import Body, Items, JsonObject, required
from engine import Chat, Guide, InvalidRequest, Tool

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputGrammar(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class InputFormat(InputGrammar):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


class Function(Body):
    refused = dict.fromkeys(("input_schema", "inputSchema"), "put the schema in parameters")

    name: str | None = None
    description: str = ""
    parameters: JsonObject = Field(default_factory=dict, description="A JSON schema.")
    output_schema: JsonObject | None = Field(
        None, description="The schema of the tool's result, which the model is shown."
    )
    response: JsonObject | None = Field(None, description="The same as output_schema.")
    strict: bool = Field(False, description="A grammar makes the arguments fit `parameters`.")
    format: InputFormat | None = Field(None, description="What a custom tool's input must match.")

    def custom_tool(self, name: str, where: str) -> Tool:
        if self.format is None or self.format.type == "text":
            return Tool(name, self.description, _ONE_TEXT, strict=True)
        grammar = self.format.grammar or self.format
        definition = required(grammar.definition, f"{where}.format.definition")
        guide = Guide("regex" if grammar.syntax == "regex" else "grammar", definition, f"{where}.format")
        description = f"{self.description}\nThe input must match this {grammar.syntax} grammar:\n{definition}"
        return Tool(name, description.strip(), _ONE_TEXT, True, guide)


class Environment(Body):
    type: str = "local"
    skills: Items[JsonObject] = []


class SingleTool(Function):
    type: str = Field(
        "function",
        max_length=64,
        description="function, custom, namespace, or one that the client runs: shell, local_shell, apply_patch or "
        "tool_search. Any other is refused, but for a web_search among a response's tools, which is left out.",
    )
    function: Function | None = None
    custom: Function | None = None
    defer_loading: bool = Field(False, description="Hidden until a tool_search returns it.")
    execution: Literal["client", "server"] = "server"
    environment: Environment | None = None

    def tool(self, where: str) -> Tool | None:
        """None for a hosted search."""
        if self.type in ("function", "custom"):
            nested = self.custom if self.type == "custom" else self.function
            fields = self
            if nested:  # What it leaves out may stand beside it.
                fields = self.model_copy(update={name: value for name, value in nested if value})
                where = f"{where}.{self.type}"
            name = required(fields.name, f"{where}.name")
            if self.type == "custom":
                return fields.custom_tool(name, where)
            description = described(fields.description, "Schema of the result", fields.output_schema or fields.response)
            return Tool(name, description, fields.parameters, fields.strict)
        if self.type == "tool_search":
            search = CLIENT_TOOLS[self.type]
            stated = Tool(search.name, self.description or search.description, self.parameters or search.parameters)
            return stated if self.execution == "client" else None
        if self.type.startswith("web_search"):
            return None
        environment = self.environment or Environment()
        if self.type not in CLIENT_TOOLS:
            raise unavailable_tool(self.type, where)
        if environment.type != "local":
            raise InvalidRequest(f"{where}: the server runs no containers. Use a local environment.", "tools")
        tool = CLIENT_TOOLS[self.type]
        return replace(tool, description=described(tool.description, "Skills, to be read by path", environment.skills))


class FunctionTool(SingleTool):
    tools: Items[SingleTool] = Field([], description="A namespace's.")


def qualified(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool] = []


class ToolChoice(AllowedTools):
    """One tool by its type and name, or with the type `allowed_tools` a subset of them."""

    type: str = Field("function", max_length=64)
    name: str | None = None
    namespace: str | None = None
    function: Function | None = None
    custom: Function | None = None
    allowed_tools: AllowedTools | None = None


class ToolOptions(Body):
    skips_web_search: ClassVar[bool] = False
    """A web search beside other tools is left out with a notice, and not refused."""

    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @cached_property
    def catalog(self) -> ToolCatalog:
        return self._catalog_of(self.tools, "tools")

    @property
    def tool_notices(self) -> list[str]:
        """A hosted tool search needs none, since the tools that it would find are shown."""
        searches = dict.fromkeys(type for type in self.catalog.hosted if type != "tool_search")
        return [f"The tool {type} was left out, since the server does not provide it." for type in searches]

    def load_tools(self, tools: Iterable[FunctionTool], where: str) -> list[str]:
        """Add tools that turn up in the conversation, and return their names."""
        loaded = {entry.tool.name: entry for entry in self._entries(tools, where, self.catalog.hosted)}
        for entry in loaded.values():
            self.catalog.add(replace(entry, deferred=False))
        return list(loaded)

    def with_tools(self, chat: Chat) -> Chat:
        catalog, choice = self.catalog, self.tool_choice
        # Without a search, nothing could ever load a deferred tool.
        can_search = any(entry.type == "tool_search" for entry in catalog.entries.values())
        shown = catalog.visible() if can_search else list(catalog.entries)
        if isinstance(choice, str):
            chat = catalog.offer(chat, shown, "required" if choice == "any" else choice)
        elif choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            chat = catalog.offer(chat, self._allowed(allowed.tools), allowed.mode)
        else:
            forced = self._forced(choice)
            chat = catalog.offer(chat, [*shown, forced], "required", forced)
        if self.tool_notices and not catalog.entries:
            raise unavailable_tool(catalog.hosted[0], "tools")
        return replace(chat, parallel_tool_calls=self.parallel_tool_calls)

    def _allowed(self, tools: list[FunctionTool]) -> list[str]:
        entries = self.catalog.entries
        namespaces = {tool.name for tool in tools if tool.type == "namespace" and not tool.tools}
        names = {self._full_name(name) for name in self._catalog_of(tools, "tool_choice.tools").entries}
        if not names <= entries.keys():
            raise InvalidRequest("tool_choice allows a tool that is not in tools. Declare it there.", "tool_choice")
        return [name for name, entry in entries.items() if name in names or entry.namespace in namespaces]

    def _forced(self, choice: ToolChoice) -> str:
        if choice.type in ("function", "custom"):
            name = required((choice.function or choice.custom or choice).name, f"tool_choice.{choice.type}.name")
            return self._full_name(qualified(name, choice.namespace))
        if choice.type not in CLIENT_TOOLS or choice.type in self.catalog.hosted:
            raise hosted_refusal(choice.type)
        return choice.type

    def _full_name(self, name: str) -> str:
        """A choice may leave the namespace out, where only one tool has that name."""
        if name in self.catalog.entries:
            return name
        matches = [full for full, entry in self.catalog.entries.items() if entry.name == name]
        return matches[0] if len(matches) == 1 else name

    def _catalog_of(self, tools: Iterable[FunctionTool], where: str) -> ToolCatalog:
        catalog = ToolCatalog()
        for entry in self._entries(tools, where, catalog.hosted):
            catalog.check_unused(entry.tool.name, where)
            catalog.add(entry)
        return catalog

    def _entries(self, tools: Iterable[FunctionTool], where: str, hosted: list[str]) -> Iterator[Entry]:
        """The types of hosted searches are appended to `hosted`."""
        for index, declared in enumerate(tools):
            place = f"{where}[{index}]"
            namespace = required(declared.name, f"{place}.name") if declared.type == "namespace" else None
            for at, member in enumerate([declared] if namespace is None else declared.tools):
                tool = member.tool(place if namespace is None else f"{place}.tools[{at}]")
                if tool is None:
                    if member.type != "tool_search" and not self.skips_web_search:
                        raise unavailable_tool(member.type, place)
                    hosted.append(member.type)
                    continue
                description = tool.description
                if namespace and declared.description and at == 0:  # The model's format has no namespaces.
                    description += f"\nAbout {namespace}: {declared.description}"
                shown = replace(tool, name=qualified(tool.name, namespace), description=description)
                yield Entry(shown, tool.name, member.type, namespace, member.defer_loading)
