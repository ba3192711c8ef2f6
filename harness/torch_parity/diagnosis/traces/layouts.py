"""The orders in which a trace may hold the elements of a value."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ...formats.precision import Array
from ...formats.stored import Shape

MOST_AXES = 5  # that are put in every order; a value with more is tried with its first ones merged


class Layout(NamedTuple):
    """The value is reshaped to `axes`, and the trace holds those in this `order`."""

    axes: Shape
    order: tuple[int, ...]
    pairs: Shape = ()  # for the other rotary pairing: the value's last axis is read as this, and transposed

    @property
    def shape(self) -> Shape:
        return tuple(self.axes[axis] for axis in self.order)

    @property
    def is_plain(self) -> bool:
        return not self.pairs and self.order == tuple(range(len(self.order)))

    def places(self, in_trace: Array) -> Array:
        """Where these elements of the flat trace are in the flat value."""
        indices = dict(zip(self.order, np.unravel_index(in_trace, self.shape), strict=True))
        found = [indices[axis] for axis in range(len(self.axes))]
        if self.pairs:
            found[-1] = np.arange(self.axes[-1]).reshape(self.pairs).T.reshape(-1)[found[-1]]
        return np.asarray(np.ravel_multi_index(tuple(found), self.axes))

    def as_value(self, trace: Array, shape: Shape) -> Array:
        values = trace.reshape(self.shape).transpose(np.argsort(self.order).tolist())
        if self.pairs:
            values = values.reshape(*self.axes[:-1], *self.pairs[::-1]).swapaxes(-1, -2)
        return values.reshape(shape)

    def fits(self, shape: Shape) -> bool:
        """Whether an array of this shape can be the layout, with some of its axes merged or split."""
        ours, theirs = (set(itertools.accumulate(one, lambda a, b: a * b)) - {1} for one in (self.shape, shape))
        return theirs <= ours or ours <= theirs


def layouts_of(shape: Shape, batch: int, head_counts: Collection[int], head_dim: int) -> list[Layout]:
    """The plain one first. Merged samples and positions may come apart, and so may the heads of the last axis."""
    *front, width = shape
    if len(front) == 1 and 1 < batch < front[0] and front[0] % batch == 0:
        front = [batch, front[0] // batch]
    front = [length for length in front if length > 1]
    counts = [count for count in dict.fromkeys([width // head_dim, *head_counts]) if 1 < count < width]
    found: list[Layout] = []
    for last in [(width,), *((count, width // count) for count in counts if width % count == 0)]:
        merged = max(0, len(front) + len(last) - MOST_AXES)
        axes = (*([math.prod(front[: merged + 1])] if front else []), *front[merged + 1 :], *last)
        found += _in_every_order(axes, may_pair=last[-1] == head_dim)
    return found


def _in_every_order(axes: Shape, *, may_pair: bool) -> Iterator[Layout]:
    pairings: list[Shape] = [()]
    if may_pair and axes[-1] > 2 and axes[-1] % 2 == 0:
        pairings += [(2, axes[-1] // 2), (axes[-1] // 2, 2)]
    for pairs in pairings:
        yield from (Layout(axes, order, pairs) for order in itertools.permutations(range(len(axes))))
