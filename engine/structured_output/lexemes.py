"""Writes a GBNF grammar as Lark that matches exactly the same texts.

GBNF works on characters. llguidance first cuts the text into lexemes, each as long as it can be, and never goes back: a
lexeme for `[^\\n]+` swallows the `.` that should follow it. Lexemes of one character are always right, but their masks
are slow. So each part without recursion starts as one lexeme, and is split only if it could swallow something.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from engine.structured_output.gbnf import Alternatives, Characters, Node, Repeat, Series
from engine.structured_output.grammar_trial import Budget, TooComplex

_NOT_ASCII = 128  # The lexer reads bytes, so any two such characters may begin alike.


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def write_lark(root: Node) -> str:
    writer = _Writer(_lexemes(root))
    return "\n".join([f"start: {writer.symbol(root, inside=False)}", *writer.lines])


def _lexemes(root: Node) -> set[Node]:
    """The parts that may each be one lexeme."""
    regular: dict[Node, bool] = {}
    if _is_regular(root, regular):
        return {root}
    lexemes, budget = {node for node in regular if regular[node]}, Budget()
    try:
        while greedy := _Automaton(root, lexemes, budget).greedy_lexemes():
            lexemes -= greedy
    except TooComplex:
        return {node for node in regular if isinstance(node, Characters)}
    return lexemes


def _is_regular(node: Node, known: dict[Node, bool]) -> bool:
    if node not in known:
        known[node] = False  # For a part that leads back to this one.
        verdicts = []
        for item in node.items:
            verdicts.append(_is_regular(item, known))
        known[node] = all(verdicts)
    return known[node]


@dataclass(eq=False)
class _State:
    lexeme: Node | None
    """The lexeme that this state is inside of, if any."""
    symbols: frozenset[int] = frozenset()
    """The characters that lead to `next`. If there are none, it is an epsilon transition."""
    next: list["_State"] = field(default_factory=list)


class _Automaton:
    """Matches all that the grammar does and more, since it forgets repeat counts and where a rule was called from."""

    def __init__(self, root: Node, lexemes: set[Node], budget: Budget) -> None:
        self._lexemes, self._budget = lexemes, budget
        self._rules: dict[Node, tuple[_State, _State]] = {}
        self._start, _ = self._build(root, None)

    def greedy_lexemes(self) -> set[Node]:
        """Those that, after some text, can take a character with which the next lexeme can also begin."""
        greedy, pending = set(), [frozenset([self._start])]
        seen = set(pending)
        while pending:
            near = self._reach(pending.pop(), lambda state: state.lexeme is not None)
            beyond = self._reach([state for state in near if state.lexeme is None], lambda _: True)
            openings = set().union(*(state.symbols for state in beyond))
            greedy |= {state.lexeme for state in near if state.lexeme and state.symbols & openings}
            moves = defaultdict[int, set[_State]](set)
            for state in near | beyond:
                self._budget.spend(len(state.symbols) // 8)
                for symbol in state.symbols:
                    moves[symbol].update(state.next)
            fresh = set(map(frozenset, moves.values())) - seen
            seen |= fresh
            pending += fresh
        return greedy

    def _reach(self, states: Iterable[_State], passable: Callable[[_State], bool]) -> set[_State]:
        """Where the states lead without a character."""
        reached = set(states)
        pending = list(reached)
        while pending:
            state = pending.pop()
            if passable(state) and not state.symbols:
                pending += [other for other in state.next if other not in reached]
                reached.update(state.next)
        self._budget.spend(len(reached))
        return reached

    def _build(self, node: Node, lexeme: Node | None) -> tuple[_State, _State]:
        """A part's first and last state."""
        if not lexeme and node in self._rules:
            return self._rules[node]
        self._budget.spend(4)
        start, end = _State(lexeme), _State(lexeme)
        if not lexeme and node in self._lexemes:
            self._join(start, [node], end, node)
            return start, end
        if not lexeme:
            self._rules[node] = start, end
        if isinstance(node, Characters):
            ranges = (range(min(first, _NOT_ASCII), min(last, _NOT_ASCII) + 1) for first, last in node.ranges)
            start.symbols = frozenset().union(*ranges)
        if isinstance(node, Alternatives):
            for item in node.items:
                self._join(start, [item], end, lexeme)
        else:
            self._join(start, node.items, end, lexeme)
        if isinstance(node, Repeat) and node.least == 0:
            start.next.append(end)
        if isinstance(node, Repeat) and node.most != 1:
            end.next.append(start)
        return start, end

    def _join(self, state: _State, items: list[Node], end: _State, lexeme: Node | None) -> None:
        for item in items:
            first, last = self._build(item, lexeme)
            state.next.append(first)
            state = last
        state.next.append(end)


class _Writer:
    """Gives each part a line of its own, since Lark limits how deeply brackets nest."""

    def __init__(self, lexemes: set[Node]) -> None:
        self.lines: list[str] = []
        self._lexemes = lexemes
        self._names: dict[tuple[Node, bool], str] = {}

    def symbol(self, node: Node, inside: bool) -> str:
        """`inside` says that the part lies in a lexeme. Lark spells lexemes and their parts in upper case."""
        inside = inside or node in self._lexemes
        if isinstance(node, Characters):
            return "/[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in node.ranges) + "]/"
        if inside and (text := _literal(node)) is not None:
            return lark_string(text)
        if (node, inside) not in self._names:
            name = self._names[node, inside] = f"{'T' if inside else 'r'}{len(self._names)}"
            symbols = []
            for item in node.items:
                symbols.append(self.symbol(item, inside))
            body = (" | " if isinstance(node, Alternatives) else " ").join(symbols) or '""'
            if isinstance(node, Repeat):
                body += f"{{{node.least},{node.most or ''}}}"
            self.lines.append(f"{name}: {body}")
        return self._names[node, inside]


def _literal(node: Node) -> str | None:
    """The one text that a series of single characters matches."""
    if not isinstance(node, Series):
        return None
    text = ""
    for item in node.items:
        if not isinstance(item, Characters) or len(item.ranges) > 1 or item.ranges[0][0] != item.ranges[0][1]:
            return None
        text += chr(item.ranges[0][0])
    return text
