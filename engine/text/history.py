"""Which of a conversation's messages to leave out, so that the rest fits."""

from collections.abc import Callable, Sequence

from engine.request import Message


class Truncation:
    """A cut drops the oldest turns, and after them the oldest rounds of the last turn's tool loop.

    System messages, the last user message and the last round always stay. A cut never parts a call from its results,
    which must follow it directly.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        turns = [at for at, message in enumerate(messages) if message.role == "user"]
        self._question = turns[-1] if turns else -1
        rounds = [at for at in range(self._question + 1, len(messages)) if messages[at].tool_calls]
        self._starts = [0, *turns[1:], *rounds[1:]]
        self.most = len(self._starts) - 1
        """The largest cut."""

    def kept(self, cut: int) -> tuple[Message, ...]:
        return tuple(self._messages[at] for at in self.kept_indices(cut))

    def kept_indices(self, cut: int) -> list[int]:
        return [at for at in range(len(self._messages)) if at >= self._starts[cut] or self._stays(at)]

    def cut(self, room: int, cost: Callable[[Message], int]) -> int:
        """A cut that keeps at most `room` tokens more than the largest does. Only what may be kept is costed.

        Each new cut changes the start of the prompt, and all of it is computed again. So of the cuts that fill about
        half the room or more, the roundest number is taken, and the next requests will take the same.
        """
        least = most = self.most
        spent = 0
        while least:
            earlier = range(self._starts[least - 1], self._starts[least])
            most = least if spent < room / 2 else most
            spent += sum(cost(self._messages[at]) for at in earlier if not self._stays(at))
            if spent > room:
                return max(range(least, most + 1), key=lambda cut: cut & -cut)
            least -= 1
        return 0

    def _stays(self, at: int) -> bool:
        return at == self._question or self._messages[at].role == "system"
