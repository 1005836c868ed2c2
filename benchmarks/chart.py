"""Draws a run's speeds beside llama.cpp's, as SVG."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

_PEER = ": llama.cpp"
_LEFT, _BARS, _ROW, _TOP = 190, 430, 46, 58
_OURS, _THEIRS = "#1a66d2", "#9aa3ad"


def chart(speeds: Mapping[str, float], title: str) -> str | None:
    """From figures in tokens a second, by name. Each pair has a scale of its own. None if there is no pair."""
    pairs = {name: (speed, speeds[name + _PEER]) for name, speed in speeds.items() if name + _PEER in speeds}
    if not pairs:
        return None
    width, height = _LEFT + _BARS + 70, _TOP + _ROW * len(pairs)
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>', _text(12, 22, title)]
    for n, (name, color) in enumerate((("gemma-server", _OURS), ("llama.cpp", _THEIRS))):
        parts += [_bar(_LEFT + 130 * n, 32, 14, color), _text(_LEFT + 130 * n + 20, 44, name)]
    for row, (name, pair) in enumerate(pairs.items()):
        top = _TOP + _ROW * row
        parts.append(_text(12, top + 21, name))
        for n, (speed, color) in enumerate(zip(pair, (_OURS, _THEIRS), strict=True)):
            length, y = round(_BARS * speed / max(pair)), top + 17 * n
            parts += [
                _bar(_LEFT, y, length, color),
                _text(_LEFT + length + 6, y + 12, f"{speed:.3g}" if speed < 100 else f"{speed:,.0f}"),
            ]
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def _bar(x: int, y: int, length: int, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="14" fill="{color}"/>'


def _text(x: int, y: int, text: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(text)}</text>'
