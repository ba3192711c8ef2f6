"""Settings as users state them, each with its source."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import CaseError, did_you_mean
from .keys import KEYS

TABLES = ("names", "raw", "arguments")
# The key of the Python file that offers references. It is no setting, so that no case folder can state it.
REFERENCES = "references file"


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
    """Key by key, the stronger statement; the entries of a table count as keys."""
    if not stronger:
        return weaker
    if "reference" in weaker.keys() & stronger.keys() and weaker["reference"].value != stronger["reference"].value:
        weaker = {key: statement for key, statement in weaker.items() if key != "arguments"}
    merged = {**weaker, **stronger}
    for table in set(TABLES) & weaker.keys() & stronger.keys():
        pairs = dict(weaker[table].value + stronger[table].value)
        merged[table] = Statement(tuple(pairs.items()), stronger[table].source)
    return merged


def with_references(stated: Stated, path: str | os.PathLike[str] | None) -> Stated:
    if not path:
        return stated
    if not os.path.isfile(path):
        raise CaseError(f"{path} is no file. It should be the Python file that defines your references.")
    return {**stated, REFERENCES: Statement(os.path.abspath(path), "--references")}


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
        if not dot or table not in TABLES:
            values[key] = value
        elif isinstance(values.setdefault(table, {}), dict):  # if it is not, `state` says so
            values[table][entry.strip('"')] = value
    return values
