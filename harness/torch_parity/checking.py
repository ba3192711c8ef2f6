"""The one way from a folder or arrays to a result. The command, pytest and Python all take it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .errors import CaseError, MissingArray
from .folders.contents import read_folder
from .folders.find import Folder, unlisted_dumps
from .formats import raw
from .formats.stored import Stored
from .models.build import build_case
from .models.model import Case
from .results.cases import Result
from .settings.keys import Stated

AMBIGUOUS_ORDER = (
    "the order of the two dense layers is ambiguous, so the one with the {} number was taken for linear1; "
    "[names] can state it"
)


class Options(NamedTuple):
    diagnose: bool = True
    pictured: tuple[str, ...] = ()  # the statuses for which to gather the arrays that a report draws
    only_small: bool = False  # refuse a case that needs several threads, or much memory


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Turn what the machine can refuse into errors of the case, so that the other cases still run."""
    try:
        with np.errstate(all="ignore"):
            yield
    except OSError as error:
        raise CaseError(f"{error.filename or 'A file'} cannot be read: {error.strerror or error}.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):  # how torch runs out of memory
            raise
        raise CaseError("There is not enough memory for this case. Export a shorter or narrower one.") from None


def load_case(folder: Folder, *, every_output: bool = False, outer_first: bool = False) -> Case:
    try:
        return build_case(*read_folder(folder), every_output=every_output, outer_first=outer_first)
    except MissingArray as error:
        if dumps := unlisted_dumps(folder):
            raise CaseError(f"{error} {raw.advice(dumps)}") from None
        raise


def check_folder(folder: Folder, options: Options) -> Result:
    tokens = os.path.join(folder.path, "tokens.txt") if "tokens.txt" in folder.files else None
    return _check(folder.title or folder.path, lambda other: load_case(folder, outer_first=other), options, tokens)


def check_arrays(read: Callable[[], list[Stored]], stated: Stated, options: Options) -> Result:
    return _check("arrays", lambda other: build_case(read(), stated, outer_first=other), options, None)


def _check(path: str, load: Callable[[bool], Case], options: Options, tokens: str | None) -> Result:
    """`load(True)` reads the two dense layers in their other order."""
    try:
        with named_failures():
            case = load(False)
            if options.only_small and not case.is_small:
                raise CaseError("The case is not small.")
            from .examining import examine

            result = examine(path, case, options, tokens)
            if not case.either_dense_order:
                return result
            order = "lower"
            if result.status == "fail":
                other = examine(path, load(True), options, tokens)
                if other.status != "fail" or (other.explanations and not result.explanations):
                    result, order = other, "higher"
            return replace(result, notes=(*result.notes, AMBIGUOUS_ORDER.format(order)))
    except CaseError as error:
        return Result(path, "error", str(error))
