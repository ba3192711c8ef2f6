"""Explains a failed case: where its error arises, by its traces, and why, by the causes in that stretch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..models.model import Case
from ..models.outputs import Output
from ..results.cases import Diagnosis, Explanation, OutputResult
from ..verdict.expectation import Expectation
from ..verdict.judge import Comparison, judge
from .causes.rounding import PRECISION
from .diagnose import diagnose
from .states import misplaced_state
from .traces.locating import Locator
from .traces.table import report, traces_of

Failure = tuple[Expectation, list[Comparison]]


class Retried(NamedTuple):
    """The case with further settings."""

    case: Case
    failure: Failure | None  # its first part that fails
    passes: bool


Retry = Callable[[Mapping[str, Any]], Retried | None]  # None if the case cannot be read with those settings


def explain(case: Case, failure: Failure, results: dict[str, OutputResult], retry: Retry) -> Diagnosis:
    lead, is_all = misplaced_state(case, results)
    if is_all:
        return Diagnosis(lead=lead, only_dump=True)
    diagnosis = _by_traces(case, failure) or diagnose(*failure)
    if diagnosis.traces and (looser := next(iter(diagnosis.explanations), None)) and looser.causes == (PRECISION.id,):
        diagnosis = _beside_precision(diagnosis, looser, retry)
    is_tested = failure[0].case is case and len(case.outputs) == 1 and not case.traces.arrays  # on all of it
    if diagnosis.passes_with and not is_tested and not _passes(retry, diagnosis.passes_with):
        diagnosis = replace(diagnosis, passes_with={})
    return with_tested_advice(replace(diagnosis, lead=lead), retry)


def _passes(retry: Retry, settings: Mapping[str, Any]) -> bool:
    again = retry(settings)
    return again is not None and again.passes


def match_traces(case: Case) -> Diagnosis:
    """For a case that has not failed."""
    outputs = [output for output in case.outputs if not output.is_gradient] or case.outputs
    return Diagnosis(traces=report(Locator(case.with_outputs(outputs), traces_of(case)), None))


def _target(failure: Failure) -> Output | None:
    """The output whose error the traces can lead back from."""
    wrong = [one.output for one in failure[1] if one.status == "fail" and one.z is not None]
    return next((output for output in wrong if output.role == "tokens"), None)


def _by_traces(case: Case, failure: Failure) -> Diagnosis | None:
    target, traces = _target(failure), traces_of(case)
    if target is None or not traces:
        return None
    if not case.traces.arrays:  # attention maps alone only say where; the causes use them as outputs already
        diagnosis = diagnose(*failure)
        if diagnosis.explanations or not case.is_small:
            return diagnosis
    forward = [output for output in case.outputs if not output.is_gradient]
    locator = Locator(replace(case, outputs=tuple(forward), upstream=None, patches=failure[0].case.patches), traces)
    location = locator.locate(target, is_ordered=case.traces.is_ordered)
    table = report(locator, location)
    if not case.traces.arrays:
        return replace(diagnosis, traces=table)
    if location.stretch is not None and (location.likeness or location.last_right):
        expectation = Expectation(location.stretch)
        comparisons = judge(expectation)
        if any(one.status == "fail" for one in comparisons):
            found = diagnose(expectation, comparisons)
            if location.likeness:
                about = tuple(replace(one, subject=location.stretch.outputs[0].name) for one in found.explanations)
                found = replace(found, explanations=about)
            return replace(found, traces=table)
    return replace(diagnose(*failure), traces=table)


def _beside_precision(diagnosis: Diagnosis, looser: Explanation, retry: Retry) -> Diagnosis:
    """Narrower arithmetic makes the very first trace wrong. A real fault shows once that is allowed for."""
    if not looser.settings or (again := retry(looser.settings)) is None or again.failure is None:
        return diagnosis
    found = _by_traces(again.case, again.failure) or diagnose(*again.failure)
    both = tuple(
        replace(
            one,
            causes=tuple(sorted({*one.causes, PRECISION.id})),
            condition=f"{one.condition}, and {looser.condition}",
            settings={**one.settings, **looser.settings} if one.settings else {},
        )
        for one in found.explanations
    )
    return replace(found, explanations=both, assumed=looser.settings)


def with_tested_advice(diagnosis: Diagnosis, retry: Retry) -> Diagnosis:
    """A setting is offered only if the whole case passes with it. It may fit one layer, and break all the others."""
    passes: dict[str, bool] = {}

    def holds(settings: Mapping[str, Any]) -> bool:
        if repr(settings) not in passes:
            passes[repr(settings)] = _passes(retry, settings)
        return passes[repr(settings)]

    tested = tuple(
        one if not one.settings or holds(one.settings) else replace(one, settings={}) for one in diagnosis.explanations
    )
    return replace(diagnosis, explanations=tested)
