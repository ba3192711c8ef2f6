"""Turns a stated value into a valid one. A parser raises `ValueError` with what the value should have been.

Numbers and flags may come as text, as they do from `--set`.
"""

import math
import os
from collections.abc import Callable
from typing import Any

Parser = Callable[[Any], Any]


def flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def number(kind: type, wanted: str, lowest: float = -math.inf, highest: float = math.inf) -> Parser:
    def parse(value: Any) -> Any:
        try:
            found = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError, OverflowError:
            found = math.nan
        if not (math.isfinite(found) and lowest <= found <= highest and kind(found) == found):
            raise ValueError(wanted)
        return kind(found)

    return parse


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in options:
            raise ValueError("one of " + ", ".join(f'"{option}"' for option in options))
        return word

    return parse


def texts(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("a list of strings")
    return tuple(map(os.fspath, items))


COUNT = number(int, "a whole number, 0 or more", 0)
SIZE = number(int, "a whole number, 1 or more", 1)
AMOUNT = number(float, "a number, 0 or more", 0)
FACTOR = number(float, "a number above 0", 1e-30)
