"""Diagnoses a sweep's failure. In a tiny case many faults look alike, so causes come from larger failing examples."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..checking import check_folder
from ..options import Options
from ..results.cases import Result, describe_case
from ..settings.stated import override, state
from .attempt import Attempt, case_folder

MORE_EXAMPLES, ENOUGH_FAILURES = 40, 5


def _diagnosed(one: Attempt) -> Result:
    return check_folder(case_folder(one.folder, one.settings), Options())


def _is_broken(one: Attempt) -> bool:
    return one.result is not None and bool(one.result.error)


def _clarity(one: Attempt) -> tuple[bool, int, int]:
    """Ordinary values, every size above 2, and no larger than that needs."""
    sizes = [size for size in one.choice.values() if type(size) is int]
    return one.settings.get("values") != "large", sum(size > 2 for size in sizes), -sum(sizes)


def explained(smallest: Attempt, first: Attempt, more: Iterator[Attempt]) -> Result | None:
    """The smallest case's result, with the causes that the two clearest failures share."""
    if _is_broken(smallest):
        return smallest.result
    # A subject that has begun to crash or hang is not run further.
    later = itertools.takewhile(lambda one: not _is_broken(one), itertools.islice(more, MORE_EXAMPLES))
    failures = [first, *itertools.islice((one for one in later if one.failed), ENOUGH_FAILURES)]
    witnesses = sorted((one for one in failures if not _is_broken(one)), key=_clarity, reverse=True)[:2]
    result = _diagnosed(smallest)
    if not witnesses:
        return result
    larger = _diagnosed(witnesses[0])
    explanations = list(larger.explanations)
    if explanations and len(witnesses) > 1:
        shared = {one.causes: one.settings for one in _diagnosed(witnesses[1]).explanations}
        explanations = [
            one if one.settings == shared[one.causes] else replace(one, settings={})  # they depend on the shape
            for one in explanations
            if one.causes in shared
        ]
    where = f"another failing example ({describe_case(larger)})"
    own = {one.causes: one for one in result.explanations}
    worded = []
    for one in explanations:
        if one.causes not in own:
            one = replace(one, remark=f"That was found on {where}.")
        # A setting is offered only if the smallest case, which is the one that is saved, passes with it.
        worded.append(one if not one.settings or _passes(smallest, one.settings) else replace(one, settings={}))
    patterns = dict.fromkeys([result.diagnosis.pattern, larger.diagnosis.pattern])
    passes_with = larger.diagnosis.passes_with
    diagnosis = replace(
        larger.diagnosis,
        explanations=tuple(worded),
        pattern=f" In {where}: ".join(patterns),
        passes_with=passes_with if passes_with and _passes(smallest, passes_with) else {},
    )
    return replace(result, diagnosis=diagnosis)


def _passes(one: Attempt, settings: Mapping[str, Any]) -> bool:
    folder = case_folder(one.folder, one.settings)
    stated = override(folder.stated, state(settings, "the advice"))
    return bool(check_folder(folder._replace(stated=stated), Options(diagnose=False)))
