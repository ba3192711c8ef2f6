"""Diagnoses a sweep's failure. In a tiny case many faults look alike, so causes come from larger failing examples."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..checking import check_folder
from ..options import Options
from ..results.cases import Result, describe_case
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
    confirmed = {one.causes for one in result.explanations}
    worded = tuple(
        one if one.causes in confirmed else replace(one, summary=f"{one.summary} That was found on {where}.")
        for one in explanations
    )
    patterns = dict.fromkeys([result.diagnosis.pattern, larger.diagnosis.pattern])
    diagnosis = replace(larger.diagnosis, explanations=worded, pattern=f" In {where}: ".join(patterns))
    return replace(result, diagnosis=diagnosis)
