"""Which keys each query sees."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..formats.precision import Array

HIDING_BIAS = -1e3  # an additive entry this low stands for "hidden"
BLOCK_ELEMENTS = 2**22


class Mask(NamedTuple):
    """The parts stay apart, so that the whole L x S matrix is never built. True hides; a float is added."""

    queries: int
    keys: int
    pairs: Array | None = None  # [B or 1, H or 1, L or 1, S]
    padding: Array | None = None  # [B or 1, 1, 1, S]
    causal: bool = False
    offset: int = 0  # query i stands at key i + offset
    window: int = 0

    @property
    def arrays(self) -> list[Array]:
        return [part for part in (self.pairs, self.padding) if part is not None]

    @property
    def planes(self) -> int:
        """How many different L x S matrices it holds."""
        return math.prod(max((part.shape[axis] for part in self.arrays), default=1) for axis in (0, 1))

    def with_arrays(self, change: Callable[[Array], Array | None]) -> "Mask":
        pairs, padding = (None if part is None else change(part) for part in (self.pairs, self.padding))
        return self._replace(pairs=pairs, padding=padding)

    def sample(self, index: int) -> "Mask":
        return self.with_arrays(lambda part: part[index : index + 1] if len(part) > 1 else part)

    def corner(self, queries: int, keys: int) -> "Mask":
        return self.with_arrays(lambda part: part[:, :, :queries, :keys])._replace(queries=queries, keys=keys)

    def bias(self, start: int, stop: int) -> Array | None:
        """What is added to the scores of these queries, in float64: [B or 1, H or 1, stop - start or 1, S]."""
        parts = [part[:, :, start:stop] if part.shape[2] > 1 else part for part in self.arrays]
        if self.causal or self.window:
            here = np.arange(start + self.offset, stop + self.offset).reshape(1, 1, -1, 1)
            keys = np.arange(self.keys)
            parts.append(keys > (here if self.causal else here + self.window - 1))
            if self.window:
                parts.append(keys <= here - self.window)
        if not parts:
            return None
        total = np.zeros(np.broadcast_shapes(*(part.shape for part in parts)))
        for part in parts:
            if part.dtype == bool:
                np.copyto(total, -np.inf, where=part)
            else:
                total += part
        return total

    def undefined_rows(self, undefined_keys: Array | None, has_spare_key: bool, hiding: float) -> Array:
        """[B or 1, L]: the queries that, in some head, see no key, or see one whose own row has no right answer."""
        if undefined_keys is not None and not undefined_keys.any():
            undefined_keys = None
        if undefined_keys is None and (has_spare_key or not (self.arrays or self.offset < 0 or self.window)):
            return np.zeros((1, self.queries), bool)
        found = []
        for start, stop in blocks(self.queries, self.planes * self.keys):
            bias = self.bias(start, stop)
            seen = np.ones((1, 1, 1, self.keys), bool) if bias is None else bias > hiding
            rows = np.asarray(~seen.any(-1) & (not has_spare_key))
            if undefined_keys is not None:
                rows = rows | (seen & undefined_keys[:, None, None]).any(-1)
            found.append(np.broadcast_to(rows.any(1), (len(rows), stop - start)))
        return np.concatenate(found, 1)


def blocks(queries: int, elements_per_query: int) -> Iterator[tuple[int, int]]:
    """Ranges of queries whose scores take little memory."""
    step = max(16, BLOCK_ELEMENTS // elements_per_query)
    return ((start, min(start + step, queries)) for start in range(0, queries, step))


def hidden(part: Array) -> Array:
    return part if part.dtype == bool else part <= HIDING_BIAS


def overflowing_bias(precision: str) -> float:
    """An additive mask value this low becomes -inf in the precision, by itself or once a score is added."""
    return -6e4 if precision == "float16" else -math.inf
