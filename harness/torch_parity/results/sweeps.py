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
        return format_sweep(self)


def _span(values: tuple[Any, ...]) -> str:
    if len(values) > 6 and all(type(value) is int for value in values):
        return f"{values[0]}..{values[-1]}"
    return ",".join(str(value).lower() for value in values)


def _assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_span((value,))}" for key, value in values.items()]


def format_sweep(sweep: SweepResult, *, verbose: bool = False, colour: bool = False) -> str:
    counts = counted(sweep.examples, "example")
    counts += "".join(
        f", {n} {what}" for n, what in [(sweep.unsupported, "unsupported"), (sweep.inconclusive, "inconclusive")] if n
    )
    title = f"sweep of {sweep.kind}  ({counts}, seed {sweep.seed})"
    if failure := sweep.failure:
        lines = [f"Smallest failure: {' '.join(_assignments(failure.shape))}"]
        if failure.passes_with:
            lines.append(f"It passes with {' or '.join(_assignments(failure.passes_with))}.")
        lines += [*details(failure.result, verbose), "", f"Saved in {failure.path}. To replay:"]
        return block("fail", colour, title, lines + [f"  {command}" for command in failure.replay])
    lines = []
    if sweep.status != "pass":
        lines.append(
            "Too few examples could be judged. Narrow the sweep to what your code supports, with --set or --vary."
        )
    if sweep.covered:
        lines.append("covered: " + " ".join(f"{key}={_span(values)}" for key, values in sweep.covered.items()))
        lines.append("compared: " + ", ".join(sweep.compared))
    return block(sweep.status, colour, title, lines)
