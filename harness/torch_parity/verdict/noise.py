"""Patches that make the forward pass round as a correct but careless implementation might.

Each step's result moves by a random amount as large as one rounding. A method whose name ends in `_error` is one
further term. docs/verdict.md says which real code needs each, and tests/test_noise_terms.py holds that code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats.precision import FORMATS, round_to
from ..numerics import steps
from ..numerics.masks import HIDING_BIAS
from ..numerics.run import Patch, Step
from ..settings.keys import Settings
from .rounding import Error, Rounding, combined

# ggml sums attention's values in float16. This share of a float16 sum's error passes its short sequences, and still
# shows one lost key of 2,048. Longer ones need `accumulator = "float16"`.
FLOAT16_SUM_SHARE = 0.2
# Beyond this, erf and tanh are exactly 1 or -1, and leave nothing to cancel.
SATURATED = 4


class ForwardNoise:
    def __init__(self, rounding: Rounding, runs: int | None) -> None:
        """For `runs` independent runs at once, along a new first axis; or for one, without that axis."""
        self._rounding, self._runs = rounding, runs
        # Steps of one attention that follow each other hand these on.
        self._error_of_scores: Error = 0.0
        self._visible_keys: int | Tensor = 0
        self._masked_scores: Tensor | None = None
        self._error_of_sums_over_keys: Error = 0.0

    def patches(self) -> list[Patch]:
        return [
            Patch(steps.load, self._load),
            *(Patch(step, self._stored) for step in (steps.rotate, steps.multiply, steps.residual, steps.affine)),
            Patch(steps.linear, self._linear),
            Patch(steps.frequencies, self._frequencies),
            Patch(steps.angles, self._angles),
            Patch(steps.score, self._score),
            Patch(steps.soft_cap, self._soft_cap),
            Patch(steps.alibi, self._alibi),
            Patch(steps.log_sum_exp, self._log_sum_exp),
            Patch(steps.add_mask, self._add_mask),
            Patch(steps.softmax, self._softmax),
            Patch(steps.mix, self._mix),
            Patch(steps.mean, self._mean),
            Patch(steps.variance, self._variance),
            Patch(steps.normalize, self._normalize),
            Patch(steps.activate, self._activate),
            Patch(steps.store, self._store),
            Patch(steps.approximate, self._approximate),
            Patch(steps.summed, self._summed),
            Patch(steps.product, self._product),
            Patch(steps.frequency_table, self._frequency_table),
            Patch(steps.angle_table, self._angle_table),
        ]

    def _load(self, step: Step, x: Tensor) -> Tensor:
        return self._rounding.rounded(step(x) if self._runs is None else step(x).expand(self._runs, *x.shape))

    def _stored(self, step: Step, *arguments: Any) -> Tensor:
        return self._rounding.rounded(step(*arguments))

    # Matrix products

    def _linear(self, step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._rounding.rounded(step(x, weight, bias), self._linear_error(x, weight))

    def _linear_error(self, x: Tensor, weight: Tensor) -> Error:
        return combined(self._rounding.sum_error(x.shape[-1]), self._rounding.drift_of_products(x, weight))

    def _score(self, step: Step, q: Tensor, k: Tensor, scale: float) -> Tensor:
        self._error_of_scores = self._score_error(q, k)
        scores: Tensor = step(q, k, scale)
        return scores

    def _score_error(self, q: Tensor, k: Tensor) -> Error:
        return self._linear_error(q, k)

    # Rotary positions

    def _frequencies(self, step: Step, settings: Settings, head_dim: int) -> Tensor:
        exact: Tensor = step(settings, head_dim)
        return self._rounding.moved(exact.expand(self._runs or 1, 1, 1, 1, -1), exact, self._frequency_spread(exact))

    def _frequency_table(self, step: Step, frequencies: Tensor) -> Tensor:
        exact: Tensor = step(frequencies)
        return self._rounding.moved(exact, exact, self._frequency_spread(exact))

    def _frequency_spread(self, exact: Tensor) -> Error:
        return combined(self._frequency_cast_error(exact), self._frequency_power_error(exact))

    def _frequency_cast_error(self, exact: Tensor) -> Error:
        """A model that was cast as a whole holds its frequencies in its own type."""
        return torch.from_numpy(round_to(exact.numpy(), self._rounding.precision)) / exact - 1

    def _frequency_power_error(self, exact: Tensor) -> Error:
        """A power magnifies the rounding of its exponent by its own logarithm."""
        return self._rounding.register_roundoff * (1 - exact.log())

    def _angles(self, step: Step, *arguments: Any) -> Tensor:
        angle: Tensor = step(*arguments)
        return self._rounding.moved(angle, angle, self._angle_error())

    def _angle_table(self, step: Step, angle: Tensor) -> Tensor:
        """Its frequencies may have come in a form that was not recognised, so this has room for their error too."""
        return self._rounding.moved(step(angle), angle, 2 * self._angle_error())

    def _angle_error(self) -> Error:
        return self._rounding.register_roundoff

    # Attention

    def _soft_cap(self, step: Step, scores: Tensor, cap: float) -> Tensor:
        return self._rounding.moved(step(scores, cap), scores.new_tensor(cap), self._tanh_error())

    def _tanh_error(self) -> Error:
        """Computed as 1 - 2 / (exp(2x) + 1), it is off by a share of 1, however small it is."""
        return self._rounding.function_error

    def _alibi(self, step: Step, scores: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
        return self._rounding.moved(
            step(scores, slopes, offsets), slopes.detach()[:, None, None], self._alibi_error(scores)
        )

    def _alibi_error(self, scores: Tensor) -> Error:
        """Causal kernels add slope * key position, which is the same but for a constant, and far larger."""
        positions = torch.arange(scores.shape[-1], dtype=scores.dtype, device="cpu")
        return self._rounding.register_roundoff * positions

    def _add_mask(self, step: Step, scores: Tensor, bias: Tensor | None) -> Tensor:
        """The scores are rounded here, once, together with their mask."""
        masked = step(scores, bias)
        self._visible_keys = scores.shape[-1]
        if bias is not None:
            masked = masked.clamp_min(steps.LOWEST_SCORE)
            self._visible_keys = (bias > bias.amax(-1, keepdim=True) + HIDING_BIAS).sum(-1, True, dtype=scores.dtype)
        self._masked_scores = self._rounding.rounded(masked, self._error_of_scores)
        return self._masked_scores

    def _softmax(self, step: Step, scores: Tensor) -> Tensor:
        rounding = self._rounding
        exact: Tensor = step(scores)
        if self._runs is None and scores is not self._masked_scores:  # a module's own softmax, after its own mask
            self._visible_keys = (exact > 0).sum(-1, True, dtype=scores.dtype)
        self._masked_scores = None
        # The terms of the values' sum repeat, or vanish, only where the probabilities do.
        self._error_of_sums_over_keys = combined(rounding.sum_error(self._visible_keys), rounding.drift(exact))
        row_error = combined(self._log_sum_exp_error(scores), self._denominator_error())
        row_factor = (row_error * rounding.normal(*scores.shape[:-1], 1)).clamp_(-1, 1).exp_()
        return rounding.rounded(exact * row_factor, self._exp_error())

    def _log_sum_exp_error(self, scores: Tensor) -> Error:
        """In exp(score - logsumexp), the rounding of logsumexp becomes a factor on the whole row."""
        return scores.detach().amax(-1, keepdim=True).abs() * self._rounding.register_roundoff

    def _denominator_error(self) -> Error:
        return self._error_of_sums_over_keys

    def _exp_error(self) -> Error:
        return self._rounding.function_error

    def _log_sum_exp(self, step: Step, scores: Tensor) -> Tensor:
        """The relative error of a sum is the absolute error of its logarithm.

        Even 16-bit kernels keep it in float32. One that does not gets its last rounding from the type of its output.
        """
        rounding, lse = self._rounding, step(scores)[..., None]
        of_the_sum = combined(rounding.roundoff, self._denominator_error(), self._exp_error())
        return rounding.moved(
            lse, torch.ones_like(lse), combined(of_the_sum, lse.detach() * rounding.register_roundoff)
        )[..., 0]

    def _mix(self, step: Step, probabilities: Tensor, v: Tensor) -> Tensor:
        return self._rounding.rounded(
            step(probabilities, v), self._value_sum_error(), self._float16_sum_error(), self._narrow_value_sum_error()
        )

    def _value_sum_error(self) -> Error:
        return self._error_of_sums_over_keys

    def _float16_sum_error(self) -> Error:
        if self._rounding.precision != "float16":
            return 0.0
        error: Error = FLOAT16_SUM_SHARE * self._rounding.roundoff * self._visible_keys**0.5
        return error

    def _narrow_value_sum_error(self) -> Error:
        """Only if it is stated, as it is for llama.cpp."""
        if self._rounding.value_accumulator == "float32":
            return 0.0
        error: Error = FORMATS[self._rounding.value_accumulator].roundoff * self._visible_keys**0.5
        return error

    # Norms

    def _mean(self, step: Step, x: Tensor) -> Tensor:
        # The mean size, not the RMS: one large channel moves this only as far as it moves the mean itself.
        return self._rounding.moved(step(x), x.detach().abs().mean(-1, keepdim=True), self._mean_error(x))

    def _mean_error(self, x: Tensor) -> Error:
        rounding = self._rounding
        return combined(rounding.roundoff, rounding.sum_error(x.shape[-1]), rounding.drift(x))

    def _variance(self, step: Step, centred: Tensor, x: Tensor) -> Tensor:
        squares = x.detach().square()
        moved = self._rounding.moved(step(centred, x), squares.mean(-1, keepdim=True), self._one_pass_error(squares))
        return self._rounding.rounded(moved).clamp_min(0)

    def _one_pass_error(self, squares: Tensor) -> Error:
        """mean(x^2) - mean(x)^2 is off by a share of its terms, however small their difference is.

        The second term is a square, which doubles its error. Squaring, dividing and subtracting add four roundings.
        """
        rounding = self._rounding
        return 2 * combined(rounding.sum_error(squares.shape[-1] + 4), rounding.drift(squares))

    def _normalize(self, step: Step, centred: Tensor, variance: Tensor, eps: float) -> Tensor:
        factor = 1 + self._rsqrt_error() * self._rounding.normal(*variance.shape).to(variance.dtype)
        normed: Tensor = step(centred, variance, eps) * factor
        return normed

    def _rsqrt_error(self) -> Error:
        return self._rounding.function_error

    # Activations

    def _activate(self, step: Step, x: Tensor, activation: str) -> Tensor:
        activated: Tensor = step(x, activation)
        if activation == "relu":
            return self._rounding.rounded(activated)
        activated = self._rounding.moved(activated, x.clamp(-SATURATED, 0), self._cancellation_error())
        return self._rounding.rounded(activated, self._activation_error())

    def _cancellation_error(self) -> Error:
        """For negative x, x * (1 + erf) / 2 cancels, down to x / 2 times the error of an erf just below 1."""
        return combined(self._rounding.roundoff / 2, self._rounding.function_error) / 2

    def _activation_error(self) -> Error:
        return self._rounding.function_error

    # The operators of a module that is run as it is

    def weight_patches(self) -> list[Patch]:
        """A checkpoint may be wider than the type that it is run in. Its rounding is then the same for all tokens."""
        if self._rounding.precision not in ("float16", "bfloat16"):
            return []

        def narrowed(step: Step, lookup: Step, name: str) -> Tensor | None:
            weight: Tensor | None = step(lookup, name)
            if weight is None or not weight.is_floating_point() or weight.requires_grad:
                return weight
            return weight.to(getattr(torch, self._rounding.precision))

        return [Patch(steps.parameter, narrowed)]

    def _store(self, step: Step, y: Tensor, *errors: Error) -> Tensor:
        """A score that a mask has hidden is infinite, or one rounding away from that."""
        size = y.detach().abs().clamp_(self._rounding.smallest_normal, -steps.LOWEST_SCORE)
        return self._rounding.moved(step(y), size, combined(self._rounding.roundoff, *errors))

    def _approximate(self, step: Step, y: Tensor) -> Tensor:
        return self._store(step, y, self._rounding.function_error)

    def _summed(self, step: Step, y: Tensor, terms: int, size: Callable[[], Tensor]) -> Tensor:
        with torch.no_grad():
            sizes = size().nan_to_num(0, 0, 0)
        return self._store(
            steps.store, self._rounding.moved(step(y, terms, size), sizes, self._rounding.sum_error(terms))
        )

    def _product(self, step: Step, left: Tensor, right: Tensor) -> Tensor:
        return self._rounding.rounded(step(left, right), self._linear_error(left, right.mT))
