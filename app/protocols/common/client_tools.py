"""Tools that the client runs and declares only by type. Our model needs their descriptions and schemas."""

from collections.abc import Mapping
from typing import Any

from engine import Tool

_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 1}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_DIFF = (
    "To create a file, each of its lines with + before it. To update one, hunks: a line @@, then lines with a space "
    "before them as context, - to remove and + to add."
)


def _object(needed: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": needed | optional, "required": list(needed)}


_WRITE = {"type": {"enum": ["create_file", "update_file"]}, "path": _TEXT, "diff": _TEXT | {"description": _DIFF}}
_TOOLS = (
    Tool(
        "shell",
        "Run shell commands, one after another, and get their output.",
        _object({"commands": _TEXTS}, timeout_ms=_COUNT, max_output_length=_COUNT),
        strict=True,
    ),
    Tool(
        "local_shell",
        "Run a program, and get its output. The command is the program followed by its arguments.",
        _object({"command": _TEXTS}, working_directory=_TEXT, timeout_ms=_COUNT),
        strict=True,
    ),
    Tool(
        "apply_patch",
        "Create, update or delete one file.",
        {"anyOf": [_object(_WRITE), _object({"type": {"enum": ["delete_file"]}, "path": _TEXT})]},
        strict=True,
    ),
    Tool("tool_search", "Find more tools, which can then be called.", _object({"query": _TEXT})),
)
CLIENT_TOOLS: Mapping[str, Tool] = {tool.name: tool for tool in _TOOLS}
