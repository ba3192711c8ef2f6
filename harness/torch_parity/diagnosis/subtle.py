"""Finds a known fault that is smaller than the noise allows, but fits the error far better than rounding does.

The score asks how large an error is. This asks which way it points: rounding errors are independent, so they almost
never line up with the effect of a fault. The test can only turn a pass into a failure.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..formats.precision import FORMATS, Array, round_to
from ..models.model import Case
from ..models.tensors import Tensors
from ..numerics import steps
from ..numerics.run import Patch, Step
from ..verdict.expectation import Expectation
from ..verdict.judge import Comparison, difference, rms_of_compared, uses_allclose
from .causes import causes_of
from .causes.entry import Variant
from .causes.rounding import PRECISION
from .probe import Fault, Trial, try_changes
from .search import faults_of

# Searching costs many runs, so it depends on the error's RMS, as a share of the noise. Nearly all correct code stays
# below this, so above it every fault is tried.
UNUSUAL = 0.5
UNUSUAL_WITH_INT8 = 0.75  # that noise has little margin, so correct code is near 0.67; nothing is tried below
# Below that, only the faults that are often so small are tried, down to what optimised libraries reach. An error of a
# few roundings, which passed without a noisy run, must also be above what most correct code has.
ABOVE_BEST, ABOVE_TYPICAL = 0.15, 0.35
# Such an error is looked at only if its RMS is this many times the first estimate of the noise. Beside a 16-bit
# rounding there is room for a fault; beside a float32 one there is little.
SUSPICIOUS_IN_16_BITS, SUSPICIOUS = 0.4, 1.5
# The work allowed, in the nanoseconds of `Case.work`; and the runs that even a large case gets, for the subtlest
# faults.
MOST_WORK, FEWEST_RUNS = 60e6, 10
SCREENED_TOKENS = 512
MOST_MODULE_WORK = 0.5e9  # a large module gets those runs only as far as they fit in this
# Taking the fault's effect away must leave less than this share of the error's energy.
MOST_LEFT = 0.9
# The error along the effect, in standard deviations of what rounding puts there. Chance alone stays below 5; the
# rest is a margin for roundings that agree with each other in ways that this test does not know.
LEAST_SIGNIFICANCE = 12
# A fault's whole effect is in the output. A coincidence has any size, so one that is further from 1 is refused.
SIZE_TOLERANCE = 0.3
FEWEST_ELEMENTS = 4  # that the effect is spread over
FEWEST_NARROW_VALUES = 32  # each fits bfloat16 by a chance of 1 in 8
NOISY_RUNS = 16  # to measure what rounding puts along the effect; a large case gets a quarter of them


class Finding(NamedTuple):
    output: str
    trials: list[Trial]  # the faults that fit, the best first


def find_subtle_fault(expectation: Expectation, comparisons: list[Comparison]) -> Finding | None:
    case = expectation.case
    if any(one.status == "fail" for one in comparisons):
        return None
    if narrower := _narrower_than_stated(expectation, comparisons):
        return narrower
    suspects = [one for one in comparisons if one.output.role == "tokens" and _is_suspicious(expectation, one)]
    if not suspects or uses_allclose(case):
        return None
    test = _Test(expectation, suspects[0])
    has_int8 = case.settings.int8_inputs or case.settings.int8_cache
    if test.size < (UNUSUAL_WITH_INT8 if has_int8 else ABOVE_BEST if suspects[0].runs else ABOVE_TYPICAL):
        return None
    causes = [cause for cause in causes_of(case) if cause is not PRECISION and (cause.subtle or test.size > UNUSUAL)]
    # Rare forms of a fault are those that an audit leaves out.
    faults = sorted(faults_of(test.case, causes), key=lambda fault: not fault[0].subtle or fault[1].audited_as is None)
    runs = max(FEWEST_RUNS, int(MOST_WORK / test.case.work))
    if case.model.survey and case.work > MOST_WORK:  # it cannot be cut into layers or tokens
        runs = min(runs, int(MOST_MODULE_WORK / case.work)) if test.size > UNUSUAL else 0
    fitting = list(test.fitting(faults[:runs]))
    if not fitting:
        return None
    best = min(trial.distance for trial in fitting)
    # Those that leave nearly as little of the error cannot be told from the best.
    equals = sorted((trial for trial in fitting if trial.distance < 1.05 * best), key=lambda trial: trial.distance)
    return Finding(suspects[0].output.name, equals)


def _narrower_than_stated(expectation: Expectation, comparisons: list[Comparison]) -> Finding | None:
    """bfloat16's roundings can hide in the noise of float16 and tf32, but its values give it away."""
    precision = expectation.case.settings.precision
    if precision not in ("float16", "tf32") or uses_allclose(expectation.case):
        return None
    for output in (one.output for one in comparisons if one.output.role == "tokens" and one.status == "pass"):
        assert output.values is not None and output.stored is not None
        values = output.values.astype(np.float32)
        if output.stored.type == "bfloat16" or not np.array_equal(values, round_to(values, "bfloat16")):
            continue
        exact = round_to(expectation.exact[output.name], precision)
        telling = (exact != round_to(exact, "bfloat16")) & output.compared_in(exact.shape)
        if len(np.unique(values[telling])) >= FEWEST_NARROW_VALUES:
            variant = Variant("values are rounded to bfloat16 along the way", (), {"precision": "bfloat16"})
            return Finding(output.name, [Trial(((PRECISION, variant),), 0)])
    return None


def _is_suspicious(expectation: Expectation, comparison: Comparison) -> bool:
    case = expectation.case
    if comparison.status != "pass" or comparison.z is None:
        return False
    if comparison.runs:
        return True
    is_narrow = FORMATS[case.settings.precision].roundoff > FORMATS["float32"].roundoff
    return rms_of_compared(comparison.output, comparison.z) > (SUSPICIOUS_IN_16_BITS if is_narrow else SUSPICIOUS)


def _energy(values: Array) -> float:
    return float(np.square(values).sum())


def _spread(effect: Array, rest: Array) -> float:
    """How many elements would have to agree by chance: those that carry the effect, or that stand out of the rest."""
    carrying = _energy(effect) ** 2 / _energy(np.square(effect))
    standing_out = int((np.square(effect) > 4 * np.square(rest).mean()).sum())
    return max(carrying, standing_out)


class _Test:
    """Errors and effects are [tokens, channels], in units of noise."""

    def __init__(self, expectation: Expectation, comparison: Comparison) -> None:
        output, case = comparison.output, expectation.case
        assert comparison.error is not None
        self.case = case.with_outputs([output])
        self._expectation, self._name = expectation, output.name
        self._tensors = expectation.tensors if case.model.survey else Tensors(case.weights, 2**28)
        self._rows = output.compared_in(comparison.error.shape)[..., 0]
        self._unit = expectation.best_level().sigma[output.name][self._rows]
        self._error = comparison.error[self._rows] / self._unit
        self._absolute_error = comparison.error[self._rows]
        self.size = math.sqrt(_energy(self._error) / max(self._error.size, 1))

    def _effect(self, patches: Sequence[Patch]) -> Array | None:
        """In float64: a float32 run would share its roundings with a user's float32 torch."""
        exact = self._expectation.exact[self._name]
        outputs = try_changes(self.case, self._tensors, patches, torch.float64)
        if outputs is None or outputs[self._name].shape != exact.shape:
            return None
        effect: Array = (outputs[self._name] - exact)[self._rows] / self._unit
        return effect

    def fitting(self, faults: list[Fault]) -> Iterator[Trial]:
        for fault in faults:
            if fault[0].subtle and not self._helps_first_tokens(fault[1].patches):
                continue
            effect = self._effect(fault[1].patches)
            if effect is None or not _energy(self._error - effect) < MOST_LEFT * _energy(self._error):
                continue
            if self._is_significant(effect) and not self._is_truncation(effect):
                yield Trial((fault,), _energy(self._error - effect))

    @functools.cached_property
    def _first_tokens(self) -> Case | None:
        is_long = self.case.work > MOST_WORK and self.case.dims.queries > 2 * SCREENED_TOKENS
        return self.case.model.shortened(self.case, 0, SCREENED_TOKENS) if is_long else None

    def _helps_first_tokens(self, patches: Sequence[Patch]) -> bool:
        """A fault of a norm or an activation is in every token, so the start of a long sequence can rule it out."""
        if (short := self._first_tokens) is None:
            return True
        if (outputs := try_changes(short, self._tensors, patches, torch.float64)) is None:
            return False
        (output,) = short.outputs
        assert output.values is not None
        exact = self._expectation.exact[self._name][..., :SCREENED_TOKENS, :]
        unit = self._expectation.best_level().sigma[self._name][..., :SCREENED_TOKENS, :]
        before, after = (_energy(difference(output, output.values, one) / unit) for one in (exact, outputs[self._name]))
        return not after > before

    def _is_significant(self, effect: Array) -> bool:
        size, rest = _energy(effect), self._error - effect
        along = float((self._error * effect).sum())
        if _spread(effect, rest) < FEWEST_ELEMENTS or abs(along / size - 1) > SIZE_TOLERANCE:
            return False
        by_noise = _energy((self._noise * effect).sum((1, 2))) / _energy(self._noise) * _energy(rest)
        # Equal tokens have equal errors, which are one piece of evidence, not several.
        variance = by_noise * rest.size / len(np.unique(self._absolute_error))
        # Real roundings can also agree within a token, or within a channel, where those of noisy runs do not.
        for axis in 0, 1:
            if len(sums := (rest * effect).sum(axis)) > 1:
                variance = max(variance, _energy(sums))
        return bool(along**2 > LEAST_SIGNIFICANCE**2 * variance)

    @functools.cached_property
    def _noise(self) -> Array:
        """[runs, tokens, channels]."""
        batches = self._expectation.deviations(NOISY_RUNS if self.case.is_small else NOISY_RUNS // 4)
        return np.concatenate([batch[self._name][:, self._rows] / self._unit for batch in batches])

    def _is_truncation(self, effect: Array) -> bool:
        """Code that cuts bits off, or whose rsqrt is always low, shrinks its values much as some faults do."""
        settings = self.case.settings
        roundoff = FORMATS[settings.precision].roundoff

        def shrunk(share: float) -> Step:
            def wrap(step: Step, *arguments: Any) -> Any:
                return step(*arguments) * (1 - share)

            return wrap

        stored = steps.linear, steps.softmax, steps.mix, steps.affine, steps.activate, steps.residual
        biases = [[Patch(step, shrunk(2 * roundoff))] for step in stored]
        biases.append([Patch(steps.normalize, shrunk(max(settings.function_error, 2 * roundoff)))])
        directions = np.stack(
            [np.ravel(found) for patches in biases if (found := self._effect(patches)) is not None], 1
        )

        def left_of(error: Array) -> float:
            shares = np.linalg.lstsq(directions, error.ravel())[0].clip(-1, 1)
            return min(_energy(error.ravel() - directions @ shares), _energy(error))

        return left_of(self._error - effect) > MOST_LEFT * left_of(self._error)
