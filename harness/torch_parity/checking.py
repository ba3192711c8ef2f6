"""The one way from a folder or arrays to a result. The command, pytest and Python all take it."""

import os
from collections.abc import Callable
from dataclasses import replace

from .errors import CaseError
from .examining import examine
from .folders.find import Folder
from .formats.stored import Stored
from .models.build import build_case, load_case
from .models.model import Case
from .numerics.host import named_failures
from .options import Options
from .results.cases import Result
from .settings.stated import Stated

AMBIGUOUS_ORDER = (
    "the order of the two dense layers is ambiguous, so the one with the {} number was taken for linear1; "
    "[names] can state it"
)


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
