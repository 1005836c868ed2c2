"""llguidance holds a schema's numbers as floats, and reads long ones with a small error."""

import decimal
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from engine.structured_output.json_schemas import Schema

LARGEST = 2**63 - 1024
"""llguidance reads a bound as a float, and counts in 64 bits."""
_EXACT = 2**53
_EXACT_POWER = 22  # The largest power of ten that a float holds exactly.
_DIGITS = 15
_NUDGE = 1e-9
_SIDES = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def inexact_constant(node: Schema) -> float | None:
    """The first number in an enum or a const that llguidance would change."""
    return next((number for number in _numbers([node.get("enum"), node.get("const")]) if not _is_exact(number)), None)


def narrow_bounds(node: Schema) -> None:
    """Move the bounds inward, to numbers that llguidance enforces exactly."""
    _close_far_range(node)
    _round_inward(node)
    _nudge_exclusive(node)


def is_small_divisor(value: object) -> bool:
    """llguidance finds the remainder for multipleOf in 32 bits."""
    if not _is_number(value):
        return False
    number = Decimal(repr(value)).normalize()
    places = max(0, -int(number.as_tuple().exponent))
    scaled = abs(number.scaleb(places))
    return scaled == 1 or (0 < scaled <= 10**8 and places <= 8)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _numbers(value: Any) -> Iterator[float]:
    if _is_number(value):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)


def _is_exact(number: float) -> bool:
    if abs(number) <= _EXACT and number % 1 == 0:
        return True
    written = Decimal(repr(number))
    power = int(written.normalize().as_tuple().exponent)
    if abs(power) > _EXACT_POWER or abs(written.scaleb(-power)) > _EXACT:
        return False
    return power < 0 or float(written) == written


def _close_far_range(node: Schema) -> None:
    """For a range with one end, llguidance needs the next power of ten, which may not fit."""
    lows, highs = _bounds(node)
    if lows and not highs and 10**17 < max(lows) < LARGEST:
        node["maximum"] = LARGEST
    if highs and not lows and -LARGEST < min(highs) < -(10**17):
        node["minimum"] = -LARGEST


def _bounds(node: Schema) -> list[list[float]]:
    """The lower bounds, and the upper bounds."""
    return [[node[key] for key in keys if _is_number(node.get(key))] for keys in _SIDES]


def _round_inward(node: Schema) -> None:
    context, rounded = decimal.Context(prec=_DIGITS), False
    steps = (context.next_plus, max), (context.next_minus, min)
    for (inclusive, exclusive), (step, tighter) in zip(_SIDES, steps, strict=True):
        for key in (inclusive, exclusive):
            if not _is_number(node.get(key)):
                continue
            if not _is_exact(node[key]) or (key == exclusive and abs(node[key]) >= _EXACT):
                inside = float(step(step(Decimal(repr(node.pop(key))))))  # The first step may be a tiny one.
                node[inclusive] = tighter([inside, *_numbers(node.get(inclusive))])
                rounded = True
    if rounded and all(_is_number(node.get(key)) for key, _ in _SIDES) and node["minimum"] > node["maximum"]:
        raise ValueError(f"a minimum and a maximum differ only past {_DIGITS - 1} digits. Widen them, or use a string.")


def _nudge_exclusive(node: Schema) -> None:
    """llguidance 1.9 lets a whole exclusive bound itself through when the other bound is less than 1 away."""
    lows, highs = _bounds(node)
    if lows and highs and max(lows) < min(highs) and math.floor(min(highs)) - math.ceil(max(lows)) == 0:
        for key, step in (("exclusiveMinimum", _NUDGE), ("exclusiveMaximum", -_NUDGE)):
            if _is_number(node.get(key)) and node[key] % 1 == 0 and abs(node[key]) < 1e6:
                node[key] = round(node[key] + step, 9)
