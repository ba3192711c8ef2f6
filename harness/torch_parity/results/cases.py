"""What the check of one case finds: plain data, which every report is made from, and its text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..settings.toml_file import toml_line
from .pictures import Evidence
from .text import Status, block, times
from .traces import TraceReport, trace_findings, trace_table, unmatched_note

# As a sweep's options call them.
SIZE_NAMES = {"B": "batch", "L": "query_len", "S": "key_len", "E": "embed_dim", "H": "num_heads", "D": "head_dim"}
SIZE_NAMES["layers"] = "num_layers"
MOST_OUTPUTS = 8  # that are listed without -v


@dataclass(frozen=True)
class OutputResult:
    name: str
    status: Status
    score: float  # the error as a multiple of what rounding can explain; at most 1 passes
    max_abs_error: float
    relative_rms_error: float  # the error's RMS over the exact output's; unlike the score, it depends on no estimate
    detail: str = ""  # the worst element, or the wrong shape
    wrong_shape: bool = False


@dataclass(frozen=True)
class Explanation:
    causes: tuple[str, ...]
    condition: str  # completes "Your output matches torch if"
    fix: str  # in the code
    settings: Mapping[str, Any] = field(default_factory=dict)  # under which the output would be right
    # The patches that plant it in the reference. They cannot pass between processes, so a `Result` has none.
    changes: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    subject: str = "Your output"  # or the trace that it reproduces
    remark: str = ""

    @property
    def summary(self) -> str:
        return f"{self.subject} matches torch if {self.condition}. {self.remark}".rstrip()


@dataclass(frozen=True)
class Diagnosis:
    explanations: tuple[Explanation, ...] = ()  # best first
    pattern: str = ""  # where the error is, and what it looks like
    not_tried: str = ""
    doubt: str = ""  # why the explanations prove little
    subtle: bool = False  # the error is within the noise, and fails only because a known fault fits it
    lead: str = ""  # what to know before anything else
    only_dump: bool = False  # the lead is the whole explanation: the code is right
    hint: str = ""
    passes_with: Mapping[str, Any] = field(default_factory=dict)  # looser arithmetic, for which there is no evidence
    assumed: Mapping[str, Any] = field(default_factory=dict)  # looser arithmetic, which the rest allows for
    traces: TraceReport | None = None


@dataclass(frozen=True)
class Result:
    """The verdict on one case. It is true only if the case passed."""

    path: str
    status: Status
    error: str = ""
    kind: str = ""
    model: str = ""  # the name of a reference or of a transformers class
    precision: str = ""
    shape: Mapping[str, int] = field(default_factory=dict)
    size: float = 0  # a measure of the work in one run, by which cases can be sorted
    oracle: str = ""
    rule: Literal["noise", "allclose"] = "noise"
    outputs: tuple[OutputResult, ...] = ()
    rows_left_out: int = 0
    first_row: int = 0  # above 0 if only the last tokens were exported
    notes: tuple[str, ...] = ()  # what was not compared, or was inferred
    gaps: tuple[str, ...] = ()  # why outputs that pass are not enough for the case to pass
    first_wrong: str = ""  # the first part of a stack that is wrong on its own, such as "layer 7"
    first_wrong_layer: int | None = None
    diagnosis: Diagnosis = Diagnosis()
    settings: Mapping[str, tuple[Any, str]] = field(default_factory=dict)  # value and source
    evidence: Evidence | None = None
    known_failure: str = ""  # the stated reason, if it has failed as expected

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        return format_result(self)

    __repr__ = __str__  # what pytest shows for `assert check(...)`

    @property
    def is_as_expected(self) -> bool:
        return self.status == "pass" or bool(self.known_failure)

    @property
    def score(self) -> float | None:
        return max((output.score for output in self.outputs), default=None)

    @property
    def explanations(self) -> tuple[Explanation, ...]:
        return self.diagnosis.explanations

    @property
    def first_wrong_trace(self) -> str | None:
        return self.diagnosis.traces.first_wrong_trace if self.diagnosis.traces else None

    @property
    def message(self) -> str:
        return " ".join(findings(self))


def findings(result: Result) -> list[str]:
    """What to do about a result, in sentences. The figures are in its outputs."""
    if result.error:
        return [result.error]
    if result.status == "pass":
        return []
    if result.status == "inconclusive":
        reasons = list(result.gaps)
        if any(output.status == "inconclusive" for output in result.outputs):
            reasons.append(
                f"The error is within {result.precision} rounding noise, but over a tenth of the output or most of one "
                "row, so this case cannot tell right from wrong. Use smaller scores, fewer layers or a wider type."
            )
        return reasons
    diagnosis = result.diagnosis
    lines = [diagnosis.lead] if diagnosis.lead else []
    if diagnosis.only_dump:
        return lines
    if diagnosis.assumed:
        lines.append(
            f"Your code rounds more than the case states, so what follows assumes {_stated(diagnosis.assumed)}."
        )
    if result.first_wrong:
        lines.append(f"The first part that is wrong on its own is {result.first_wrong}.")
    traces = diagnosis.traces or TraceReport()
    lines += trace_findings(traces)
    if diagnosis.explanations:
        lines += _explained(diagnosis)
    elif diagnosis.pattern:
        lines += _unexplained(result, "it" if traces.step else "your output")
    else:
        wrong = [output.name for output in result.outputs if output.status == "fail"]
        more = " and more" if len(wrong) > MOST_OUTPUTS else ""
        lines.append(f"Wrong: {', '.join(wrong[:MOST_OUTPUTS])}{more}.")
    return lines + unmatched_note(traces)


def _stated(settings: Mapping[str, Any]) -> str:
    return " and ".join(toml_line(key, value) for key, value in settings.items())


def _explained(diagnosis: Diagnosis) -> list[str]:
    best, *others = diagnosis.explanations
    fix = best.fix + (f" Or set {_stated(best.settings)}, if that is what you intend." if best.settings else "")
    lines = [
        best.summary,
        fix,
        *(f"It also matches if {other.condition}. {other.remark}".rstrip() for other in others[:3]),
    ]
    if diagnosis.subtle:
        lines.append("The error is no larger than rounding could make it, but it follows this fault too closely.")
    return [*lines, diagnosis.doubt] if diagnosis.doubt else lines


def _unexplained(result: Result, subject: str) -> list[str]:
    diagnosis = result.diagnosis
    comparable = any(output.status == "fail" and not output.wrong_shape for output in result.outputs)
    lines = [(f"No known cause reproduces {subject}. " if comparable else "") + diagnosis.pattern]
    if diagnosis.hint:
        lines.append(diagnosis.hint)
    if diagnosis.passes_with:
        lines.append(
            f"It would pass with {_stated(diagnosis.passes_with)}, but so would a small bug, and nothing shows that "
            "the error is rounding. State that only if your code does compute so."
        )
    if diagnosis.not_tried:
        lines.append(f"Not tried, to bound the time: {diagnosis.not_tried}.")
    return lines


def measure(result: Result, output: OutputResult) -> str:
    if math.isinf(output.score):
        return "" if output.wrong_shape else "not finite"
    return f"{times(output.score)} {'rounding noise' if result.rule == 'noise' else 'the tolerance'}"


def describe_case(result: Result) -> str:
    shape = " ".join(f"{SIZE_NAMES.get(letter, letter)}={size}" for letter, size in result.shape.items())
    return ", ".join(filter(None, [result.model or result.kind, result.precision, shape]))


def details(result: Result, verbose: bool) -> list[str]:
    lines = findings(result)
    shown = [output for output in result.outputs if verbose or output.status != "pass"]
    if not verbose:
        shown.sort(key=lambda output: output.status != "fail")
    left = 0 if verbose else max(0, len(shown) - MOST_OUTPUTS)
    if shown := shown[: len(shown) - left]:
        width = max(len(output.name) for output in shown)
        if lines:
            lines.append("")
        for output in shown:
            cells = [output.name.ljust(width), measure(result, output), output.detail]
            if verbose and not output.wrong_shape:
                cells.insert(2, f"relative RMS error {output.relative_rms_error:.2g}")
            lines.append("   ".join(filter(None, cells)))
    if left:
        lines.append(f"and {left} more outputs; -v lists them")
    if verbose and result.diagnosis.traces:
        lines += trace_table(result.diagnosis.traces)
    if result.known_failure:
        lines.append(f"known failure: {result.known_failure}")
    lines += [f"note: {note}" for note in result.notes]
    if verbose and result.settings:
        lines.append(f"oracle: {result.oracle}, in float64")
        lines += [f"{toml_line(key, value)}  # {source}" for key, (value, source) in result.settings.items()]
    return lines


def format_result(result: Result, *, verbose: bool = False, colour: bool = False) -> str:
    title = f"{result.path}  ({describe_case(result)})" if result.kind else result.path
    return block(result.status, colour, title, details(result, verbose))


def properties(result: Result) -> Iterator[tuple[str, object]]:
    """For JUnit. xdist can send only built-in types."""
    yield "parity_status", result.status
    if result.score is not None:
        yield "parity_score", round(result.score, 3) if result.score < math.inf else "inf"
    for output in result.outputs:
        yield f"parity_relative_rms_error.{output.name}", f"{output.relative_rms_error:.3g}"
    for note in result.notes:
        yield "parity_note", note
