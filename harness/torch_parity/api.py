"""The functions that Python programs call."""

import os
from collections.abc import Mapping
from typing import Any

from .checking import check_arrays, check_folder
from .errors import CaseError
from .folders.find import find_cases, not_ignored, only_case
from .formats.precision import Array
from .formats.stored import Stored, from_memory
from .models.build import build_case, load_case
from .options import Options
from .results.cases import Result
from .settings.stated import Stated, state, with_references
from .tools.reference import exact_outputs

Path = str | os.PathLike[str]
Source = Path | Mapping[str, Any]


def _stated(settings: Mapping[str, Any]) -> Stated:
    own = {key: value for key, value in settings.items() if key != "references"}
    return with_references(state(own, "argument"), settings.get("references"))


def _in_memory(arrays: Mapping[str, Any], stated: Stated) -> list[Stored]:
    return list(from_memory(arrays, not_ignored(stated)))


def check(source: Source, *, diagnose: bool = True, **settings: Any) -> Result:
    """Judge one case: a folder, or arrays by name. Settings are those of `parity.toml`, and override it.

    `reference` may be a torch module, its class or a function. `references` is a Python file that defines such names.

    A case that cannot be judged gives a result with the status "error". A mistake in the call raises `CaseError`.
    """
    if isinstance(source, Mapping):
        stated = _stated(settings)
        return check_arrays(lambda: _in_memory(source, stated), stated, Options(diagnose))
    first, *others = find_cases([os.fspath(source)], _stated(settings))
    if others:
        raise CaseError(f"{source} holds {len(others) + 1} cases. Name one of them, or use check_all or assert_parity.")
    return check_folder(first, Options(diagnose))


def check_all(path: Path, *, diagnose: bool = True, **settings: Any) -> list[Result]:
    """Judge every case at or below a folder. The list is never empty: a folder without cases gives an error result."""
    return [check_folder(folder, Options(diagnose)) for folder in find_cases([os.fspath(path)], _stated(settings))]


def assert_parity(source: Source, *, diagnose: bool = True, **settings: Any) -> None:
    """Raise `AssertionError` unless the arrays, or every case at or below the folder, pass."""
    __tracebackhide__ = True
    if isinstance(source, Mapping):
        results = [check(source, diagnose=diagnose, **settings)]
    else:
        results = check_all(source, diagnose=diagnose, **settings)
    if wrong := [str(result) for result in results if not result.is_as_expected]:
        raise AssertionError("\n".join(["", *wrong]))


def reference_outputs(source: Source, **settings: Any) -> dict[str, Array]:
    """torch's outputs for a case, in float64 and in the case's own layout. The case need hold no output.

    A query that sees no key has no single right answer, and gets NaN.
    """
    stated = _stated(settings)
    if isinstance(source, Mapping):
        return exact_outputs(lambda: build_case(_in_memory(source, stated), stated, every_output=True))
    return exact_outputs(lambda: load_case(only_case(os.fspath(source), stated), every_output=True))
