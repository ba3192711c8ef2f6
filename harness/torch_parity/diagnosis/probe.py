"""Runs a case with changes, and measures how near each result comes to the user's output."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import Array
from ..models import evaluate
from ..models.model import Case
from ..models.outputs import Output
from ..models.tensors import Tensors
from ..numerics import steps
from ..numerics.run import Patch, Step
from ..numerics.tap import Watcher
from ..verdict.expectation import Expectation, working_type
from ..verdict.judge import MAX_Z, affordable_runs, allclose_tolerance, difference, judge, uses_allclose
from .causes.entry import Cause, Variant

KEPT_BYTES = 2**30  # of weights that stay in memory from one trial to the next
LARGE_MODEL = 2**21  # parameters, from which trials run in float32
COSTLY = 50e6  # the work of one run, from which they do too
BROKEN = 1e15  # the distance of an element that is finite on one side only, and the most for any
MATCH_SCORE = 0.7  # correct code stays below this, so a model that only just passes is a near miss, not the cause
NEARLY_ALL = 0.2  # a change that leaves this share of the error accounts for nearly all of it
ONE_TOKEN_FIT = 0.01  # with no other token to confirm it, a fitted number may leave only this share
VANISHING = 1e-8  # beside the usual noise: a row that small is below one rounding of the others
# Another fault undoes a move of ten times the limit in under a tenth of the elements: hardly ever in most of eight.
FAR_MOVE, FEWEST_MOVED = 10 * MAX_Z, 8
SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)

Fault = tuple[Cause, Variant]


class Trial(NamedTuple):
    faults: tuple[Fault, ...]
    distance: float  # from the user's output, in units of the unchanged model's noise
    effect: float = 0  # the distance from the unchanged model's output
    alignment: float = 0  # the cosine between the user's error and the change's
    blind_rows: bool = False  # some query saw no key
    spoils: bool = False  # most of what it moves far is right in the user's output

    @property
    def patches(self) -> list[Patch]:
        return [patch for _, variant in self.faults for patch in variant.patches]


def try_changes(
    case: Case, tensors: Tensors, patches: Sequence[Patch], dtype: torch.dtype, watch: Watcher | None = None
) -> dict[str, Array] | None:
    """The outputs, or None if the changes do not fit this case's shapes, as when weights of two sizes are exchanged."""
    try:
        return evaluate.by_equations(case, tensors, patches, dtype, watch)
    except SHAPE_ERRORS:
        return None


def _norm(z: Array) -> float:
    """Between the RMS and the maximum, so that an error in a few elements counts."""
    squares = np.square(z)
    return float(np.square(squares).mean() ** 0.25)


def _unit(expectation: Expectation, output: Output) -> Array:
    """A row that is all but zero has no noise, so every trial that misses it by a rounding would be equally far."""
    sigma = expectation.best_level().sigma[output.name]
    if output.role != "tokens":
        return sigma
    usual = np.sqrt(np.square(sigma).mean())
    return np.where(sigma < VANISHING * usual, usual, sigma)


class Probe:
    def __init__(self, expectation: Expectation) -> None:
        case = self.case = expectation.case
        self.tensors = Tensors(case.weights, KEPT_BYTES)
        self.runs = 0
        self._exact = expectation.exact
        self._dtype = working_type(case) if case.weights.size > LARGE_MODEL or case.work > COSTLY else torch.float64
        if uses_allclose(case):
            units = [allclose_tolerance(case, self._exact[output.name]) / MAX_Z for output in case.outputs]
        else:
            units = [_unit(expectation, output) for output in case.outputs]
        self._unit = np.concatenate([unit.reshape(-1) for unit in units])
        self._values = {
            output.name: output.values.astype(np.float64) for output in case.outputs if output.values is not None
        }
        self.error = self._residual(self._exact)
        self.distance = _norm(self.error)
        # How many elements the error is spread over: so many would have to agree by chance.
        self.spread = float(np.square(self.error).sum() ** 2 / np.square(np.square(self.error)).sum())

    def _residual(self, outputs: dict[str, Array]) -> Array:
        errors = [difference(out, self._values[out.name], outputs[out.name]).reshape(-1) for out in self.case.outputs]
        z: Array = np.concatenate(errors) / self._unit
        return z if np.abs(z).max() < BROKEN else np.nan_to_num(z, nan=0).clip(-BROKEN, BROKEN)

    def residual(self, patches: Sequence[Patch]) -> Array | None:
        """The user's output minus the changed model's, in units of noise."""
        self.runs += 1
        outputs = try_changes(self.case, self.tensors, patches, self._dtype)
        if outputs is None or any(outputs[name].shape != exact.shape for name, exact in self._exact.items()):
            return None
        return self._residual(outputs)

    def trial(self, *faults: Fault) -> Trial:
        blind: list[bool] = []

        def watch(step: Step, bias: Tensor, precision: str) -> Tensor:
            opened: Tensor = step(bias, precision)
            blind.append(opened is not bias)
            return opened

        trial = Trial(faults, math.inf)
        if (residual := self.residual([*trial.patches, Patch(steps.open_blind_rows, watch)])) is None:
            return trial
        moved = self.error - residual
        lengths = math.sqrt(np.square(moved).sum() * np.square(self.error).sum())
        alignment = float((moved * self.error).sum() / lengths) if lengths else 0
        blind_rows = any(blind) or residual.max() >= BROKEN
        return Trial(faults, _norm(residual), _norm(moved), alignment, blind_rows, self._spoils(moved))

    def _spoils(self, moved: Array) -> bool:
        errors = self.error[np.abs(moved) > FAR_MOVE]
        return errors.size >= FEWEST_MOVED and bool(np.count_nonzero(np.abs(errors) < MAX_Z) > errors.size / 2)

    def reproduces(self, trial: Trial, case: Case) -> bool:
        """Whether the user's outputs of `case` are within the changed model's own noise."""
        aim = 1 if uses_allclose(case) else MATCH_SCORE
        try:
            comparisons = judge(
                Expectation(case, trial.patches, self.tensors), aim=aim, most_runs=affordable_runs(case)
            )
        except SHAPE_ERRORS:
            return False
        # Where the changed model is too noisy to prove anything, the change must account for nearly all of the error.
        good = ("pass", "inconclusive") if trial.distance < NEARLY_ALL * self.distance else ("pass",)
        return all(
            one.status in good and one.score <= aim and one.error is not None and np.isfinite(one.error).all()
            for one in comparisons
        )

    def holds_elsewhere(self, trial: Trial) -> bool:
        """A fitted number can absorb the error of the worst token, whatever its cause, but not that of the others."""
        if (residual := self.residual(trial.patches)) is None:
            return False
        widths = [(exact.size // exact.shape[-1], exact.shape[-1]) for exact in self._exact.values()]
        token = np.concatenate([np.full(count, width) for count, width in widths])
        token = np.repeat(np.arange(len(token)), token)
        others = token != np.bincount(token, np.square(self.error)).argmax()
        if not others.any():
            return self.spread > 2 and trial.distance < ONE_TOKEN_FIT * self.distance
        return _norm(residual[others]) < _norm(self.error[others]) / 2
