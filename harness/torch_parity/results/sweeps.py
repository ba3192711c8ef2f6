"""What a sweep finds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .cases import Result, details
from .text import Status, block, counted


@dataclass(frozen=True)
class SweepFailure:
    path: str
    shape: Mapping[str, Any]
    result: Result
    replay: tuple[str, ...]  # commands
    passes_with: Mapping[str, Any]  # the nearest simpler value of each key, if that change alone makes it pass
    equal_sizes: tuple[tuple[str, str], ...] = ()  # pairs that must be equal for it to fail
    repeats: bool = True
    earlier_examples: int = 0  # that the same process must compute first
    failed_again: tuple[int, int] = (0, 0)  # if it does not repeat: in so many of so many further runs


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
    untested: tuple[tuple[str, Any], ...] = ()  # values that were asked for, and with which no example passed

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        return format_sweep(self)


def _span(values: tuple[Any, ...]) -> str:
    if len(values) > 6 and all(type(value) is int for value in values):
        return f"{values[0]}..{values[-1]}"
    return ",".join(str(value).lower() for value in values)


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_span((value,))}" for key, value in values.items()]


def _failure_lines(failure: SweepFailure) -> list[str]:
    is_shrunk = failure.repeats and not failure.earlier_examples
    lines = [f"{'Smallest failure' if is_shrunk else 'Failure'}: {' '.join(_assignments(failure.shape))}"]
    if failure.earlier_examples:
        lines.append(
            f"It passes on a new process, and fails after {counted(failure.earlier_examples, 'earlier example')}. Your "
            "program keeps something from one example to the next, such as a buffer or a cache."
        )
    if not failure.repeats:
        lines.append(
            f"It does not repeat: the same example failed in {failure.failed_again[0]} of "
            f"{counted(failure.failed_again[1], 'more run')}. Look for a race, unset memory or kept state."
        )
    lines += [f"It fails only while {first} equals {second}." for first, second in failure.equal_sizes]
    if failure.passes_with:
        lines.append(f"It passes with {' or '.join(_assignments(failure.passes_with))}.")
    return lines


def format_sweep(sweep: SweepResult, *, verbose: bool = False, colour: bool = False) -> str:
    counts = counted(sweep.examples, "example")
    counts += "".join(
        f", {n} {what}" for n, what in [(sweep.unsupported, "unsupported"), (sweep.inconclusive, "inconclusive")] if n
    )
    title = f"sweep of {sweep.kind}  ({counts}, seed {sweep.seed})"
    if failure := sweep.failure:
        lines = _failure_lines(failure)
        lines += [*details(failure.result, verbose), "", f"Saved in {failure.path}. To replay:"]
        return block("fail", colour, title, lines + [f"  {command}" for command in failure.replay])
    lines = []
    if sweep.untested:
        values = " or ".join(_assignments({key: value})[0] for key, value in sweep.untested)
        lines.append(f"No example with {values} could be judged, though it was asked for. Support it, or leave it out.")
    elif sweep.status != "pass":
        lines.append(
            "Too few examples could be judged. Narrow the sweep to what your code supports, with --set or --vary."
        )
    if sweep.covered:
        lines.append("covered: " + " ".join(f"{key}={_span(values)}" for key, values in sweep.covered.items()))
        lines.append("compared: " + ", ".join(sweep.compared))
    return block(sweep.status, colour, title, lines)
