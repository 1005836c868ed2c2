"""Each message that docs/troubleshooting.md quotes is one that the server has."""

import ast
import re

from tests.support.paths import ROOT


def messages():
    """The source's strings, apart from docstrings. In an f-string, … stands for each value."""
    for path in (path for folder in ("app", "engine") for path in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_the_quoted_messages_exist():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\|(?: \d{3} \|)? (`[^|]+) \|", page, re.MULTILINE)
    quotes = [quote.strip() for cell in cells for _, quote in re.findall(r"(``?)(.+?)\1", cell)]
    assert len(quotes) > 30
    source = "\n".join(messages())
    patterns = {quote: ".*".join(re.escape(part.strip()) for part in quote.strip("…").split("…")) for quote in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source)] == []
