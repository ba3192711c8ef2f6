"""Finds the first trace that is wrong, and the stretch of steps in which its error must arise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...formats.precision import FORMATS, Array
from ...models.evaluate import INPUT, NAMED, OUTPUT
from ...models.model import Case
from ...models.outputs import Output
from ...models.tensors import Tensors
from ...numerics import steps
from ...numerics.equations import BEFORE_WEIGHT
from ...progress import track
from ...verdict.expectation import working_type
from ...verdict.judge import difference
from ..probe import COSTLY, try_changes
from .judging import Judged, judge_traces
from .layouts import Layout
from .matching import Likeness, Matcher, Trace

# A trace is the source of an error if the reference, going on from it, comes this much nearer to the user's output. If
# it ends up this much further away, the user's code did not go on from it: it is some other quantity.
NEARER, FURTHER = 0.7, 1.3
CLEARLY_NEARER, REPRODUCED = 0.35, 0.02  # beyond chance; and so near that no other place could do better
# The work allowed for such runs, in the nanoseconds of `Case.work`, and the bounds on their number.
MOST_WORK, FEWEST_RUNS, MOST_RUNS = 3e9, 6, 300
SKIPPED_SHARE = 0.05  # of a run's work, that remains when all of its values are skipped
SKIPPED_SHARE_OF_MODULE = 1 / 3  # there, only the linear layers can be skipped


@dataclass
class Location:
    first_wrong: Trace | None
    likeness: Likeness | None  # its place; None if only its turn in the user's order puts it first
    last_right: Trace | None
    steps: list[str]  # those between the right traces and the wrong one, or the output
    stretch: Case | None  # those steps as a case, which starts from the user's own right values


class Locator:
    def __init__(self, case: Case, traces: list[Trace]) -> None:
        """`case` has the one output whose error is to be followed back, if any is wrong."""
        self.traces, self._tensors = traces, Tensors(case.weights)
        self.matcher = Matcher(case, traces, self._tensors)
        self._case, self._lineage = case, self.matcher.lineage
        best = {trace: likeness for trace in traces if (likeness := trace.best())}
        self.judged: dict[Trace, Judged] = judge_traces(self.matcher, best, self._tensors)
        self._right = {trace: one.likeness for trace, one in self.judged.items() if one.is_right}
        self.verified = self._lineage.behind(one.value for one in self._right.values())
        self.closed = self.verified  # the values at which no wrong trace is placed
        self.others: set[Trace] = set()  # those that resemble a value, but from which the user's code did not go on
        self._runs_left = min(MOST_RUNS, max(FEWEST_RUNS, MOST_WORK / case.work))
        self._error: float | None = None

    def locate(self, target: Output, *, is_ordered: bool) -> Location:
        """`is_ordered` says that the traces are listed as they were computed."""
        # A norm's own result is far more often dumped, and is wrong whenever the value before its weight is.
        self.closed = self.verified | {name for name in self._lineage.parents if name.endswith(BEFORE_WEIGHT)}
        wrong = [trace for trace in self.traces if trace not in self._right]
        placed = {trace: one for trace in wrong if (one := trace.best(self.closed))}
        self.others = {trace for trace in wrong if trace in self.judged and trace not in placed}
        first, gain = self._first_placed(placed, target)
        earlier = self._lineage.behind(self._lineage.parents[placed[first].value] if first else self._lineage.parents)
        unplaced = [trace for trace in wrong if trace is not first or gain > REPRODUCED]
        is_ordered = is_ordered and self._order_is_plausible()
        if is_ordered and first is not None:
            unplaced = [trace for trace in unplaced if self.traces.index(trace) <= self.traces.index(first)]
        guesses = list(self._guesses(unplaced, earlier - self.closed, is_ordered=is_ordered))
        found = self._confirmed(guesses, target, {first: gain}) or (first and (first, placed[first]))
        if found:
            return self._location(found[0], found[1], self.matcher.as_output(*found))
        location = self._location(None, None, target)
        if is_ordered and guesses and self._runs_left <= 0:
            location.first_wrong = guesses[0][0]
        return location

    def _first_placed(self, placed: dict[Trace, Likeness], target: Output) -> tuple[Trace | None, float]:
        order = self._lineage.order
        for trace in sorted(placed, key=lambda trace: (order[placed[trace].value], placed[trace].distance)):
            # No step computes an input, and later values resemble it, so it takes proof that one was misread.
            limit = CLEARLY_NEARER if placed[trace].value.startswith(INPUT) else FURTHER
            if (gain := self._gain(trace, placed[trace], target)) < limit:
                return trace, gain
            self.others.add(trace)
        return None, 1

    def _order_is_plausible(self) -> bool:
        """Writers may sort an archive by name."""
        seen: set[str] = set()
        for likeness in (self._right[trace] for trace in self.traces if trace in self._right and not trace.is_output):
            if any(likeness.value in self._lineage.behind(self._lineage.parents[name]) for name in seen):
                return False
            seen = {likeness.value}
        return True

    def _guesses(self, traces: list[Trace], values: set[str], *, is_ordered: bool) -> Iterator[tuple[Trace, str]]:
        """A grossly wrong trace resembles nothing. It could be any value of its size that no later right one needs."""
        for name in self._lineage.in_order(values):
            shape, behind = self._lineage.shapes[name], self._lineage.behind([name])
            for trace in traces if len(shape) > 1 else ():
                later = self.traces[self.traces.index(trace) :] if is_ordered else ()
                is_too_early = any(
                    self._right[one].value in behind for one in later if one in self._right and not one.is_output
                )
                if trace.size == math.prod(shape) and trace.stored.type in FORMATS and not is_too_early:
                    yield trace, name

    def _confirmed(
        self, guesses: list[tuple[Trace, str]], target: Output, to_beat: dict[Trace | None, float]
    ) -> tuple[Trace, Likeness] | None:
        """The guess that helps most, of those up to the first that clearly does."""
        best, least = None, NEARER
        order = self._lineage.order
        # The runs may not last for all layouts, so every value is tried in its likeliest one before any in its second.
        trials = [
            (rank, one, name, layout)
            for one, name in guesses
            for rank, layout in enumerate(self._layouts_for(one, name))
        ]
        for _, trace, name, layout in track(sorted(trials, key=lambda trial: trial[0]), "placing traces"):
            if self._runs_left <= 0 or least < REPRODUCED:
                break
            if best and least < CLEARLY_NEARER and trace is not best[0] and order[name] > order[best[1].value]:
                continue
            likeness = Likeness(name, layout, False, 0, 1)
            if (gain := self._gain(trace, likeness, target)) < min(least, to_beat.get(trace, 1)):
                best, least = (trace, likeness), gain
        return best

    def _layouts_for(self, trace: Trace, name: str) -> list[Layout]:
        """Those that its shape allows, each once, and first those that have exactly that shape."""
        shape, some = tuple(n for n in trace.stored.shape if n > 1), np.arange(trace.size)[:: trace.size // 50 + 1]
        distinct: dict[bytes, Layout] = {}
        for layout in sorted(self.matcher.layouts(self._lineage.shapes[name]), key=lambda one: one.shape != shape):
            if layout.fits(shape) and not layout.pairs:
                distinct.setdefault(layout.places(some).tobytes(), layout)
        return list(distinct.values())

    def _gain(self, trace: Trace, likeness: Likeness, target: Output) -> float:
        """The target's error if the reference goes on from this trace, over what it is."""
        if (
            likeness.last_token
            or self._runs_left <= 0
            or (values := _as_feed(self.matcher.as_output(trace, likeness))) is None
        ):
            return 1
        if self._error is None:
            self._error = self._distance(target, {})
        self._runs_left -= 1
        return self._distance(target, {likeness.value: values}) / self._error if 0 < self._error < math.inf else 1

    def _distance(self, target: Output, feeds: dict[str, Array]) -> float:
        case = replace(self._case, outputs=(target,), feeds=feeds)
        outputs = try_changes(case, self._tensors, (), working_type(case) if case.work > COSTLY else torch.float64)
        assert target.values is not None
        return (
            math.inf
            if outputs is None
            else float(np.linalg.norm(difference(target, target.values, outputs[target.name])))
        )

    def _location(self, trace: Trace | None, likeness: Likeness | None, output: Output) -> Location:
        lineage, order = self._lineage, self._lineage.order
        ends = [likeness.value] if likeness else self._ends(output)
        behind = lineage.behind(ends)
        useful = {one: like for one, like in self._right.items() if like.value in behind and like.value not in ends}
        last_right = max(useful or self._right, key=lambda one: order[self._right[one].value], default=None)
        roundoff = FORMATS[self._case.settings.precision].roundoff
        exact_enough = [
            one for one, like in useful.items() if not like.last_token and FORMATS[one.stored.type].roundoff <= roundoff
        ]
        needed = lineage.behind(ends, {useful[one].value for one in exact_enough})
        feeds = {
            useful[one].value: values
            for one in exact_enough
            if useful[one].value in needed
            and (values := _as_feed(self.matcher.as_output(one, useful[one]))) is not None
        }
        needed, share = lineage.behind(ends, feeds), 1.0
        survey = self._case.model.survey
        if not (survey and steps.choose in survey.paths):  # zeros would send tokens to other experts
            unused = list(order)[: max((order[name] for name in ends), default=0)]
            feeds |= {
                name: np.broadcast_to(np.float32(0), lineage.shapes[name]) for name in unused if name not in needed
            }
            share = min(1, len(needed) / len(order) + (SKIPPED_SHARE_OF_MODULE if survey else SKIPPED_SHARE))
        stretch = replace(self._case, outputs=(output,), feeds=feeds, share_of_work=share)
        return Location(trace, likeness, last_right, lineage.in_order(behind - self.verified), stretch)

    def _ends(self, output: Output) -> list[str]:
        """The named values that an output is made of."""
        if output.keys[0].startswith(NAMED):
            return [output.keys[0].removeprefix(NAMED)]
        return list(self._lineage.parents[OUTPUT + output.keys[0]])


def _as_feed(output: Output) -> Array | None:
    """What padded rows hold must not reach the others."""
    assert output.values is not None
    values = output.values if output.rows is None else np.where(output.rows.left_out, 0, output.values)
    return values if np.isfinite(values).all() else None
