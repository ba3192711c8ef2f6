"""Results as text, for terminals and logs."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from ..results.cases import Audit, OutputResult, Result, Status, SweepResult
from ..settings.toml_file import toml_line

MOST_OUTPUTS = 8
_COLOURS: dict[Status, int] = {"pass": 32, "fail": 31, "inconclusive": 33, "error": 35}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Names from files and output from programs must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _label(status: Status, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[status]}m{status.upper()}\x1b[0m" if colour else status.upper()


def _block(status: Status, colour: bool, title: str, lines: Iterable[str]) -> str:
    body = "".join(f"\n  {line}".rstrip(" ") for text in lines for line in text.split("\n"))
    return f"{_label(status, colour)} {printable(title + body)}"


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
                f"The error is within {result.precision} rounding noise, but over a tenth of the output, so this case "
                "cannot tell right from wrong. Use smaller scores, fewer layers or a wider type."
            )
        return reasons
    lines, diagnosis = [], result.diagnosis
    if result.first_wrong:
        lines.append(f"The first part that is wrong on its own is {result.first_wrong}.")
    if diagnosis.explanations:
        best, *others = diagnosis.explanations
        stated = " and ".join(toml_line(key, value) for key, value in best.settings.items())
        lines += [best.summary, best.fix + f" Or set {stated}, if that is what you intend." * bool(stated)]
        lines += [other.summary.replace("Your output matches torch", "It also matches", 1) for other in others[:3]]
        if diagnosis.subtle:
            lines.append("The error is no larger than rounding could make it, but it follows this fault too closely.")
        lines += [diagnosis.doubt] * bool(diagnosis.doubt)
    elif diagnosis.pattern:
        comparable = any(output.status == "fail" and not output.wrong_shape for output in result.outputs)
        lines.append(("No known cause reproduces your output. " if comparable else "") + diagnosis.pattern)
        if diagnosis.not_tried:
            lines.append(f"Not tried, to bound the time: {diagnosis.not_tried}.")
    else:
        wrong = [output.name for output in result.outputs if output.status == "fail"]
        lines.append(f"Wrong: {', '.join(wrong[:MOST_OUTPUTS])}{' and more' * (len(wrong) > MOST_OUTPUTS)}.")
    return lines


def times(score: float) -> str:
    """Two digits are all that an estimate of noise supports, and more near 1, where the verdict turns."""
    if 0.95 < score < 1.05:
        return f"{score:.3f}x"
    return f"{float(f'{score:.2g}'):,.0f}x" if 10 <= score < 1e9 else f"{score:.2g}x"


def measure(result: Result, output: OutputResult) -> str:
    if math.isinf(output.score):
        return "" if output.wrong_shape else "not finite"
    return f"{times(output.score)} {'rounding noise' if result.rule == 'noise' else 'the tolerance'}"


def describe_case(result: Result) -> str:
    shape = " ".join(f"{letter}={size}" for letter, size in result.shape.items())
    return f"{result.kind}, {result.precision}, {shape}" if result.kind else ""


def _details(result: Result, verbose: bool) -> list[str]:
    lines = findings(result)
    shown = [output for output in result.outputs if verbose or output.status != "pass"]
    if not verbose:
        shown.sort(key=lambda output: output.status != "fail")
    left = 0 if verbose else max(0, len(shown) - MOST_OUTPUTS)
    if shown := shown[: len(shown) - left]:
        width = max(len(output.name) for output in shown)
        lines += [""] * bool(lines)
        for output in shown:
            cells = [output.name.ljust(width), measure(result, output), output.detail]
            if verbose and not output.wrong_shape:
                cells.insert(2, f"relative RMS error {output.relative_rms_error:.2g}")
            lines.append("   ".join(filter(None, cells)))
    if left:
        lines.append(f"and {left} more outputs; -v lists them")
    lines += [f"note: {note}" for note in result.notes]
    if verbose and result.settings:
        lines.append(f"oracle: {result.oracle}, in float64")
        lines += [f"{toml_line(key, value)}  # {source}" for key, (value, source) in result.settings.items()]
    return lines


def format_result(result: Result, *, verbose: bool = False, colour: bool = False) -> str:
    title = f"{result.path}  ({describe_case(result)})" if result.kind else result.path
    return _block(result.status, colour, title, _details(result, verbose))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_summary(statuses: Iterable[Status]) -> str:
    counts = Counter(statuses)
    extra = [f"{counts['inconclusive']} inconclusive"] * bool(counts["inconclusive"])
    extra += [counted(counts["error"], "error")] * bool(counts["error"])
    return ", ".join([f"{counts['pass']} passed", f"{counts['fail']} failed", *extra])


def format_notes(passes: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
    """One line for each note of the cases that passed, given as (path, notes). Failures show their own."""
    paths: dict[str, list[str]] = {}
    for path, notes in passes:
        for note in notes:
            paths.setdefault(note, []).append(path)
    lines = []
    for note, (first, *others) in paths.items():
        more = f" and {counted(len(others), 'more case')}" if others else ""
        lines.append(printable(f"note: in {first}{more}, {note}"))
    return lines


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
        lines = [
            f"Smallest failure: {' '.join(_assignments(failure.shape))}",
            *([f"It passes with {' or '.join(_assignments(failure.passes_with))}."] * bool(failure.passes_with)),
            *_details(failure.result, verbose),
            "",
            f"Saved in {failure.path}. To replay:",
        ]
        return _block("fail", colour, title, lines + [f"  {command}" for command in failure.replay])
    lines = []
    if sweep.status != "pass":
        lines.append(
            "Too few examples could be judged. Narrow the sweep to what your code supports, with --set or --vary."
        )
    if sweep.covered:
        lines.append("covered: " + " ".join(f"{key}={_span(values)}" for key, values in sweep.covered.items()))
        lines.append("compared: " + ", ".join(sweep.compared))
    return _block(sweep.status, colour, title, lines)


def format_audit(audit: Audit, *, verbose: bool = False, colour: bool = False) -> str:
    blocks = [format_result(result, colour=colour) for result in audit.skipped]
    for cause in audit.causes:
        if not cause.blind_spots:
            blocks += [f"caught {cause.cause}, by {printable(cause.caught_by[0])}"] * verbose
            continue
        by_reason: dict[str, list[str]] = {}
        for spot in cause.blind_spots:
            by_reason.setdefault(f"Why: {spot.reason}. Remedy: {spot.remedy}.", []).append(spot.fault)
        lines = [f"BLIND {cause.cause}"]
        for reason, faults in by_reason.items():
            lines += [*(f"  No case would fail if {fault}." for fault in faults), f"  {reason}"]
        blocks.append("\n".join(lines))
    caught = sum(not cause.blind_spots for cause in audit.causes)
    summary = (
        f"{counted(audit.cases, 'case')} would catch {caught} of {len(audit.causes)} causes ({int(audit.percent)}%)"
    )
    return "\n".join([*blocks, summary])
