"""Judges a case part by part, and diagnoses the first part that fails."""

from typing import Any

from .diagnosis.diagnose import diagnose, explanations
from .diagnosis.evidence import gather
from .diagnosis.subtle import find_subtle_fault
from .models import coverage
from .models.model import Case, Part
from .options import Options
from .progress import track
from .results.cases import Diagnosis, OutputResult, Result
from .results.text import worst
from .settings.keys import Settings
from .verdict.expectation import Expectation
from .verdict.host import isolated
from .verdict.judge import Comparison, judge, summarize, uses_allclose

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


def examine(path: str, case: Case, options: Options, tokens_file: str | None) -> Result:
    with isolated(case):
        outputs: dict[str, OutputResult] = {}
        failure: tuple[Expectation, list[Comparison]] | None = None
        parts = case.model.parts(case)
        diagnosis, evidence = Diagnosis(), None
        for part in track(parts, "judging layers") if len(parts) > 1 else parts:
            expectation = Expectation(part)
            comparisons = judge(expectation)
            if failure is None and (subtle := find_subtle_fault(expectation, comparisons)):
                comparisons = [
                    one._replace(status="fail") if one.output.name == subtle.output else one for one in comparisons
                ]
                diagnosis = Diagnosis(explanations(part, subtle.trials), subtle=True)
            outputs |= {one.output.name: summarize(expectation, one) for one in comparisons}
            if failure is None and any(one.status == "fail" for one in comparisons):
                failure = expectation, comparisons
        case.weights.check_unread()
        status = worst(output.status for output in outputs.values())
        if (gaps := coverage.gaps(case)) and status == "pass":
            status = "inconclusive"

        if failure and options.diagnose and not diagnosis.subtle:
            diagnosis = diagnose(*failure)
        if status in options.pictured:
            evidence = gather(failure[0].case, failure[1], tokens_file) if failure else gather(case, [], tokens_file)

    wrong_part = failure[0].case.part if failure and len(parts) > 1 else Part()
    return Result(
        path,
        status,
        kind=case.settings.kind,
        precision=case.settings.precision,
        shape=_shape(case),
        oracle=case.torch_oracle or "equations",
        rule="allclose" if uses_allclose(case) else "noise",
        outputs=tuple(outputs[output.name] for output in case.outputs),
        rows_left_out=int(case.rows.left_out.any(1).sum()),
        notes=coverage.notes(case),
        gaps=gaps,
        first_wrong=wrong_part.words,
        first_wrong_layer=wrong_part.layer,
        diagnosis=diagnosis,
        settings=_settings(case),
        evidence=evidence,
    )


def _shape(case: Case) -> dict[str, int]:
    dims = case.dims
    shape = {"B": dims.batch, "L": dims.queries, "S": dims.keys, "E": dims.width, "H": dims.heads}
    if not dims.batched:
        del shape["B"]
    if len(case.inputs) == 1:
        del shape["S"]
    if not case.model.has_projections:
        del shape["E"]
        shape["D"] = dims.head_dim
    return shape | {"layers": case.layers} if case.layers > 1 else shape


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
