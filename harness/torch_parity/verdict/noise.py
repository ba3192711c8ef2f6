"""Patches that make the equations round as a correct but careless implementation might.

Each step's result moves by a random amount as large as one rounding, or as a sequential sum's. The backward pass gets
the same through hooks. docs/verdict.md says which real code needs each term.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..cases.precision import FORMATS, round_to
from ..cases.settings import Settings
from ..reference import steps
from ..reference.run import Patch, Step
from ..reference.tensors import to_tensor

LOWEST_SCORE = -1e30  # stands for -inf, which cannot be jittered
SEED = 20_270_102
POOLED = 2**20


def _is_repetitive(matrix: Tensor) -> bool:
    """Equal terms all round the same way, so the error of their sum grows with n, not with its root."""
    sample = matrix.detach().numpy().reshape(-1, matrix.shape[-1]) if matrix.ndim > 2 else matrix.detach().numpy()
    sample = sample[:: max(1, len(sample) // 32)]
    pairs = sample.size - len(sample)
    return pairs > 0 and bool(2 * (sample[:, 1:] == sample[:, :-1]).sum() >= pairs)


def _backward_only(x: Tensor) -> Tensor:
    """Zero, with the gradient of `x`."""
    return x - x.detach()


class Noise:
    """The source of a case's noise. Its generator is private and seeded, so a verdict never changes."""

    def __init__(self, case: Case) -> None:
        self._precision = case.settings.precision
        self._u, self._tiny = FORMATS[self._precision]
        self._us = min(self._u, FORMATS["float32"].roundoff)  # sums are at least this exact
        self._tokens = case.dims.batch * max(case.dims.queries, case.dims.keys)
        self._head_dim, self._has_backward = case.dims.head_dim, case.wants_gradients
        self._generator = torch.Generator("cpu").manual_seed(SEED)
        self._pool = self._draw((0,))
        self._repetitive = case.upstream is not None and _is_repetitive(to_tensor(case.upstream[1], torch.float32))
        self._inspected: set[str] = set()
        self._weighed: tuple[Tensor, Tensor] | None = None  # from the softmax to the mix that follows it

    def patches(self, runs: int) -> list[Patch]:
        """For `runs` independent runs at once, along a new first axis."""

        def load(step: Step, x: Tensor) -> Tensor:
            self._repetitive = self._repetitive or _is_repetitive(x)
            return self._rounded(step(x).expand(runs, *x.shape))

        def stored(step: Step, *arguments: Any) -> Tensor:
            return self._rounded(step(*arguments))

        return [
            Patch(steps.load, load),
            *(Patch(step, stored) for step in (steps.rotate, steps.multiply, steps.residual)),
            Patch(steps.parameter, self._parameter),
            Patch(steps.linear, self._linear),
            Patch(steps.frequencies, lambda step, *arguments: self._frequencies(runs, step, *arguments)),
            Patch(steps.angles, self._angles),
            Patch(steps.add_mask, self._scores),
            Patch(steps.softmax, self._softmax),
            Patch(steps.mix, self._mix),
            Patch(steps.mean, self._mean),
            Patch(steps.variance, self._variance),
            Patch(steps.affine, self._affine),
            Patch(steps.activate, self._activate),
        ]

    def _normal(self, *shape: int) -> Tensor:
        """Drawing is half the cost of a long sequence, so large tensors are cut from one pool, at random offsets."""
        if (count := math.prod(shape)) < POOLED:
            return self._draw(shape)
        if len(self._pool) < count + POOLED:
            self._pool = self._draw((count + POOLED,))
        start = int(torch.randint(len(self._pool) - count, (), generator=self._generator, device="cpu"))
        return self._pool[start : start + count].view(shape)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _drift(self, terms: int) -> float:
        return self._us * math.sqrt(terms + terms**2 / 4)

    def _sum(self, terms: int) -> float:
        return self._drift(terms) if self._repetitive else self._us * math.sqrt(terms)

    def _moved(self, x: Tensor, magnitude: Tensor, size: float) -> Tensor:
        return torch.addcmul(x, magnitude, self._normal(*x.shape), value=size)

    def _jitter(self, x: Tensor, extra: float) -> Tensor:
        magnitude = x.detach() if x.requires_grad else x
        if self._precision == "float16":  # the only type whose smallest normal number matters
            magnitude = magnitude.abs().clamp_min_(self._tiny)
        return self._moved(x, magnitude, math.hypot(self._u, extra))

    def _backward(self, x: Tensor, terms: int) -> Tensor:
        """Jitter the gradient of `x`, which goes into sums of `terms` terms."""
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient if gradient is None else self._jitter(gradient, self._sum(terms)))
        return x

    def _rounded(self, x: Tensor, extra: float = 0.0, backward_terms: int = 0) -> Tensor:
        return self._backward(self._jitter(x, extra), backward_terms)

    def _parameter(self, step: Step, lookup: Callable[[str], Tensor | None], name: str) -> Tensor | None:
        weight: Tensor | None = step(lookup, name)
        if weight is None:
            return None
        if name not in self._inspected and weight.ndim == 2:
            self._inspected.add(name)
            self._repetitive = self._repetitive or _is_repetitive(weight)
        return self._backward(weight.view_as(weight), self._tokens) if weight.requires_grad else weight

    def _linear(self, step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        fan_out, fan_in = weight.shape
        if bias is not None and bias.requires_grad:
            y = step(x, weight, None)
            y = y + self._summed(bias, y)
        else:
            y = step(x, weight, bias)
        return self._rounded(y, self._sum(fan_in), max(fan_out, self._tokens))

    def _frequencies(self, runs: int, step: Step, settings: Settings, head_dim: int) -> Tensor:
        """They are powers computed in float32 and, in a model that was cast as a whole, rounded to its type."""
        exact: Tensor = step(settings, head_dim)
        cast = torch.from_numpy(round_to(exact.numpy(), self._precision)) - exact
        power = FORMATS["float32" if self._precision != "float64" else "float64"].roundoff * exact * (1 - exact.log())
        return exact + torch.hypot(cast, power) * self._normal(runs, 1, 1, 1, len(exact))

    def _angles(self, step: Step, *arguments: Any) -> Tensor:
        angle: Tensor = step(*arguments)
        return self._moved(angle, angle, self._us)

    def _scores(self, step: Step, scores: Tensor, bias: Tensor | None) -> Tensor:
        masked = step(scores, bias)
        masked = masked if bias is None else masked.clamp_min(LOWEST_SCORE)
        return self._rounded(masked, self._sum(self._head_dim), max(scores.shape[-2:]))

    def _softmax(self, step: Step, scores: Tensor) -> Tensor:
        exact: Tensor = step(scores)
        highest = scores.detach().amax(-1, keepdim=True).abs()
        row_error = (highest * self._us + self._drift(scores.shape[-1])).clamp_max_(1)
        probabilities = exact * (row_error * self._normal(*row_error.shape)).exp_()
        if self._has_backward:  # a fused one computes the scores again, and divides by the first pass's sum
            again = (row_error + highest * self._sum(self._head_dim)).clamp_max_(1)
            self._weighed = _backward_only(scores) * exact.detach().clamp_min(self._tiny), again
        return self._rounded(probabilities)

    def _mix(self, step: Step, probabilities: Tensor, v: Tensor) -> Tensor:
        queries, keys = probabilities.shape[-2:]
        half_accumulator = self._u * math.sqrt(keys) / 2 if self._precision == "float16" else 0
        mixed: Tensor = step(probabilities, v)
        if self._weighed is not None:
            mixed = mixed + self._attention_backward(*self._weighed, probabilities.detach(), v, mixed.detach())
            self._weighed = None
        return self._rounded(mixed, self._drift(keys) + half_accumulator, max(queries, v.shape[-1]))

    def _attention_backward(self, slope: Tensor, row_error: Tensor, p: Tensor, v: Tensor, mixed: Tensor) -> Tensor:
        """Zero, with errors for the gradients of the values and, through `slope`, of the scores.

        The second is p * (g @ v - g @ mixed). The two sums are rounded apart and nearly cancel, so its error follows
        their terms, not their difference.
        """
        keys, rounding = p.shape[-1], math.hypot(self._u, self._sum(self._head_dim))
        of_values = (p @ _backward_only(v)) * (row_error * self._normal(*row_error.shape))
        by_key = (slope * self._normal(*p.shape)) @ (v.detach() * self._normal(*v.shape)) * rounding
        row_error = row_error + rounding + self._u * (keys / 4 if self._repetitive else math.sqrt(keys) / 2)
        by_row = slope.sum(-1, keepdim=True) * mixed * self._normal(*mixed.shape) * row_error
        return of_values + by_key + by_row

    def _mean(self, step: Step, x: Tensor) -> Tensor:
        width = x.shape[-1]
        rms = x.detach().square().mean(-1, keepdim=True).sqrt_()
        return self._backward(self._moved(step(x), rms, math.hypot(self._u, self._sum(width))), width)

    def _variance(self, step: Step, centred: Tensor, x: Tensor) -> Tensor:
        width = x.shape[-1]
        mean_square = x.detach().square().mean(-1, keepdim=True)
        moved = self._moved(step(centred, x), mean_square, 2 * self._sum(width + 4))
        if x.requires_grad:  # the backward pass centres x by a mean that was rounded on its own
            error = mean_square.sqrt() * self._normal(*moved.shape) * math.hypot(self._u, self._sum(width))
            moved = moved + 2 * error * _backward_only(x.mean(-1, keepdim=True))
        return self._rounded(moved, 0, width).clamp_min(0)

    def _affine(self, step: Step, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return self._rounded(step(x, self._summed(weight, x), self._summed(bias, x)), 0, max(x.shape[-1], self._tokens))

    def _summed(self, parameter: Tensor | None, x: Tensor) -> Tensor | None:
        """torch and XLA add up the gradient of a vector token by token in the precision itself, even in 16 bits."""
        if parameter is None or not parameter.requires_grad:
            return parameter
        length = x.shape[-2]

        def add_error(gradient: Tensor) -> Tensor:
            terms = gradient.reshape(-1, gradient.shape[-1])
            error: Tensor = terms.cumsum(0).norm(dim=0) * self._u * 0.6  # each partial sum is rounded
            if gradient.diff(dim=-2).norm() < self._u * length * gradient.norm():  # equal terms round the same way
                error = error * math.sqrt(1 + length / 4)
            return gradient + error * self._normal(len(error)) / len(terms)

        by_token = parameter.expand_as(x)
        by_token.register_hook(lambda gradient: gradient if gradient is None else add_error(gradient))
        return by_token

    def _activate(self, step: Step, x: Tensor, activation: str) -> Tensor:
        activated: Tensor = step(x, activation)
        if activation != "relu":  # x * (1 + erf) / 2 cancels for negative x, down to a rounding of x / 2
            activated = self._moved(activated, x.clamp(-4, 0), self._u / 4)
            if x.requires_grad:  # so does the 1 - tanh^2 in a slope, which a cubic then multiplies
                size = x.detach().abs().clamp_max(4.5)
                activated = self._moved(activated, _backward_only(x) * size * (1 + size.square() / 8), self._u / 3)
        return self._rounded(activated)
