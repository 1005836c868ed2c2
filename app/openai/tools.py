"""Tool declarations and `tool_choice`. Chat nests their fields under `function`; the Responses API does not."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from app.wire import Body, Items, JsonObject, required
from engine import Chat, InvalidRequest, Tool


class Function(Body):
    name: str | None = None
    description: str = ""
    parameters: JsonObject = Field(default_factory=dict, description="A JSON schema.")
    strict: bool = Field(False, description="A grammar makes the arguments fit `parameters`.")


class FunctionTool(Function):
    type: Literal["function"] = "function"
    function: Function | None = None

    def translate(self, where: str) -> Tool:
        function = self.function or self
        name = required(function.name, f"{where}.function.name" if self.function else f"{where}.name")
        return Tool(name, function.description, function.parameters, function.strict or self.strict)


def translate_tools(tools: list[FunctionTool]) -> tuple[Tool, ...]:
    return tuple(tool.translate(f"tools[{index}]") for index, tool in enumerate(tools))


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionTool] = []


class ToolChoice(AllowedTools):
    """One function by name, or a subset of the tools."""

    type: Literal["function", "allowed_tools"] = "function"
    name: str | None = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ToolOptions(Body):
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required", "any"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def with_tools(self, chat: Chat) -> Chat:
        chat = replace(chat, tools=translate_tools(self.tools), parallel_tool_calls=self.parallel_tool_calls)
        choice = self.tool_choice
        if isinstance(choice, str):
            return replace(chat, tool_choice="required" if choice == "any" else choice)
        if choice.type == "function":
            name = required((choice.function or choice).name, "tool_choice.function.name")
            return replace(chat, tool_choice="required", required_tool=name)
        allowed = choice.allowed_tools or choice
        names = {tool.translate(f"tool_choice.tools[{index}]").name for index, tool in enumerate(allowed.tools)}
        if not names <= {tool.name for tool in chat.tools}:
            raise InvalidRequest("tool_choice allows a tool that is not in tools. Declare it there.", "tool_choice")
        return replace(chat, tools=tuple(tool for tool in chat.tools if tool.name in names), tool_choice=allowed.mode)
