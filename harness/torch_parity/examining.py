"""Judges a case part by part, and diagnoses the first part that fails."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .diagnosis.diagnose import explanations
from .diagnosis.evidence import gather
from .diagnosis.explain import Failure, Retried, explain, match_traces, with_tested_advice
from .diagnosis.quantisation import quantisation_effect
from .diagnosis.subtle import find_subtle_fault
from .errors import CaseError
from .models import coverage
from .models.model import Case, Part
from .options import Options
from .progress import track
from .results.cases import Diagnosis, OutputResult, Result
from .results.text import worst
from .settings.keys import Settings
from .verdict.expectation import Expectation
from .verdict.judge import Comparison, affordable_runs, judge, summarize, uses_allclose
from .verdict.plausibility import implausible_noise
from .verdict.ties import settle_ties

Load = Callable[[Mapping[str, Any]], Case]  # the same case, with these settings too

NEAR_TIES = "some choices, such as of experts, tie within rounding, and were made as your code made them"

# -v shows these, if the model has them, even where they have their defaults.
_ALWAYS_SHOWN = {
    "kind",
    "num_heads",
    "precision",
    "batch_first",
    "is_causal",
    "norm_first",
    "activation",
    "layer_norm_eps",
}
_INFERRED = {"kind", "head_layout", "num_heads", "precision"}


@dataclass
class _Findings:
    """Of the parts that have been judged so far."""

    outputs: dict[str, OutputResult] = field(default_factory=dict)
    failure: Failure | None = None  # the first
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    notes: dict[str, None] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    depths: set[int | None] = field(default_factory=set)  # of the hidden states

    def judge(self, part: Case) -> None:
        expectation = Expectation(part)
        expectation, comparisons, flips, doubt = settle_ties(expectation, self._compared(expectation))
        if flips and all(one.status != "fail" for one in comparisons):
            self.notes[NEAR_TIES] = None
        if doubt:
            self.gaps.append(doubt)
            comparisons = [one._replace(status="pass") if one.status == "fail" else one for one in comparisons]
        elif wide := implausible_noise(expectation, comparisons):
            self.gaps.append(wide[1])
        elif (
            self.failure is None
            and not self._repeats_layers(part)
            and (subtle := find_subtle_fault(expectation, comparisons))
        ):
            comparisons = [
                one._replace(status="fail") if one.output.name == subtle.output else one for one in comparisons
            ]
            self.diagnosis = Diagnosis(explanations(part, subtle.trials), subtle=True)
        self.outputs |= {one.output.name: summarize(expectation, one) for one in comparisons}
        self.depths.update(output.depth for output in part.outputs if output.role == "tokens")
        if self.failure is None and any(one.status == "fail" for one in comparisons):
            self.failure = _narrowed(expectation, comparisons)

    def _compared(self, expectation: Expectation) -> list[Comparison]:
        """Once the case has failed, no verdict depends on a near miss."""
        return judge(expectation, most_runs=affordable_runs(expectation.case)) if self.failure else judge(expectation)

    def _repeats_layers(self, part: Case) -> bool:
        """Whether its layers have all been searched for subtle faults one by one, which is the sharper test."""
        return part.layers > 0 and part.layers in self.depths and all(output.is_final for output in part.outputs)


def _narrowed(expectation: Expectation, comparisons: list[Comparison]) -> Failure:
    """A part that holds many layers, cut down to the first that is wrong."""
    case = expectation.case
    failed = [one for one in comparisons if one.status == "fail"]
    first = min(failed, key=lambda one: (one.output.depth is None, one.output.depth))
    piece = case.model.narrowed(case, first.output)
    return (expectation, comparisons) if piece is case else (expectation.narrowed(piece), [first])


def _retry(load: Load, settings: Mapping[str, Any]) -> Retried | None:
    try:
        case, found = load(settings), _Findings()
        for part in case.model.parts(case):
            found.judge(part)
            if found.failure:
                break
    except CaseError:
        return None
    passes = not found.gaps and all(one.status == "pass" for one in found.outputs.values())
    return Retried(case, found.failure, passes)


def _diagnosis(case: Case, found: _Findings, options: Options, load: Load) -> Diagnosis:
    retry = functools.partial(_retry, load)
    if found.diagnosis.subtle:
        return with_tested_advice(found.diagnosis, retry) if options.diagnose else found.diagnosis
    if found.failure:
        return explain(case, found.failure, found.outputs, retry) if options.diagnose else Diagnosis()
    return match_traces(case) if options.verbose and case.traces.arrays else Diagnosis()


def examine(path: str, case: Case, options: Options, tokens_file: str | None, load: Load) -> Result:
    result = Result(
        path,
        "inconclusive",
        kind=case.settings.kind,
        model=case.model.title,
        precision=case.settings.precision,
        shape=case.model.sizes(case),
        size=case.work,
        oracle=case.torch_oracle or "equations",
        rule="allclose" if uses_allclose(case) else "noise",
        rows_left_out=int(case.rows.left_out.any(1).sum()),
        first_row=coverage.first_row(case),
        settings=_settings(case),
    )
    if case.doubt:
        return replace(result, gaps=(case.doubt,))
    with case.isolated():
        found, parts, evidence = _Findings(), case.model.parts(case), None
        for part in track(parts, "judging layers") if len(parts) > 1 else parts:
            found.judge(part)
        case.weights.check_unread()
        status, failure = worst(output.status for output in found.outputs.values()), found.failure
        if (gaps := (*coverage.gaps(case), *found.gaps[:1])) and status == "pass":
            status = "inconclusive"
        diagnosis = _diagnosis(case, found, options, load)
        if status in options.pictured:
            cause = diagnosis.explanations[0].changes if diagnosis.explanations else ()
            wrong = (failure[0].case, failure[1]) if failure else None
            evidence = gather(case, found.outputs, wrong, cause, tokens_file)
    if diagnosis.explanations:
        diagnosis = replace(diagnosis, explanations=tuple(replace(one, changes=()) for one in diagnosis.explanations))
    wrong_part = (
        failure[0].case.part
        if failure and not diagnosis.only_dump and (len(parts) > 1 or case.model.survey)
        else Part()
    )
    return replace(
        result,
        status=status,
        outputs=tuple(found.outputs[output.name] for output in case.outputs),
        notes=(*coverage.notes(case), *found.notes, *(quantisation_effect(case) if options.verbose else ())),
        gaps=gaps,
        first_wrong=wrong_part.words,
        first_wrong_layer=wrong_part.layer,
        diagnosis=diagnosis,
        evidence=evidence,
    )


def _settings(case: Case) -> dict[str, tuple[Any, str]]:
    """Those that matter for the kind or differ from the default, each with its source."""
    model, shown = case.model, {}
    for (key, default), value in zip(Settings._field_defaults.items(), case.settings, strict=True):
        if key not in model.keys:
            continue
        if key in case.stated:
            shown[key] = value, case.stated[key].source
        elif key in _INFERRED:
            shown[key] = value, "the arrays"
        elif key in _ALWAYS_SHOWN or value != default:
            shown[key] = value, f"default of {model.kind}" if key in model.preset else "default"
    return shown
