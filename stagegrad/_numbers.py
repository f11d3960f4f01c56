"""Checks on the numbers and sizes that users give."""

import math
import numbers
import operator
import re
from collections.abc import Iterable

LONGEST_TIME = 1e15
MOST_BYTES = 2**60
_SIZE = re.compile(r"(\d{1,20}\.?\d{0,20}) ?([kmgt])(i?)b?", re.IGNORECASE)


def to_amount(value: object, name: str, most: float = LONGEST_TIME) -> float:
    """Return a number from 0 to `most`, or raise an error that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (value >= 0 and value <= most):  # type: ignore[operator]
        raise ValueError(f"{name} must be a number from 0 to {most:.3g}, not {value}")
    return float(value)


def to_bytes(value: object, name: str) -> int:
    """Return a size, rounded up to whole bytes."""
    amount = to_amount(value, name, MOST_BYTES)
    return int(value) if isinstance(value, numbers.Integral) else math.ceil(amount)


def to_count(value: object, name: str, most: int) -> int:
    """Return a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be from 1 to {most:,}, not {value}")
    return int(value)


def parse_size(text: str, name: str = "A size") -> int:
    """Return the bytes of a size such as "80GiB" or "40 GB"."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{name} must have a unit, as in 80GiB or 40GB, not {text!r}")
    base: int = 1024 if found[3] else 1000
    return int(float(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def for_each_rank(value: object, name: str, ranks: int) -> list[tuple[object, str]]:
    """Return each rank's entry with its name, given one for all ranks or one for each."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        return [(value, name)] * ranks
    given = list(value)
    if len(given) != ranks:
        raise ValueError(f"{name} has {len(given)} entries, but there are {ranks} ranks")
    return [(entry, f"{name}[{rank}]") for rank, entry in enumerate(given)]


def to_limits(value: object, name: str, ranks: int) -> list[int] | None:
    """Return each rank's limit in whole bytes, or None if none was given."""
    if value is None:
        return None
    return [_to_limit(*entry) for entry in for_each_rank(value, name, ranks)]


def _to_limit(value: object, name: str) -> int:
    if isinstance(value, str):
        value = parse_size(value, name)
    if value is None or (isinstance(value, numbers.Real) and operator.ge(value, MOST_BYTES)):
        return MOST_BYTES
    rounded_up = to_bytes(value, name)
    return rounded_up - bool(value != rounded_up)
