"""Tool declarations and `tool_choice`. Chat nests their fields under their type; the Responses API does not.

To the model every tool is a function. A Toolbox remembers what each was, so that its calls go back in their own form.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic import Field

from app.protocols.common.client_tools import CLIENT_TOOLS
from app.protocols.common.wire import Body, Items, JsonObject, described, hosted_refusal, required, unavailable_tool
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
    output_schema: JsonObject | None = Field(None, description="Of the result. The model is shown it.")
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
            fields, where = nested or self, f"{where}.{self.type}" if nested else where
            name = required(fields.name, f"{where}.name")
            if self.type == "custom":
                return fields.custom_tool(name, where)
            description = described(fields.description, "Schema of the result", fields.output_schema or fields.response)
            return Tool(name, description, fields.parameters, fields.strict or self.strict)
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


@dataclass(frozen=True)
class Offer:
    tool: Tool
    type: str
    name: str
    namespace: str | None = None
    deferred: bool = False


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


class Toolbox:
    def __init__(self, tools: Iterable[FunctionTool], where: str = "tools", optional_search: bool = False) -> None:
        """With `optional_search`, a web search beside other tools is left out: Codex offers one in every request."""
        self._optional_search = optional_search
        self._hosted: list[str] = []
        self._offers: dict[str, Offer] = {}
        self._offered: set[str] = set()
        for offer in self._read(tools, where):
            if self._offers.setdefault(offer.tool.name, offer) is not offer:
                raise InvalidRequest(f"{where}: two tools are named {offer.tool.name[:128]!r}. Rename one.", "tools")

    def load(self, tools: Iterable[FunctionTool], where: str) -> list[str]:
        """Add tools that turn up in the conversation, and return their names. They go last, to spare the cache."""
        loaded = {offer.tool.name: replace(offer, deferred=False) for offer in self._read(tools, where)}
        self._offers = {
            name: old for name, old in self._offers.items() if not (old.deferred and name in loaded)
        } | loaded
        return list(loaded)

    def __getitem__(self, name: str) -> Offer:
        """A model may call a tool that it was not offered. No grammar shaped that call, so it is a function's."""
        offer = self._offers.get(name) or Offer(Tool(name), "function", name)
        return offer if name in self._offered else replace(offer, type="function")

    @property
    def notices(self) -> list[str]:
        """A hosted tool search is no loss, since the tools that it would find are shown."""
        searches = dict.fromkeys(type for type in self._hosted if type != "tool_search")
        return [f"The tool {type} was left out, since the server does not provide it." for type in searches]

    def offered(self, chat: Chat, choice: Literal["auto", "none", "required", "any"] | ToolChoice = "auto") -> Chat:
        if isinstance(choice, str):
            return self._with(chat, self._shown(), "required" if choice == "any" else choice)
        if choice.type != "allowed_tools":
            name = self._chosen(choice)
            return replace(self._with(chat, self._shown(name), "required"), required_tool=name)
        allowed = choice.allowed_tools or choice
        groups = {tool.name for tool in allowed.tools if tool.type == "namespace" and not tool.tools}
        names = {
            self._declared(name) for name in Toolbox(allowed.tools, "tool_choice.tools", self._optional_search)._offers
        }
        if not names <= self._offers.keys():
            raise InvalidRequest("tool_choice allows a tool that is not in tools. Declare it there.", "tool_choice")
        offers = [offer for name, offer in self._offers.items() if name in names or offer.namespace in groups]
        return self._with(chat, offers, allowed.mode)

    def _with(self, chat: Chat, offers: list[Offer], mode: Literal["auto", "none", "required"]) -> Chat:
        if mode == "required" and self._hosted and not offers:
            raise hosted_refusal(self._hosted[0])
        if self.notices and not self._offers:
            raise unavailable_tool(self._hosted[0], "tools")
        self._offered = {offer.tool.name for offer in offers}
        return replace(chat, tools=tuple(offer.tool for offer in offers), tool_choice=mode)

    def _shown(self, chosen: str | None = None) -> list[Offer]:
        """Without a search, nothing could ever load a deferred tool."""
        hiding = any(offer.type == "tool_search" for offer in self._offers.values())
        return [offer for name, offer in self._offers.items() if not (hiding and offer.deferred) or name == chosen]

    def _chosen(self, choice: ToolChoice) -> str:
        if choice.type in ("function", "custom"):
            name = required((choice.function or choice.custom or choice).name, f"tool_choice.{choice.type}.name")
            return self._declared(qualified(name, choice.namespace))
        if choice.type not in CLIENT_TOOLS or choice.type in self._hosted:
            raise hosted_refusal(choice.type)
        return choice.type

    def _declared(self, name: str) -> str:
        """A choice may leave the namespace out, where only one has that name."""
        if name in self._offers:
            return name
        matches = [full for full, offer in self._offers.items() if offer.name == name]
        return matches[0] if len(matches) == 1 else name

    def _read(self, tools: Iterable[FunctionTool], where: str) -> Iterator[Offer]:
        for index, entry in enumerate(tools):
            place = f"{where}[{index}]"
            namespace = required(entry.name, f"{place}.name") if entry.type == "namespace" else None
            for at, member in enumerate([entry] if namespace is None else entry.tools):
                tool = member.tool(place if namespace is None else f"{place}.tools[{at}]")
                if tool is None and member.type != "tool_search" and not self._optional_search:
                    raise unavailable_tool(member.type, place)
                if tool is None:
                    self._hosted.append(member.type)
                    continue
                # The model's format has no groups, so the first tool of one carries its description.
                about = (
                    f"\nAbout {namespace}: {entry.description}" if namespace and entry.description and not at else ""
                )
                named = replace(tool, name=qualified(tool.name, namespace), description=tool.description + about)
                yield Offer(named, member.type, tool.name, namespace, member.defer_loading)


class ToolOptions(Body):
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def with_tools(self, chat: Chat) -> Chat:
        return self.toolbox.offered(replace(chat, parallel_tool_calls=self.parallel_tool_calls), self.tool_choice)
