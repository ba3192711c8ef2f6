"""Explains a failure: by known causes if they reproduce it, and otherwise by its pattern."""

import math
from dataclasses import replace

import numpy as np

from ..models.model import Case
from ..results.cases import Diagnosis, Explanation
from ..verdict.expectation import Expectation
from ..verdict.judge import Comparison, judge
from .arithmetic import Loose, with_looser_arithmetic
from .causes.rounding import PRECISION
from .pattern import describe, wrong_along
from .printed import printed
from .probe import Probe, Trial
from .search import EQUALLY_NEAR, Search

LONG_WORK = 10e6  # from about 10 ms a run, the search uses only a part of the case
PREFIX_TOKENS = 12  # from the first wrong one on: enough to tell faults apart
SKETCH_TOKENS = 64
WORTH_SHORTENING = 0.7  # the largest share of the queries that such a part may have
FEW_VALUES = 4  # with fewer finite ones, many faults give the same output
MOST_FORMS = 3  # of one cause, in one sentence


def _first_failure(comparisons: list[Comparison]) -> Comparison | None:
    """The first failing output that has the right shape."""
    return next((one for one in comparisons if one.status == "fail" and one.z is not None), None)


def prepare_search(expectation: Expectation, comparisons: list[Comparison], *, settings_only: bool) -> Search | None:
    if (first := _first_failure(comparisons)) is None:
        return None
    case = _outputs_to_explain(expectation.case, first)
    short = _short(case, first)
    probe = Probe(short or (expectation if case is expectation.case else Expectation(case)))
    return Search(probe, case, settings_only, None if short else _sketch(case, first))


def _sketch(case: Case, first: Comparison) -> Probe | None:
    """A few tokens with the user's errors. A fault moves them much as it does in the whole sequence."""
    if case.work < LONG_WORK or first.output.role != "tokens" or case.dims.queries < 8 * SKETCH_TOKENS:
        return None
    assert first.error is not None
    sketch = case.model.sketch(case.with_outputs([first.output._replace(values=first.error)]), SKETCH_TOKENS)
    if sketch is None or not np.isfinite(first.error).all():
        return None
    (errors,) = sketch.outputs
    exact = Expectation(sketch).exact[errors.name]
    return Probe(Expectation(sketch.with_outputs([errors._replace(values=exact + errors.values)])))


def diagnose(expectation: Expectation, comparisons: list[Comparison]) -> Diagnosis:
    failed = [one for one in comparisons if one.status == "fail"]
    first = _first_failure(failed) or failed[0]
    pattern = describe(expectation.case, first, expectation.exact[first.output.name])
    as_printed, hint = printed(expectation, failed)
    if as_printed:
        return Diagnosis(explanations(expectation.case, [Trial(((PRECISION, as_printed),), 0)]), pattern)
    if (search := prepare_search(expectation, comparisons, settings_only=False)) is None:
        return Diagnosis(pattern=pattern)
    if found := search.run():
        return Diagnosis(explanations(search.whole, found), pattern, doubt=_doubt(first))
    loose = with_looser_arithmetic(search) if not math.isinf(first.score) else Loose()
    if loose.trial:
        return Diagnosis(explanations(search.whole, [loose.trial]), pattern)
    return Diagnosis(
        pattern=pattern, not_tried=", ".join(search.not_tried), hint=hint, passes_with=dict(loose.passes_with)
    )


def _doubt(comparison: Comparison) -> str:
    values = comparison.output.values
    if values is None or np.isfinite(values).sum() >= FEW_VALUES:
        return ""
    return "With so few finite values in the output, other faults can give the same one."


def _outputs_to_explain(case: Case, first: Comparison) -> Case:
    """Leave out outputs of the wrong shape, and those that only repeat the error of `y`."""
    outputs = tuple(
        output
        for output in case.outputs
        if output.values is not None
        and (first.output.is_gradient or not output.is_gradient)
        and (first.output.name, output.name) not in (("y", "logits"), ("y", "lse"))
    )
    return case if len(outputs) == len(case.outputs) else replace(case, outputs=outputs)


def _short(case: Case, first: Comparison) -> Expectation | None:
    """A part of a long case that still fails."""
    if case.work < LONG_WORK or first.output.role != "tokens":
        return None
    assert first.z is not None
    first_wrong = int(np.argmax(wrong_along(first.z, -2) > 1))
    short = case.model.shortened(case, first_wrong, PREFIX_TOKENS)
    if short is None or short.dims.queries > WORTH_SHORTENING * case.dims.queries:
        return None
    expectation = Expectation(short)
    return expectation if any(one.status == "fail" for one in judge(expectation)) else None


def explanations(case: Case, trials: list[Trial]) -> tuple[Explanation, ...]:
    by_causes: dict[frozenset[str], list[Trial]] = {}
    for trial in trials:
        by_causes.setdefault(frozenset(cause.id for cause, _ in trial.faults), []).append(trial)
    return tuple(_explanation(case, equals) for equals in by_causes.values())


def _explanation(case: Case, equals: list[Trial]) -> Explanation:
    """Of trials with the same causes, which the data cannot tell apart."""
    faults = equals[0].faults
    equals = [trial for trial in equals if trial.distance <= EQUALLY_NEAR * equals[0].distance]
    equals = equals[: MOST_FORMS if len(faults) == 1 else 1]
    forms = dict.fromkeys(", and ".join(variant.what for _, variant in trial.faults) for trial in equals)
    fix = " ".join(dict.fromkeys(f"{variant.fix or cause.fix}." for cause, variant in faults))
    causes = tuple(sorted({cause.id for cause, _ in faults}))
    settings = {key: value for _, variant in faults for key, value in variant.settings.items()}
    settings = {key: value for key, value in settings.items() if value != getattr(case.settings, key)}
    is_setting = all(variant.settings for _, variant in faults)
    changes = tuple(patch for _, variant in faults for patch in variant.patches)
    return Explanation(causes, "; or if ".join(forms), fix, settings if is_setting else {}, changes)
