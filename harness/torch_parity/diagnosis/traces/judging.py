"""Judges traces by the noise of the values that they resemble."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...models.tensors import Tensors
from ...progress import track
from ...verdict.expectation import Expectation
from ...verdict.judge import affordable_runs, judge
from .matching import Likeness, Matcher, Trace

# Judging takes a dozen copies of a trace, so they go in groups. Each group costs runs of its own.
MOST_GROUPS, SMALLEST_GROUP = 8, 2**21
# From here on a trace is wrong by a tenth of its size, which no noise that proves anything explains.
FAR_OFF = 5e-3


class Judged(NamedTuple):
    likeness: Likeness
    is_right: bool
    score: float | None  # None if it is so far off that no noise was measured


def judge_traces(matcher: Matcher, likenesses: Mapping[Trace, Likeness], tensors: Tensors) -> dict[Trace, Judged]:
    case, order = matcher.case, matcher.lineage.order
    far_off = FAR_OFF if case.settings.precision in ("float32", "float64") else 1
    judged = {trace: Judged(one, False, None) for trace, one in likenesses.items() if one.distance > far_off}
    traces = sorted(likenesses.keys() - judged.keys(), key=lambda trace: (order[likenesses[trace].value], trace.name))
    for group in track(list(_groups(traces)), "judging traces"):
        outputs = [matcher.as_output(trace, likenesses[trace]) for trace in group]
        comparisons = judge(Expectation(case.with_outputs(outputs), tensors=tensors), most_runs=affordable_runs(case))
        for trace, one in zip(group, comparisons, strict=True):
            judged[trace] = Judged(likenesses[trace], one.status != "fail", one.score)
    return judged


def _groups(traces: list[Trace]) -> Iterator[list[Trace]]:
    limit = max(SMALLEST_GROUP, sum(trace.size for trace in traces) / MOST_GROUPS)
    group: list[Trace] = []
    for trace in traces:
        group.append(trace)
        if sum(one.size for one in group) >= limit:
            yield group
            group = []
    if group:
        yield group
