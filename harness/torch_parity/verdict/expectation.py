"""The exact outputs of a case, and ever better estimates of the noise around them."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..formats.precision import FORMATS, Array, round_to
from ..models import evaluate
from ..models.model import Case
from ..models.outputs import Output
from ..models.tensors import Tensors
from ..numerics.run import Patch
from .backward_noise import BackwardNoise
from .choices import Choices
from .int8_noise import Int8Noise
from .noise import ForwardNoise
from .rounding import Rounding
from .scale import ordinary_rms, token_rms, usual_channel_ratios

# The noisy runs behind each estimate, and whether they include drift. Drift only widens the noise, so an output that
# passes without it saves its measurement.
STAGES = ((0, False), (1, False), (1, True), (4, True), (16, True), (64, True))
FREE_ROUNDINGS = 2  # the first estimate: no implementation is expected to do better than this
STEADY_RUNS = 16  # with fewer, the noise of an outlier channel is taken from all of its tokens
# By the number of runs, the share of an element's own estimate that an early pass may trust. With that pass's margin,
# it exceeds the true noise in about one element of 100,000.
SURE_SHARE = {1: 0.3, 4: 0.45, 16: 0.6}
BATCH_ELEMENTS = 2**20  # of the largest tensor when runs go together


class Level(NamedTuple):
    """One estimate of the noise: a standard deviation for each element of each output."""

    runs: int  # 0 for the estimate that needs no noisy run
    has_drift: bool
    sigma: dict[str, Array]
    sure_share: dict[str, Array]  # of sigma, without what a few runs may have added to one element by luck


def working_type(case: Case) -> torch.dtype:
    return torch.float64 if case.settings.precision == "float64" else torch.float32


class Expectation:
    """Of the case as it is stated or, with `changes`, of a changed model. It never depends on the user's errors."""

    def __init__(self, case: Case, changes: Sequence[Patch] = (), tensors: Tensors | None = None) -> None:
        self.case, self.changes = case, tuple(changes)
        self.tensors = tensors or Tensors(case.weights)
        self.choices = Choices(case)
        if changes:
            self.exact = evaluate.by_equations(case, self.tensors, [*changes, *self.choices.recording()])
        else:
            self.exact = evaluate.exact(case, self.tensors, self.choices.recording())
        self._levels: list[Level] = []
        self._runs = 0
        self._squares: dict[str, Array] = {}
        self._rounding: Rounding | None = None

    def narrowed(self, case: Case) -> Expectation:
        """For a case with fewer of these outputs. It keeps what is known of them."""
        other = copy.copy(self)
        other.case, other._levels, other._squares = case, list(self._levels), dict(self._squares)
        other.exact = {output.name: self.exact[output.name] for output in case.outputs}
        return other

    def levels(self) -> Iterator[Level]:
        """Computed one by one as they are asked for, and kept."""
        for index, (runs, has_drift) in enumerate(STAGES):
            if index == len(self._levels):
                if has_drift:
                    self._measure_drift()
                self._add_runs(runs - self._runs)
                level = Level(runs, has_drift, {}, {})
                for output in self.case.outputs:
                    level.sigma[output.name], level.sure_share[output.name] = self._estimate(output)
                self._levels.append(level)
            yield self._levels[index]

    def best_level(self) -> Level:
        """The best estimate so far, from at least one noisy run."""
        return self._levels[-1] if len(self._levels) > 1 else next(level for level in self.levels() if level.runs)

    def deviations(self, count: int) -> Iterator[dict[str, Array]]:
        """How far `count` new noisy runs land from each output. They come in batches, along a first axis."""
        case, dims = self.case, self.case.dims
        keys = max(dims.queries, dims.keys)
        widest = max(dims.heads * keys, 4 * dims.width, *(exact.shape[-1] for exact in self.exact.values()))
        # Runs that go together would sum their weights' gradients.
        together = (
            1
            if case.wants_gradients or not case.model.runs_together
            else max(1, BATCH_ELEMENTS // (dims.batch * keys * widest))
        )
        for done in range(0, count, together):
            noisy = self._noisy_runs(min(together, count - done))
            yield {name: (noisy[name] - exact).reshape(-1, *exact.shape) for name, exact in self.exact.items()}

    def _noisy_runs(self, count: int) -> dict[str, Array]:
        case, dims = self.case, self.case.dims
        self._rounding = self._rounding or Rounding(case.settings)
        self._rounding.drifts.rewind()
        patches = [*self.changes, *self.choices.replaying()]
        noise = ForwardNoise(self._rounding, count if case.model.runs_together else None)
        patches += noise.patches() + (noise.weight_patches() if case.weights.keeps_types else [])
        patches += Int8Noise(self._rounding, case.settings, case.weights).patches()
        if case.wants_gradients:
            tokens = dims.batch * max(dims.queries, dims.keys)
            patches += BackwardNoise(self._rounding, tokens, dims.head_dim).patches()
        return evaluate.by_equations(case, self.tensors, patches, working_type(case))

    def _add_runs(self, count: int) -> None:
        for batch in self.deviations(count):
            for name, deviations in batch.items():
                self._squares[name] = self._squares.get(name, 0) + np.square(deviations).sum(0)
        self._runs += count

    def _measure_drift(self) -> None:
        assert self._rounding, "a stage without drift comes first"
        drifts = self._rounding.drifts
        if drifts.state == "unmeasured":
            drifts.state = "measuring"
            self._noisy_runs(1)
            drifts.state = "measured"
            if drifts.found_any:  # the runs so far were too quiet
                self._runs, self._squares = 0, {}

    def _estimate(self, output: Output) -> tuple[Array, Array]:
        """Its sigma, and the share of that which is sure."""
        exact = np.abs(self.exact[output.name])
        u, tiny = FORMATS[_last_computed_type(self.case, output)]
        if not self._runs:
            free: Array = np.maximum(exact, np.maximum(_row_floor(output, exact), tiny)) * (FREE_ROUNDINGS * u)
            return np.maximum(free, _flushed(self.case)), np.ones(1)
        if output.stored and FORMATS[output.stored.type].roundoff > u:  # stored narrower than it was computed
            u, tiny = FORMATS[output.stored.type]
        sigma = np.sqrt(self._squares[output.name] / self._runs)
        floor = _row_floor(output, sigma)
        if output.role == "tokens" and self._runs < STEADY_RUNS:
            floor = floor * np.maximum(1, usual_channel_ratios(output.unmasked(sigma), floor))
        if output.role == "weight gradient":  # its rows are no tokens: all sum over the same ones
            floor = np.maximum(floor, token_rms(sigma.reshape(-1)))
        if output.is_gradient and exact.max() < u * tiny:  # the subnormal terms of a zero all round the same way
            floor = np.maximum(floor, tiny)
        floor = np.maximum(np.maximum(floor, _flushed(self.case)), np.maximum(exact, tiny) * u)
        sigma = np.maximum(sigma, floor)
        # Every level is kept, and logits can be large, so the share has few bits.
        return sigma, np.maximum(floor / sigma, SURE_SHARE.get(self._runs, 1)).astype(np.float16)


def _last_computed_type(case: Case, output: Output) -> str:
    """The case's precision, but for an lse that has more digits than that."""
    precision, values = case.settings.precision, output.values
    if output.role != "row statistic" or values is None or precision == "float64":
        return precision
    return precision if np.array_equal(values, round_to(values, precision), equal_nan=True) else "float32"


def _flushed(case: Case) -> float:
    """GPUs and fast exps flush subnormal numbers to zero, so a sum may lose one such term for each key."""
    return torch.finfo(working_type(case)).smallest_normal * case.dims.keys


def _row_floor(output: Output, sizes: Array) -> Array:
    """An element that is small by chance was summed from terms like its neighbours', and errs as they do."""
    if output.role in ("attention", "weight gradient"):  # such rows may be mostly zeros, and have no outliers
        return token_rms(sizes)
    return ordinary_rms(output.unmasked(sizes))
