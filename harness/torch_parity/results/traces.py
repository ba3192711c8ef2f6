"""What a case's traces show."""

from dataclasses import dataclass
from typing import Literal

from .text import listed, times

MOST_NAMES = 8  # that a sentence lists


@dataclass(frozen=True)
class TraceMatch:
    name: str  # without "trace."
    status: Literal["right", "wrong", "unmatched"]
    step: str = ""  # of the reference
    layout: str = ""  # if it is not that step's own
    score: float | None = None


@dataclass(frozen=True)
class TraceReport:
    matches: tuple[TraceMatch, ...] = ()  # in the reference's order
    first_wrong: str | None = None
    is_output: bool = False  # the first wrong one is an exported output, such as attn_weights
    step: str = ""  # that computes it, if that is known
    last_right: str | None = None
    suspects: tuple[str, ...] = ()  # the steps in which the error can arise

    @property
    def first_wrong_trace(self) -> str | None:
        return None if self.is_output else self.first_wrong


def _some(names: tuple[str, ...] | list[str]) -> str:
    if len(names) <= MOST_NAMES:
        return listed(list(names))
    half = MOST_NAMES // 2
    return f"{', '.join(names[:half])}, {len(names) - 2 * half} more, {listed(list(names[-half:]))}"


def trace_findings(report: TraceReport) -> list[str]:
    lines, noun = [], "value" if report.is_output else "trace"
    if report.first_wrong is not None:
        place = f", the result of {report.step}" if report.step else ", which resembles no value of the reference"
        lines.append(f'The first wrong {noun} is "{report.first_wrong}"{place}.')
    if report.last_right is not None:
        opening = (
            "The last right one" if report.first_wrong is not None else "No trace was found wrong. The last right one"
        )
        lines.append(f'{opening} is "{report.last_right}".' if report.matches else f"{report.last_right} is right.")
    if report.suspects and report.last_right is not None and report.suspects != (report.step,):
        lines.append(f"The fault is in {'one of these steps: ' * (len(report.suspects) > 1)}{_some(report.suspects)}.")
    return lines


def unmatched_note(report: TraceReport) -> list[str]:
    names = [f'"{match.name}"' for match in report.matches if match.status == "unmatched"]
    after = ", as those after a gross error may not" if report.first_wrong is not None else ""
    return [f"These traces match no value of the reference{after}: {_some(names)}."] if names else []


def trace_table(report: TraceReport) -> list[str]:
    width = max((len(match.name) for match in report.matches), default=0)
    lines = []
    for match in report.matches:
        score = "" if match.score is None or match.score == float("inf") else times(match.score)
        step = ", ".join(filter(None, [match.step, match.layout]))
        lines.append(f"trace.{match.name.ljust(width)}   {match.status.ljust(9)}   {score.rjust(8)}   {step}".rstrip())
    return lines
