"""Finds, by the numbers alone, which of the reference's values each trace resembles."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape, Stored, as_floats
from ...models import evaluate
from ...models.model import Case
from ...models.outputs import Output, Rows
from ...models.tensors import Tensors
from ...numerics.steps import LOWEST_SCORE
from ...verdict.scale import OUTLIER
from .layouts import Layout, layouts_of
from .lineage import Lineage

SAMPLED = 512  # elements of each trace: chance then gives correlations of about 0.04
# A wrong trace is placed only if it correlates with the value this well, and this many times better than chance.
LEAST_CORRELATION, CHANCE_MARGIN = 0.4, 5.5
NEARLY_EQUAL = 0.999  # a correlation that is enough however few the elements are
MOST_HEAD_COUNTS = 6


class Likeness(NamedTuple):
    value: str
    layout: Layout
    last_token: bool
    correlation: float
    distance: float  # 0 for equal values, and about 1 for unrelated ones


@dataclass(eq=False)
class Trace:
    name: str
    stored: Stored
    is_output: bool = False  # such as attn_weights, which serves as a trace too
    likenesses: list[Likeness] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape)

    def best(self, excluded: Container[str] = ()) -> Likeness | None:
        """Of equal values, the first: that is where it is computed."""
        usable = [one for one in self.likenesses if one.value not in excluded]
        nearest = min((one.distance for one in usable), default=0)
        return next((one for one in usable if one.distance <= 1.001 * nearest + 1e-15), None)


class Matcher:
    """One exact run, in which each value is held against a sample of every trace of its size, and then dropped."""

    def __init__(self, case: Case, traces: Sequence[Trace], tensors: Tensors) -> None:
        self.case, self.lineage = case, Lineage()
        self._groups: dict[int, list[tuple[Trace, Array]]] = {}
        self._places: dict[Shape, tuple[list[Layout], Array]] = {}
        for trace in traces:
            if (values := _readable(trace, case)) is not None:
                sample = np.nan_to_num(
                    values.reshape(-1)[_sampled(trace.size)].astype(np.float64), nan=0, posinf=0, neginf=0
                )
                self._groups.setdefault(trace.size, []).append((trace, sample))
        with self.lineage:
            evaluate.by_equations(case, tensors, watch=self._watch)

    def layouts(self, shape: Shape) -> list[Layout]:
        dims = self.case.dims
        theirs = [n for trace, _ in self._groups.get(math.prod(shape), ()) for n in trace.stored.shape]
        counts = [n for n in dict.fromkeys([dims.heads, dims.kv_heads, *theirs]) if shape[-1] % n == 0]
        return layouts_of(shape, dims.batch, counts[:MOST_HEAD_COUNTS], dims.head_dim)

    def _watch(self, name: str, tensor: Tensor) -> None:
        self.lineage.add(name, tensor)
        if tensor.ndim < 2 or name.startswith(evaluate.OUTPUT):
            return
        value = tensor.detach().numpy()
        rows = rows_of(self.case, value.shape)
        compared = np.broadcast_to(True if rows is None else ~rows.left_out, value.shape)
        self._compare(name, value, compared, last_token=False)
        if value.shape[-2] > 1:
            self._compare(name, value[..., -1:, :], compared[..., -1:, :], last_token=True)

    def _compare(self, name: str, value: Array, compared: Array, *, last_token: bool) -> None:
        if value.size not in self._groups or not np.abs(value).max() < -LOWEST_SCORE / 2:  # as masked scores are not
            return
        if value.shape not in self._places:
            layouts = self.layouts(value.shape)
            self._places[value.shape] = layouts, np.stack([layout.places(_sampled(value.size)) for layout in layouts])
        layouts, places = self._places[value.shape]
        traces, samples = zip(*self._groups[value.size], strict=True)
        correlations, distances = _likeness(np.stack(samples), value.reshape(-1)[places], compared.reshape(-1)[places])
        least = max(LEAST_CORRELATION, min(CHANCE_MARGIN / math.sqrt(places.shape[1]), NEARLY_EQUAL))
        for trace, correlation, distance in zip(traces, correlations, distances, strict=True):
            best = int(np.round(distance, 13).argmin())
            if correlation[best] >= least:
                trace.likenesses.append(Likeness(name, layouts[best], last_token, correlation[best], distance[best]))

    def as_output(self, trace: Trace, likeness: Likeness) -> Output:
        """The trace, to be judged as an output is."""
        whole = self.lineage.shapes[likeness.value]
        shape = (*whole[:-2], 1, whole[-1]) if likeness.last_token else whole
        rows, first_row = rows_of(self.case, whole), whole[-2] - shape[-2]
        stored = as_floats(trace.stored, self.case.settings.precision)
        return Output(
            name=trace.name if trace.is_output else f"trace.{trace.name}",
            role="attention" if "probabilities" in likeness.value else "tokens",
            keys=(evaluate.NAMED + likeness.value,),
            shape=stored.shape,
            view=lambda array: likeness.layout.as_value(array, shape),
            axes=_axis_words(self.case, whole, likeness.value),
            stored=stored,
            values=likeness.layout.as_value(stored.read(), shape),
            rows=rows and rows.changed(lambda flags: flags[..., first_row:, :]),
            first_row=first_row,
        )


def _readable(trace: Trace, case: Case) -> Array | None:
    """A trace never changes a verdict, so one that cannot be read only matches nothing."""
    try:
        return as_floats(trace.stored, case.settings.precision).read() if trace.size else None
    except CaseError:
        return None


def _sampled(size: int) -> Array:
    return np.arange(size) if size <= SAMPLED else np.random.default_rng(size).choice(size, SAMPLED, replace=False)


def _likeness(traces: Array, values: Array, compared: Array) -> tuple[Array, Array]:
    """[traces, layouts] from [traces, n] and [layouts, n]. A few outliers must not make all states look alike."""
    centre = np.median(values[0])
    traces, values = traces - centre, (values - centre) * compared
    limit = OUTLIER * np.abs(values[0]).mean() or 1
    traces, values = limit * np.arcsinh(traces / limit), limit * np.arcsinh(values / limit)
    counts = np.maximum(compared.sum(1), 1)
    products, own, theirs = traces @ values.T, np.square(traces) @ compared.T, np.square(values).sum(1)
    difference = (own + theirs - 2 * products) / np.maximum(own + theirs, np.finfo(float).tiny)
    own_sums, their_sums = traces @ compared.T, values.sum(1)
    spreads = np.sqrt(np.maximum((own - own_sums**2 / counts) * (theirs - their_sums**2 / counts), 0))
    correlations = np.divide(products - own_sums * their_sums / counts, spreads, np.zeros_like(own), where=spreads > 0)
    # The correlation also finds a value that is wrong by a factor. The difference tells it from the right one.
    return correlations, np.maximum(1 - correlations + difference / 10, 0)


def rows_of(case: Case, shape: Shape) -> Rows | None:
    """The case's rows that are not compared, for a value that has a row for each of its tokens."""
    left_out = np.asarray(case.rows.left_out.any(1))
    if not left_out.any():
        return None
    if shape[0] == len(left_out) and shape[-2] == left_out.shape[1] and len(shape) > 2:
        flags = left_out.reshape(len(left_out), *[1] * (len(shape) - 3), -1, 1)
    elif len(shape) == 2 and shape[0] == left_out.size:
        flags = left_out.reshape(-1, 1)
    else:
        return None
    return Rows(flags, flags, flags)


def _axis_words(case: Case, shape: Shape, name: str) -> tuple[str, ...]:
    sample = "sample" if shape[0] > 1 else ""
    if len(shape) == 3 and shape[0] == case.dims.batch:
        return sample, "position", "channel"
    if len(shape) == 4 and shape[1] in (case.dims.heads, case.dims.kv_heads):
        is_map = any(word in name for word in ("scores", "probabilities", "softmax"))
        return (sample, "head", "query", "key") if is_map else (sample, "head", "position", "feature")
    return ("row", "channel") if len(shape) == 2 else tuple(f"axis-{axis} index" for axis in range(len(shape)))
