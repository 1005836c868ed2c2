"""Pairs tool results with their calls. The prompt has no ids, so only a result's place says which call it answers."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from engine.errors import InvalidRequest
from engine.request import Message, ToolCall

_MISSING = Message("tool", "No result was given.")


def in_call_order(calls: Sequence[ToolCall], results: Sequence[Message]) -> list[Message]:
    """One result for each call up to the last that has any, named after its tool. Those of other tools follow."""
    answers = _Answers(calls)
    unplaced = [result for result in results if not answers.add_by_id(result)]
    unplaced = [result for result in unplaced if not answers.add_by_name(result)]
    for result in unplaced:
        if not (result.name or answers.add_by_order(result)):
            raise InvalidRequest(
                "A tool message matches none of the tool calls before it. Give it the tool_call_id of one of them.",
                "messages",
            )
    answered = calls[: max(answers.by_call, default=-1) + 1]
    ordered = [
        replace(Message.joined(answers.by_call.get(at, [_MISSING])), name=call.name, tool_call_id=call.id or None)
        for at, call in enumerate(answered)
    ]
    return ordered + [result for result in unplaced if result.name]


class _Answers:
    """Each method says whether the result found a call."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self.by_call: dict[int, list[Message]] = {}
        self._calls = calls
        self._with_id = _places(call.id for call in calls)
        self._with_name = _places(call.name for call in calls)
        self._all = deque(range(len(calls)))

    def add_by_id(self, result: Message) -> bool:
        """An id that several calls share tells nothing."""
        places = self._with_id.get(result.tool_call_id) if result.tool_call_id else None
        return places is not None and len(places) == 1 and self._add(result, places)

    def add_by_name(self, result: Message) -> bool:
        places = self._with_name.get(result.name) if result.name else None
        return places is not None and self._add(result, places)

    def add_by_order(self, result: Message) -> bool:
        if result.tool_call_id and not self._with_id.keys() & {result.tool_call_id, ""}:
            return False
        places = self._with_id.get(result.tool_call_id, self._all) if result.tool_call_id else self._all
        return len(self.by_call) < len(self._calls) and self._add(result, places)

    def _add(self, result: Message, places: deque[int]) -> bool:
        """To the first of these calls that has no result, or else to the last."""
        while len(places) > 1 and places[0] in self.by_call:
            places.popleft()
        self.by_call.setdefault(places[0], []).append(result)
        return True


def _places(keys: Iterable[str]) -> dict[str, deque[int]]:
    places: dict[str, deque[int]] = defaultdict(deque)
    for at, key in enumerate(keys):
        places[key].append(at)
    return places
