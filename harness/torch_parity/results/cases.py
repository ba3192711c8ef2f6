"""What checks, sweeps and audits find: plain data, which every report is made from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from ..formats.precision import Array

Status = Literal["pass", "inconclusive", "fail", "error"]
EXIT_CODES: dict[Status, int] = {"pass": 0, "fail": 1, "inconclusive": 2, "error": 2}


def worst(statuses: Iterable[Status]) -> Status:
    order: list[Status] = ["pass", "inconclusive", "fail", "error"]
    return max(statuses, key=order.index, default="pass")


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
    summary: str
    fix: str  # in the code
    settings: Mapping[str, Any] = field(default_factory=dict)  # under which the output would be right


@dataclass(frozen=True)
class Diagnosis:
    explanations: tuple[Explanation, ...] = ()  # best first
    pattern: str = ""  # where the error is, and what it looks like
    not_tried: str = ""
    doubt: str = ""  # why the explanations prove little
    subtle: bool = False  # the error is within the noise, and fails only because a known fault fits it


@dataclass(frozen=True)
class AttentionMaps:
    """One sample's attention in one layer, as [H, L, S]."""

    title: str
    reference: "Array"
    exported: "Array | None"
    averaged: bool = False  # over the heads
    passed: bool = False


@dataclass(frozen=True)
class Evidence:
    """Arrays for pictures. They are gathered only when a report asks for them."""

    error_title: str
    error: "Array | None"  # [positions, channels], in units of noise
    error_axes: tuple[str, str]
    maps: tuple[AttentionMaps, ...]
    tokens: tuple[str, ...]
    note: str  # what could not be drawn


@dataclass(frozen=True)
class Result:
    """The verdict on one case. It is true only if the case passed."""

    path: str
    status: Status
    error: str = ""
    kind: str = ""
    precision: str = ""
    shape: Mapping[str, int] = field(default_factory=dict)
    oracle: str = ""
    rule: Literal["noise", "allclose"] = "noise"
    outputs: tuple[OutputResult, ...] = ()
    rows_left_out: int = 0
    notes: tuple[str, ...] = ()  # what was not compared, or was inferred
    gaps: tuple[str, ...] = ()  # why outputs that pass are not enough for the case to pass
    first_wrong: str = ""  # the first part of a stack that is wrong on its own, such as "layer 7"
    first_wrong_layer: int | None = None
    diagnosis: Diagnosis = Diagnosis()
    settings: Mapping[str, tuple[Any, str]] = field(default_factory=dict)  # value and source
    evidence: Evidence | None = None

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        from ..report.text import format_result

        return format_result(self)

    __repr__ = __str__  # what pytest shows for `assert check(...)`

    @property
    def score(self) -> float | None:
        return max((output.score for output in self.outputs), default=None)

    @property
    def explanations(self) -> tuple[Explanation, ...]:
        return self.diagnosis.explanations

    @property
    def message(self) -> str:
        from ..report.text import findings

        return " ".join(findings(self))


@dataclass(frozen=True)
class SweepFailure:
    path: str
    shape: Mapping[str, Any]
    result: Result
    replay: tuple[str, ...]  # commands
    passes_with: Mapping[str, Any]  # the nearest simpler value of each key, if that change alone makes it pass


@dataclass(frozen=True)
class SweepResult:
    """It is true only if the sweep passed."""

    status: Status
    kind: str
    seed: int
    examples: int  # that passed or failed, without those of the shrinking
    unsupported: int
    inconclusive: int
    covered: Mapping[str, tuple[Any, ...]]  # the values that each key took in passing examples
    compared: tuple[str, ...]  # the outputs that every passing example had
    failure: SweepFailure | None = None

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        from ..report.text import format_sweep

        return format_sweep(self)


@dataclass(frozen=True)
class BlindSpot:
    fault: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class CauseCoverage:
    cause: str
    caught_by: tuple[str, ...]  # cases that would fail
    blind_spots: tuple[BlindSpot, ...]


@dataclass(frozen=True)
class Audit:
    causes: tuple[CauseCoverage, ...]
    cases: int
    skipped: tuple[Result, ...]  # cases that could not be read

    @property
    def percent(self) -> float:
        """The share of the causes that have no blind spot."""
        return 100 * sum(not cause.blind_spots for cause in self.causes) / max(len(self.causes), 1)
