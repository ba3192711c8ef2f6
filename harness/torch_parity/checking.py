"""The one way from a folder or arrays to a result. The command, pytest and Python all take it."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .errors import CaseError
from .examining import examine
from .folders.find import Folder
from .formats.stored import Stored
from .models.build import build_case, load_case
from .models.conversion import BadConversion
from .models.model import Case
from .numerics.host import named_failures
from .options import Options
from .results.cases import Result
from .settings.stated import Stated, override, state, stated_value

AMBIGUOUS_ORDER = (
    "the order of the two dense layers is ambiguous, so the one with the {} number was taken for linear1; "
    "[names] can state it"
)


def check_folder(folder: Folder, options: Options) -> Result:
    def load(other_order: bool, advice: Mapping[str, Any]) -> Case:
        return load_case(
            folder._replace(stated=_with(folder.stated, advice)), outer_first=other_order, to_judge=not advice
        )

    tokens = os.path.join(folder.path, "tokens.txt") if "tokens.txt" in folder.files else None
    return _as_stated(_check(folder.title or folder.path, load, options, tokens), folder.stated)


def check_arrays(read: Callable[[], list[Stored]], stated: Stated, options: Options) -> Result:
    def load(other_order: bool, advice: Mapping[str, Any]) -> Case:
        return build_case(read(), _with(stated, advice), outer_first=other_order)

    return _as_stated(_check("arrays", load, options, None), stated)


def _as_stated(result: Result, stated: Stated) -> Result:
    """A known failure must fail. It excuses neither an error nor an inconclusive case."""
    if not (reason := stated_value(stated, "known_failure")):
        return result
    if result.status == "pass":
        message = f'It passes, but {stated["known_failure"].source} has known_failure = "{reason}". Delete that.'
        return replace(result, status="fail", error=message)
    return replace(result, known_failure=reason) if result.status == "fail" else result


def _with(stated: Stated, advice: Mapping[str, Any]) -> Stated:
    return override(stated, state(advice, "the advice"))


def _check(path: str, load: Callable[[bool, Mapping[str, Any]], Case], options: Options, tokens: str | None) -> Result:
    """`load` can read the two dense layers in their other order, and add settings that a diagnosis tries."""
    try:
        with named_failures():
            case = load(False, {})
            if options.only_small and not case.is_small:
                raise CaseError("The case is not small.")

            def examined(other_order: bool, asked: Options) -> Result:
                ordered = load(True, {}) if other_order else case
                return examine(path, ordered, asked, tokens, functools.partial(load, other_order))

            if not case.either_dense_order:
                return examined(False, options)
            other_order, result = _in_better_order(examined, options)
            return replace(result, notes=(*result.notes, AMBIGUOUS_ORDER.format("higher" if other_order else "lower")))
    except BadConversion as fault:
        return Result(path, "fail", str(fault))
    except CaseError as error:
        return Result(path, "error", str(error))


def _in_better_order(examined: Callable[[bool, Options], Result], options: Options) -> tuple[bool, Result]:
    """The order that does not fail, or else one whose failure has a cause. A search in the wrong order takes long."""
    results = {}
    for other_order in False, True:
        results[other_order] = examined(other_order, options._replace(diagnose=False))
        if results[other_order].status != "fail":
            return other_order, results[other_order]
    errors = {order: sum(one.relative_rms_error for one in result.outputs) for order, result in results.items()}
    for other_order in (True, False) if errors[True] < errors[False] else (False, True):
        if options.diagnose:
            results[other_order] = examined(other_order, options)
        if results[other_order].explanations:
            return other_order, results[other_order]
    return False, results[False]
