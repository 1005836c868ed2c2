"""Shows a JSON schema in a chat, and finds the JSON that a continued message has begun."""

import re
from dataclasses import replace

from engine.request import Chat, Message
from engine.structured_output.json_schemas import field, subschemas

_STRING_OR_SPACE = re.compile(r'("(?:\\.?|[^"\\])*+"?)|([}\]])[ \t\r\n]+|[ \t\r\n]+')


def has_prose(schema: object) -> bool:
    """Whether it tells the model something that a grammar cannot. pydantic's own titles only repeat the names."""
    nodes = [node for _, node in subschemas(schema)]
    options = [option for node in nodes for key in ("oneOf", "anyOf") for option in field(node, key, list)]
    labeled = any(isinstance(option, dict) and option.keys() >= {"const", "title"} for option in options)
    return labeled or any(node.get("description") or node.get("examples") for node in nodes)


def with_schema(chat: Chat, schema: str) -> Chat:
    """Append the schema to the last user message, since some templates take no system message."""
    text, messages = f"Answer with JSON that matches this schema:\n{schema}", list(chat.messages)
    questions = [at for at, message in enumerate(messages) if message.role == "user"]
    if not questions:
        messages.insert(len(messages) - chat.continue_final_message, Message("user", text))
        return replace(chat, messages=messages)
    question = messages[questions[-1]]
    content = f"{question.content}\n\n{text}" if isinstance(question.content, str) else (*question.parts, f"\n\n{text}")
    messages[questions[-1]] = replace(question, content=content)
    return replace(chat, messages=messages)


def begun_json(chat: Chat) -> str:
    """The object or array that a continued message has opened, with no more whitespace than a guide allows."""
    if not (chat.continue_final_message and chat.messages):
        return ""
    text = "".join(part for part in chat.messages[-1].parts if isinstance(part, str)).lstrip()
    if not text.startswith(("{", "[")):
        return ""
    return _STRING_OR_SPACE.sub(lambda found: found[1] or found[2] or " ", text)
