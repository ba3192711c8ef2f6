"""Judges a case part by part, and diagnoses the first part that fails."""

from typing import TYPE_CHECKING, Any

from .diagnosis.diagnose import diagnose, explanations
from .diagnosis.subtle import find_subtle_fault
from .models import coverage
from .models.evaluate import oracle_name
from .models.model import Case
from .models.transformer.parts import split_at_hidden_states
from .progress import track
from .results.cases import Diagnosis, OutputResult, Result, worst
from .settings.keys import KIND_DEFAULTS, Settings
from .verdict.expectation import Expectation
from .verdict.host import isolated
from .verdict.judge import Comparison, judge, summarize, uses_allclose

if TYPE_CHECKING:
    from .checking import Options

_DEFAULTS = Settings()
_ALWAYS_SHOWN = {"kind", "num_heads", "precision", "batch_first", "is_causal"}
_SHOWN_FOR_LAYERS = _ALWAYS_SHOWN | {"norm_first", "activation", "layer_norm_eps"}


def examine(path: str, case: Case, options: "Options", tokens_file: str | None) -> Result:
    with isolated(case):
        outputs: dict[str, OutputResult] = {}
        failure: tuple[Expectation, list[Comparison]] | None = None
        parts = split_at_hidden_states(case)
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
            from .diagnosis.evidence import gather

            evidence = gather(failure[0].case, failure[1], tokens_file) if failure else gather(case, [], tokens_file)

    words, layer = _first_wrong(case, failure[0].case) if failure and len(parts) > 1 else ("", None)
    return Result(
        path,
        status,
        kind=case.settings.kind,
        precision=case.settings.precision,
        shape=_shape(case),
        oracle=oracle_name(case),
        rule="allclose" if uses_allclose(case) else "noise",
        outputs=tuple(outputs[output.name] for output in case.outputs),
        rows_left_out=int(case.rows.left_out.sum()),
        notes=coverage.notes(case),
        gaps=gaps,
        first_wrong=words,
        first_wrong_layer=layer,
        diagnosis=diagnosis,
        settings=_settings(case),
        evidence=evidence,
    )


def _first_wrong(case: Case, part: Case) -> tuple[str, int | None]:
    layers = part.stack.layers
    if not part.outputs[0].name.startswith(("hidden_states.", "attentions.")):
        return "", None
    if not layers:
        return "the input to layer 0", None
    extras = ["the embedding"] * (part.adds_positions or "input_ids" in part.inputs) + ["the final norm"] * bool(
        part.stack.norm
    )
    words = f"layer {layers[0].number}" if len(layers) == 1 else f"layers {layers[0].number} to {layers[-1].number}"
    return words + (f" (with {' and '.join(extras)})" if extras else ""), layers[0].number if len(layers) == 1 else None


def _shape(case: Case) -> dict[str, int]:
    dims = case.dims
    shape = {"B": dims.batch, "L": dims.queries, "S": dims.keys, "E": dims.width, "H": dims.heads}
    if not dims.batched:
        del shape["B"]
    if len(case.inputs) == 1:
        del shape["S"]
    return shape | {"layers": case.layers} if case.layers > 1 else shape


def _settings(case: Case) -> dict[str, tuple[Any, str]]:
    """Those that matter for the kind or differ from the default, each with its source."""
    kind = case.settings.kind
    always = _ALWAYS_SHOWN if kind == "mha" else _SHOWN_FOR_LAYERS
    shown = {}
    for key, value, default in zip(Settings._fields, case.settings, _DEFAULTS, strict=True):
        if key in case.stated:
            shown[key] = value, case.stated[key].source
        elif key in always or value != default:
            own = f"default of {kind}" if key in KIND_DEFAULTS.get(kind, ()) else "default"
            shown[key] = value, "the arrays" if key in ("kind", "precision") else own
    return shown
