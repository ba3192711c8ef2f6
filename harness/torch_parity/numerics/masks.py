"""Which keys each query sees."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..formats.precision import Array
from ..settings.keys import Settings

HIDING_BIAS = -1e3  # an additive entry this low stands for "hidden"
BLOCK_ELEMENTS = 2**21  # scores at once: 16 MiB in float64
LONGEST = 2**40  # a window beyond any sequence, which still adds up without overflow


class Sequences(NamedTuple):
    """For each query, the sequence that it belongs to. All are [B or 1, L or 1]."""

    first_key: Array
    key_count: Array
    query_index: Array  # of the query, within its sequence
    query_count: Array

    @classmethod
    def whole(cls, queries: int, keys: int) -> Sequences:
        """Each sample is one sequence."""
        return cls(np.array([[0]]), np.array([[keys]]), np.arange(queries)[None], np.array([[queries]]))

    def of_queries(self, start: int, stop: int) -> Sequences:
        return Sequences(*(part[:, start:stop] if part.shape[1] > 1 else part for part in self))


class Mask(NamedTuple):
    """The parts stay apart, so that the whole L x S matrix is never built. True hides; a float is added."""

    queries: int
    keys: int
    pairs: Array | None = None  # [B or 1, H or 1, L or 1, S]
    padding: Array | None = None  # [B or 1, 1, 1, S]
    causal: bool = False
    align_end: bool = False  # the last query stands at the last key, not the first at the first
    shift: int = 0  # of every query's position; only faults have one
    left: int | None = None  # how many keys a query sees before its own position
    right: int | None = None
    sequences: Sequences | None = None  # if they differ in length, or are packed

    def with_settings(self, settings: Settings) -> Mask:
        """With the causal mask and the windows that they state."""

        def reach(side: int) -> int | None:
            limits = [limit for limit in (side, settings.sliding_window - 1) if limit >= 0]
            return min(*limits, LONGEST) if limits else None

        return self._replace(
            causal=settings.is_causal,
            align_end=settings.causal_align == "bottom_right",
            left=reach(settings.window_left),
            right=reach(settings.window_right),
        )

    @property
    def arrays(self) -> list[Array]:
        return [part for part in (self.pairs, self.padding) if part is not None]

    @property
    def has_window(self) -> bool:
        return self.left is not None or self.right is not None

    @property
    def spans(self) -> Sequences:
        return self.sequences or Sequences.whole(self.queries, self.keys)

    @property
    def corners_differ(self) -> bool:
        """Whether `align_end` matters."""
        return bool((self.spans.key_count != self.spans.query_count).any())

    @property
    def is_plain(self) -> bool:
        """Whether `is_causal` of torch's fused operator says it all."""
        is_moved = self.causal and (self.shift or (self.align_end and self.corners_differ))
        return not (self.arrays or self.has_window or self.sequences or is_moved)

    @property
    def planes(self) -> int:
        """How many different L x S matrices it holds."""
        samples = max(map(len, [*self.arrays, *(self.sequences or ())]), default=1)
        return samples * max((part.shape[1] for part in self.arrays), default=1)

    def with_arrays(self, change: Callable[[Array], Array | None]) -> Mask:
        pairs, padding = (None if part is None else change(part) for part in (self.pairs, self.padding))
        return self._replace(pairs=pairs, padding=padding)

    def sample(self, index: int) -> Mask:
        """Of a mask without `sequences`, as is `corner`."""
        return self.with_arrays(lambda part: part[index : index + 1] if len(part) > 1 else part)

    def corner(self, queries: int, keys: int) -> Mask:
        return self.with_arrays(lambda part: part[:, :, :queries, :keys])._replace(queries=queries, keys=keys)

    def of_queries(self, start: int, stop: int) -> Mask:
        """They keep their positions."""
        cut = self.with_arrays(lambda part: _rows(part, start, stop))
        return cut._replace(queries=stop - start, sequences=self.spans.of_queries(start, stop))

    def positions(self, start: int, stop: int) -> Array:
        """[B or 1, stop - start]: the key at which each of these queries stands."""
        spans = self.spans.of_queries(start, stop)
        found: Array = spans.first_key + spans.query_index + self.shift
        return found + spans.key_count - spans.query_count if self.align_end else found

    def _key_range(self, start: int, stop: int) -> tuple[Array, Array] | None:
        """[B or 1, 1, stop - start or 1, 1]: the first and the last key that all but the arrays allow. None for all."""
        if not (self.causal or self.has_window or self.sequences):
            return None
        spans, here = self.spans.of_queries(start, stop), self.positions(start, stop)
        first, last = spans.first_key, spans.first_key + spans.key_count - 1
        if self.left is not None:
            first = np.maximum(first, here - self.left)
        if (right := 0 if self.causal else self.right) is not None:
            last = np.minimum(last, here + right)
        return first[:, None, :, None], last[:, None, :, None]

    def bias(self, start: int, stop: int) -> Array | None:
        """What is added to the scores of these queries, in float64: [B or 1, H or 1, stop - start or 1, S]."""
        parts = [_rows(part, start, stop) for part in self.arrays]
        if allowed := self._key_range(start, stop):
            keys = np.arange(self.keys)
            parts += [keys < allowed[0], keys > allowed[1]]
        if not parts:
            return None
        total = np.zeros(np.broadcast_shapes(*(part.shape for part in parts)))
        for part in parts:
            if part.dtype == bool:
                np.copyto(total, -np.inf, where=part)
            else:
                total += part
        return total

    def highest_bias(self, among: Array | None = None) -> Array:
        """[B or 1, H or 1, L]: the most that each query adds to any key's score, or to those `among` [B or 1, S]."""
        if not self.arrays and among is None:
            first, last = self._key_range(0, self.queries) or (np.zeros((1, 1, 1, 1)),) * 2
            return np.where(first <= last, np.zeros((self.queries, 1)), -np.inf)[..., 0]
        found = []
        for start, stop in blocks(self.queries, max(self.planes, 0 if among is None else len(among)) * self.keys):
            if (bias := self.bias(start, stop)) is None:
                bias = np.zeros((1, 1, 1, self.keys))
            highest = (bias if among is None else np.where(among[:, None, None], bias, -np.inf)).max(-1)
            found.append(np.broadcast_to(highest, (*highest.shape[:2], stop - start)))
        return np.concatenate(found, -1)


def _rows(part: Array, start: int, stop: int) -> Array:
    return part[:, :, start:stop] if part.shape[2] > 1 else part


def blocks(queries: int, elements_per_query: int, *, large: bool = False) -> Iterator[tuple[int, int]]:
    """Ranges of queries whose scores take little memory.

    `large` ones have over 32 MiB even in float32, which glibc returns to the system once they are freed. Smaller ones
    stay in its heap, where the nodes of a backward pass keep them from being used again.
    """
    step = 4 * BLOCK_ELEMENTS // elements_per_query + 1 if large else BLOCK_ELEMENTS // elements_per_query
    step = max(16, step)
    return ((start, min(start + step, queries)) for start in range(0, queries, step))


def hidden(part: Array) -> Array:
    return part if part.dtype == bool else part <= HIDING_BIAS


def blinding_bias(precision: str) -> float:
    """A query whose every mask value is this low counts as seeing no key.

    In 16 bits, -1000 swamps the scores. float32 still computes such rows well, and a long ALiBi bias has them, so there
    the limit lies just above -10,000, the smallest value in common use for "hidden".
    """
    return -9e3 if precision in ("float32", "float64") else HIDING_BIAS


def overflowing_bias(precision: str) -> float:
    """An additive mask value this low becomes -inf in the precision, by itself or once a score is added."""
    return -6e4 if precision == "float16" else -math.inf
