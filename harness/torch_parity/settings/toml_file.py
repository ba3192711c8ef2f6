"""Reads and writes `parity.toml`."""

import functools
import json
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from ..errors import CaseError
from ..formats.files import read_text
from .stated import Stated, Statement, state

FILE_NAME = "parity.toml"
_parse = functools.lru_cache(maxsize=256)(tomllib.loads)


def read_settings(folder: str) -> Stated:
    """The settings in a folder's file, with the paths under `include` made to start at that folder."""
    path = os.path.join(folder, FILE_NAME)
    text = read_text(path)
    try:
        stated = state(_parse(text), path)
    except (ValueError, RecursionError) as error:
        raise CaseError(
            f"{path} is not valid TOML: {error}.{_quote_line(text, str(error))} "
            'Write true and false in lower case, words in "quotes", numbers like 1e-5, and / in paths.'
        ) from None
    if "include" in stated:
        stated["include"] = Statement(tuple(os.path.join(folder, item) for item in stated["include"].value), path)
    return stated


def _quote_line(text: str, message: str) -> str:
    where = re.search(r"at line (\d+)", message)
    lines = text.split("\n")
    if not where or int(where[1]) > len(lines):
        return ""
    escaped = lines[int(where[1]) - 1].strip(" \r")[:80].encode("ascii", "backslashreplace").decode()
    return f" The line is `{escaped}`."  # a pasted no-break space or curly quote shows as its code


def toml_line(key: str, value: Any) -> str:
    # JSON spells flags, finite numbers, strings and lists as TOML does.
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"


def toml_text(settings: Mapping[str, Any]) -> str:
    """Tables come last, as TOML needs."""
    tables = {name: table for name, table in settings.items() if isinstance(table, Mapping)}
    text = "".join(toml_line(key, value) + "\n" for key, value in settings.items() if key not in tables)
    return text + "".join(f"\n[{name}]\n{toml_text(table)}" for name, table in tables.items() if table)
