"""A case's traces, and what was found out about each, as results."""

import re

from ...models.evaluate import INPUT
from ...models.model import Case
from ...numerics.equations import BEFORE_WEIGHT
from ...results.traces import TraceMatch, TraceReport
from .locating import Location, Locator
from .matching import Likeness, Trace


def traces_of(case: Case) -> list[Trace]:
    """With the attention maps and hidden states that it exports, which are evidence of the same sort."""
    traces = [Trace(name, stored) for name, stored in case.traces.arrays.items()]
    for output in case.outputs:
        if output.stored and (output.role == "attention" or (traces and output.depth is not None)):
            traces.append(Trace(output.name, output.stored, is_output=True))
    return traces


def step_words(name: str) -> str:
    """A module's site is marked with slashes."""
    return re.sub(r"^/(.*)/", r"\1 ", name).strip().rstrip(".")


def _layout_words(likeness: Likeness) -> str:
    words = ["the last token"] if likeness.last_token else []
    if likeness.layout.order != tuple(range(len(likeness.layout.order))):
        words.append(f"in the order {list(likeness.layout.shape)}")
    if likeness.layout.pairs:
        words.append("with the other rotary pairing")
    return ", ".join(words)


def report(locator: Locator, location: Location | None) -> TraceReport:
    order = locator.matcher.lineage.order
    rows = []
    for trace in (trace for trace in locator.traces if not trace.is_output):
        judged = locator.judged.get(trace)
        likeness = judged.likeness if judged and judged.is_right else trace.best(locator.closed)
        if location and trace is location.first_wrong:
            likeness = location.likeness
        elif not (judged and judged.is_right) and (location is None or trace in locator.others or likeness is None):
            rows.append((len(order), TraceMatch(trace.name, "unmatched")))
            continue
        score = judged.score if judged and judged.likeness is likeness else None
        match = TraceMatch(trace.name, "right" if judged and judged.is_right else "wrong", score=score)
        if likeness:
            match = TraceMatch(trace.name, match.status, step_words(likeness.value), _layout_words(likeness), score)
        rows.append((order[likeness.value] if likeness else len(order), match))
    matches = tuple(match for _, match in sorted(rows, key=lambda row: row[0]))
    if location is None:
        return TraceReport(matches)
    wrong, right = location.first_wrong, location.last_right
    return TraceReport(
        matches,
        first_wrong=wrong.name if wrong else None,
        is_output=bool(wrong and wrong.is_output),
        step=step_words(location.likeness.value) if location.likeness else "",
        last_right=right.name if right else None,
        suspects=tuple(
            step_words(name)
            for name in location.steps
            if not name.endswith(BEFORE_WEIGHT) and not name.startswith(INPUT)
        ),
    )
