"""Tools that the client runs and declares only by type. Our model needs their descriptions and schemas."""

from collections.abc import Mapping
from typing import Any

from engine import Tool


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _file_tool(name: str, description: str, commands: list[str], required: list[str], **more: Any) -> Tool:
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        "path": _text("The file, or a folder to view."),
        "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: first and last line."},
        "file_text": _text("For create: the whole content."),
        "old_str": _text("For str_replace: text that occurs exactly once."),
        "new_str": _text("For str_replace: the text to put in its place."),
        "insert_line": {"type": "integer", "description": "For insert: the line to insert after; 0 is the top."},
        "insert_text": _text("For insert: the text."),
    }
    return Tool(name, description, {"type": "object", "properties": properties | more, "required": required})


_BASH = Tool(
    "bash",
    "Run a command in a shell that lasts from call to call, and get its output.",
    {
        "type": "object",
        "properties": {
            "command": _text("Needed, unless restart is true."),
            "restart": {"type": "boolean", "description": "Start a fresh shell."},
        },
    },
)
_EDITS = "View, create and edit text files."
_EDITOR = _file_tool("str_replace_based_edit_tool", _EDITS, [], ["command", "path"])
_OLDER_EDITOR = _file_tool("str_replace_editor", _EDITS, ["undo_edit"], ["command", "path"])
_MEMORY = _file_tool(
    "memory",
    "Notes that outlast this conversation, as files under /memories. View that folder before you start on a task.",
    ["delete", "rename"],
    ["command"],
    old_path=_text("For rename, in place of path."),
    new_path=_text("For rename."),
)
CLIENT_TOOLS: Mapping[str, Tool] = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _OLDER_EDITOR,
    "text_editor_20250124": _OLDER_EDITOR,
    "text_editor_20250429": _EDITOR,
    "text_editor_20250728": _EDITOR,
    "memory_20250818": _MEMORY,
}
