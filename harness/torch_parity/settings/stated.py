"""Settings as users state them, each with its source."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import CaseError, did_you_mean
from .keys import KEYS


class Statement(NamedTuple):
    value: Any
    source: str


Stated = Mapping[str, Statement]


def state(values: Mapping[str, Any], source: str) -> dict[str, Statement]:
    """Validate settings from one source."""
    stated = {}
    for key, value in values.items():
        if key not in KEYS:
            raise CaseError(f'{source}: "{key}" is not a setting.{did_you_mean(key.lower(), KEYS)}')
        try:
            stated[key] = Statement(KEYS[key].parse(value), source)
        except ValueError as wanted:
            raise CaseError(f"{source}: {key} must be {wanted}, not {value!r}.") from None
        except CaseError as error:
            raise CaseError(f"{source}: {error}") from None
    return stated


def override(weaker: Stated, stronger: Stated) -> Stated:
    """Key by key, the stronger statement; entries of [names] and [raw] count as keys."""
    if not stronger:
        return weaker
    merged = {**weaker, **stronger}
    for table in {"names", "raw"} & weaker.keys() & stronger.keys():
        pairs = dict(weaker[table].value + stronger[table].value)
        merged[table] = Statement(tuple(pairs.items()), stronger[table].source)
    return merged


def stated_value(stated: Stated, key: str, default: Any = None) -> Any:
    return stated[key].value if key in stated else default


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` from a command line. A value is TOML if it can be, and otherwise text, so words need no quotes."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise CaseError(f'"{assignment}" states no value. Write KEY=VALUE, as in num_heads=8.')
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        table, dot, entry = key.partition(".")
        if not dot or table not in ("names", "raw"):
            values[key] = value
        elif isinstance(values.setdefault(table, {}), dict):  # if it is not, `state` says so
            values[table][entry.strip('"')] = value
    return values
