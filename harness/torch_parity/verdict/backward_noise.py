"""Patches that make the backward pass round as a correct but careless implementation might.

They leave the forward values as they are. Each step's gradient moves by one rounding and by the error of the sum that
it goes into. As in `noise.py`, a method whose name ends in `_error` is one further term.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..numerics import steps
from ..numerics.run import Patch, Step
from .drift import Drift
from .rounding import Error, Rounding, combined

# The RMS error of one rounding, as a share of the largest.
TYPICAL_ROUNDING = 0.6
# Beyond this, GELU's tanh is exactly 1 or -1 in every type.
SATURATED = 4.5


def _backward_only(x: Tensor) -> Tensor:
    """Zero, with the gradient of `x`."""
    return x - x.detach()


class BackwardNoise:
    def __init__(self, rounding: Rounding, tokens: int, head_dim: int) -> None:
        self._rounding, self._tokens, self._head_dim = rounding, tokens, head_dim
        self._drift_over_tokens = 0.0  # of the gradient that came by last
        self._scores: Tensor | None = None  # from the softmax to the mix that follows it

    def patches(self) -> list[Patch]:
        """They go around those of the forward pass."""
        elementwise = steps.load, steps.rotate, steps.multiply, steps.residual, steps.store, steps.approximate
        summed = steps.add_mask, steps.mix, steps.linear, steps.affine, steps.summed, steps.product
        return [
            Patch(steps.parameter, self._parameter),
            Patch(steps.linear, self._linear),
            Patch(steps.share_heads, self._keys_or_values),
            Patch(steps.softmax, self._softmax),
            Patch(steps.mix, self._mix),
            Patch(steps.mean, self._statistic),
            Patch(steps.variance, self._variance),
            Patch(steps.variance, self._statistic),
            Patch(steps.affine, self._affine),
            Patch(steps.activate, self._activate),
            *(Patch(step, self._elementwise) for step in (*elementwise, steps.softmax, steps.activate)),
            *(Patch(step, self._summed) for step in summed),
        ]

    def _changing_gradient(self, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient if gradient is None else change(gradient))
        return x

    def _elementwise(self, step: Step, *arguments: Any) -> Tensor:
        return self._changing_gradient(step(*arguments), self._rounding.rounded)

    def _summed(self, step: Step, *arguments: Any) -> Tensor:
        """Its gradient is summed over the features for the step's input, and over the tokens for its weights."""

        def change(gradient: Tensor) -> Tensor:
            if gradient.ndim < 2:
                return self._rounding.rounded(gradient, self._gradient_sum_error(self._tokens, None))
            over_tokens = self._rounding.drift(gradient.flatten(0, -2).T)
            self._drift_over_tokens = 0.0 if over_tokens is None else float(over_tokens.max())
            terms = max(gradient.shape[-1], self._tokens)
            return self._rounding.rounded(gradient, self._gradient_sum_error(terms, self._rounding.drift(gradient)))

        return self._changing_gradient(step(*arguments), change)

    def _statistic(self, step: Step, x: Tensor, *others: Tensor) -> Tensor:
        """The gradient of a norm's mean or variance is a sum over the token's features."""
        error = self._gradient_sum_error(x.shape[-1], None)
        return self._changing_gradient(step(x, *others), lambda gradient: self._rounding.rounded(gradient, error))

    def _parameter(self, step: Step, lookup: Callable[[str], Tensor | None], name: str) -> Tensor | None:
        weight: Tensor | None = step(lookup, name)
        return weight if weight is None or not weight.requires_grad else self._sum_over_tokens(weight)

    def _keys_or_values(self, step: Step, x: Tensor, heads: int) -> Tensor:
        return self._sum_over_tokens(step(x, heads))

    def _sum_over_tokens(self, x: Tensor) -> Tensor:
        """Every token adds to the gradient of `x`."""

        def change(gradient: Tensor) -> Tensor:
            return self._rounding.rounded(gradient, self._gradient_sum_error(self._tokens, self._drift_over_tokens))

        return self._changing_gradient(x.view_as(x), change)

    def _gradient_sum_error(self, terms: int, drift: Drift | float) -> Error:
        return combined(self._rounding.sum_error(terms), drift)

    # Biases and norm parameters

    def _linear(self, step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = step(x, weight, None if bias is None else bias.detach())
        return y if bias is None or not bias.requires_grad else y + _backward_only(self._by_token(bias, y))

    def _affine(self, step: Step, x: Tensor, *parameters: Tensor | None) -> Tensor:
        y: Tensor = step(x, *(None if one is None else self._by_token(one, x) for one in parameters))
        return y

    def _by_token(self, vector: Tensor, x: Tensor) -> Tensor:
        def change(gradient: Tensor) -> Tensor:
            tokens, width = gradient.shape[:-1].numel(), gradient.shape[-1]
            error = self._token_sum_error(gradient) * (1 + self._equal_tokens_error(gradient)) ** 0.5
            noisy: Tensor = gradient + error * self._rounding.normal(width) / tokens
            return noisy

        return self._changing_gradient(vector.expand_as(x), change)

    def _token_sum_error(self, gradient: Tensor) -> Error:
        """torch and XLA add up a vector's gradient token by token in the precision itself, even in 16 bits."""
        partial_sums = gradient.flatten(0, -2).cumsum(0)
        error: Tensor = partial_sums.norm(dim=0) * self._rounding.roundoff * TYPICAL_ROUNDING
        return error

    def _equal_tokens_error(self, gradient: Tensor) -> float:
        """By how many times its own variance that error grows, if all terms round the same way."""
        return gradient.shape[-2] / 4 if self._round_alike(gradient, -2) else 0

    def _round_alike(self, terms: Tensor, axis: int) -> bool:
        """Whether neighbouring terms differ by less than one rounding of their whole sum, in the case's precision."""
        return bool(terms.diff(dim=axis).norm() < self._rounding.roundoff * terms.shape[axis] * terms.norm())

    # Attention

    def _softmax(self, step: Step, scores: Tensor) -> Tensor:
        self._scores = scores
        probabilities: Tensor = step(scores)
        return probabilities

    def _mix(self, step: Step, probabilities: Tensor, v: Tensor) -> Tensor:
        """Adds zeros, whose gradients are errors for the values and for the scores.

        The scores' gradient is p * (g @ v - g @ mixed). The two sums are rounded apart and nearly cancel, so its error
        follows their terms, not their difference.
        """
        mixed: Tensor = step(probabilities, v)
        if (scores := self._scores) is None:
            return mixed
        self._scores, p, normal = None, probabilities.detach(), self._rounding.normal
        slope = _backward_only(scores) * p.clamp_min(self._rounding.smallest_normal)
        recomputed = self._recomputed_scores_error(scores.detach())
        of_values = (p @ _backward_only(v)) * recomputed * normal(*p.shape[:-1], 1)
        of_keys = (slope * normal(*p.shape)) @ (v.detach() * normal(*v.shape)) * self._key_term_error()
        of_rows = slope.sum(-1, keepdim=True) * mixed.detach() * normal(*mixed.shape)
        return mixed + of_values + of_keys + of_rows * (recomputed + self._row_term_error(p))

    def _recomputed_scores_error(self, scores: Tensor) -> Error:
        """A fused backward pass computes the scores again, and divides by the first pass's sum."""
        rounding = self._rounding
        per_score = rounding.register_roundoff + rounding.sum_error(self._head_dim)
        return (scores.amax(-1, keepdim=True).abs() * per_score + rounding.sum_error(scores.shape[-1])).clamp_max(1)

    def _key_term_error(self) -> Error:
        """Of g @ v."""
        return combined(self._rounding.roundoff, self._rounding.sum_error(self._head_dim))

    def _row_term_error(self, p: Tensor) -> Error:
        """Of g @ mixed, which XLA sums over the keys in the precision itself."""
        keys = p.shape[-1]
        roundings = keys / 4 if self._round_alike(p, -1) else keys**0.5 / 2
        error: Error = self._key_term_error() + self._rounding.roundoff * roundings
        return error

    # Norms and activations

    def _variance(self, step: Step, centred: Tensor, x: Tensor) -> Tensor:
        variance: Tensor = step(centred, x)
        rms = x.detach().square().mean(-1, keepdim=True).sqrt()
        shift = rms * self._saved_mean_error(x.shape[-1]) * self._rounding.normal(*variance.shape)
        return variance + 2 * shift * _backward_only(x.mean(-1, keepdim=True))

    def _saved_mean_error(self, width: int) -> Error:
        """The backward pass centres x by a mean that was rounded on its own."""
        return combined(self._rounding.roundoff, self._rounding.sum_error(width))

    def _activate(self, step: Step, x: Tensor, activation: str) -> Tensor:
        activated: Tensor = step(x, activation)
        if activation == "relu":
            return activated
        size = x.detach().abs().clamp_max(SATURATED)
        cubic = size * (1 + size.square() / 8)  # near the derivative of the tanh's argument, times x
        return self._rounding.moved(activated, _backward_only(x) * cubic, self._slope_error())

    def _slope_error(self) -> Error:
        """The 1 - tanh^2 in GELU's slope cancels, down to a third of a rounding."""
        return combined(self._rounding.roundoff / 3, self._rounding.function_error)
