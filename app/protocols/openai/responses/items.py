"""The items of a Responses conversation, as messages for the model."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import Field

from app.protocols.common.foreign_fields import IN_A_MESSAGE
from app.protocols.common.messages import Attachments, translate_role
from app.protocols.common.tools import FunctionTool, ToolOptions, qualified
from app.protocols.common.wire import Arguments, Body, Integer, Items, JsonObject, required
from app.protocols.openai.messages import Content, ContentPart, translate_content
from engine import Message, Part, ToolCall


class ThoughtPart(Body):
    text: str


class ShellOutcome(Body):
    type: Literal["exit", "timeout"]
    exit_code: Integer = 0


class ShellOutput(Body):
    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome

    def text(self) -> str:
        end = "Timed out." if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"
        return "".join(text.rstrip("\n") + "\n" for text in (self.stdout, self.stderr, end) if text)


class InputItem(Attachments):
    """A message has `role` and `content`; a call `call_id`, `name` and `arguments`; a result `call_id` and `output`."""

    foreign = IN_A_MESSAGE

    type: Literal[
        "message",
        "reasoning",
        "item_reference",
        "additional_tools",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "shell_call",
        "shell_call_output",
        "local_shell_call",
        "local_shell_call_output",
        "apply_patch_call",
        "apply_patch_call_output",
        "tool_search_call",
        "tool_search_output",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Items[ThoughtPart] = Field([], description="A thought, if `content` does not hold it.")
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Arguments = Field(default_factory=dict)
    input: str | None = Field(None, description="A custom tool's.")
    action: JsonObject | None = Field(None, description="A shell's.")
    operation: JsonObject | None = Field(None, description="apply_patch's.")
    output: Content | Items[ShellOutput] | None = None
    status: str | None = None
    tools: Items[FunctionTool] = Field([], description="Those that were found or added.")

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def translate(self, where: str, request: ToolOptions) -> Message | None:
        """Tools that it brings are added to those of `request`."""
        loaded = request.load_tools(self.tools, f"{where}.tools") if self.tools else []
        if self.type == "additional_tools":
            return None
        if self.type == "tool_search_output":
            found = f"These tools can now be called: {', '.join(loaded)}." if loaded else "No tools were found."
            return Message("tool", found, tool_call_id=self.call_id)
        if self.type.endswith("_output"):
            call_id = self.call_id or (self.id if self.type == "local_shell_call_output" else None)
            name = self.name and qualified(self.name, self.namespace)
            return Message("tool", self._output(f"{where}.output"), tool_call_id=call_id, name=name)
        if self.type.endswith("_call"):
            return Message("assistant", tool_calls=(self._call(where),))
        if self.type == "reasoning":
            parts = self.content or self.summary
            thought = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
            return Message("assistant", reasoning=thought)
        content = translate_content(required(self.content, f"{where}.content"), f"{where}.content")
        return Message(
            translate_role(required(self.role, f"{where}.role")), self.around(content, f"{where}."), name=self.name
        )

    def _call(self, where: str) -> ToolCall:
        name, arguments = self.type.removesuffix("_call"), self.arguments
        if name in ("function", "custom_tool"):
            name = qualified(required(self.name, f"{where}.name"), self.namespace)
        if self.type == "custom_tool_call":
            arguments = {"input": required(self.input, f"{where}.input")}
        elif self.type == "apply_patch_call":
            arguments = required(self.operation, f"{where}.operation")
        elif self.type.endswith("shell_call"):
            action = required(self.action, f"{where}.action")
            arguments = {key: value for key, value in action.items() if value and key != "type"}
        return ToolCall.parse(name, arguments, self.call_id or "")

    def _output(self, where: str) -> Iterator[Part]:
        if patched := self.type == "apply_patch_call_output":
            yield f"Status: {self.status or 'completed'}."
        output = (self.output or "") if patched else required(self.output, where)
        if isinstance(output, str):
            yield output
            return
        for index, part in enumerate(output):
            if isinstance(part, ShellOutput):
                yield part.text()
            elif isinstance(part, ContentPart):
                yield part.translate(f"{where}[{index}]")


def joined(items: Iterable[Message]) -> Iterator[Message]:
    """A thought, text and calls are separate items here, and one assistant message to the model."""
    for (role, _), group in itertools.groupby(items, lambda item: (item.role, item.name)):
        run = list(group)
        yield from [Message.joined(run)] if role == "assistant" else run
