"""The exact outputs of a case, and ever better estimates of the noise around them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..cases.case import Case, Output
from ..cases.precision import FORMATS, Array
from ..reference import forward
from ..reference.run import Patch
from ..reference.tensors import Tensors
from .noise import Noise

RUNS = (1, 4, 16, 64)
BATCH_ELEMENTS = 2**20  # of the largest tensor when runs go together


class Level(NamedTuple):
    runs: int  # 0 for the estimate that needs no noisy run
    sigma: dict[str, Array]


def token_rms(values: Array) -> Array:
    rms: Array = np.sqrt(np.square(values).sum(-1, keepdims=True) / values.shape[-1])
    return rms


def working_type(case: Case) -> torch.dtype:
    return torch.float64 if case.settings.precision == "float64" else torch.float32


class Expectation:
    """Of the case as it is stated or, with `changes`, of a changed model. It never looks at the user's outputs."""

    def __init__(self, case: Case, changes: Sequence[Patch] = (), tensors: Tensors | None = None) -> None:
        self.case, self.changes = case, tuple(changes)
        self._tensors = tensors or Tensors(case.weights)
        self.exact = (
            forward.by_equations(case, self._tensors, changes) if changes else forward.exact(case, self._tensors)
        )
        self._levels: list[Level] = []
        self._squares: dict[str, Array] = {}
        self._noise: Noise | None = None

    def levels(self) -> Iterator[Level]:
        """Computed one by one as they are asked for, and kept."""
        for index, runs in enumerate((0, *RUNS)):
            if index == len(self._levels):
                if runs:
                    self._add_runs(runs - self._levels[-1].runs)
                self._levels.append(Level(runs, {out.name: self._sigma(out, runs) for out in self.case.outputs}))
            yield self._levels[index]

    def best_level(self) -> Level:
        """The best estimate so far, from at least one noisy run."""
        return self._levels[-1] if len(self._levels) > 1 else next(level for level in self.levels() if level.runs)

    def _sigma(self, output: Output, runs: int) -> Array:
        exact = np.abs(self.exact[output.name])
        u, tiny = FORMATS[self.case.settings.precision]
        if not runs:
            free: Array = np.maximum(exact, np.maximum(token_rms(exact), tiny)) * (2 * u)
            return free
        if output.stored and FORMATS[output.stored.type].roundoff > u:  # stored narrower than it was computed
            u, tiny = FORMATS[output.stored.type]
        sigma = np.sqrt(self._squares[output.name] / runs)
        floor = token_rms(sigma)
        if output.role == "weight gradient":  # its rows are no tokens: all sum over the same ones
            floor = np.maximum(floor, token_rms(sigma.reshape(-1)))
        if output.is_gradient and exact.max() < u * tiny:  # the subnormal terms of a zero all round the same way
            floor = np.maximum(floor, tiny)
        sigma = np.maximum(np.maximum(sigma, floor), np.maximum(exact, tiny) * u)
        return np.asarray(sigma)

    def _add_runs(self, count: int) -> None:
        case, dims = self.case, self.case.dims
        self._noise = self._noise or Noise(case)
        keys = max(dims.queries, dims.keys)
        widest = max(dims.heads * keys, 4 * dims.width, *(exact.shape[-1] for exact in self.exact.values()))
        # Runs that go together would sum their weights' gradients.
        together = 1 if case.wants_gradients else max(1, BATCH_ELEMENTS // (dims.batch * keys * widest))
        for done in range(0, count, together):
            patches = [*self.changes, *self._noise.patches(min(together, count - done))]
            for name, noisy in forward.by_equations(case, self._tensors, patches, working_type(case)).items():
                exact = self.exact[name]
                squares = np.square(noisy - exact).reshape(-1, *exact.shape).sum(0)
                self._squares[name] = self._squares[name] + squares if name in self._squares else squares
