"""The random errors that noisy runs are made of: one rounding, and the error of a sum."""

import math

import torch
from torch import Tensor

from ..formats.precision import FORMATS
from ..settings.keys import Settings
from .drift import Drift, DriftLog, measure_drift

SEED = 20_270_102
# Drawing is half the cost of a long sequence, so tensors from this size on are cut from one pool, at random offsets.
POOLED = 2**20
# Good libraries keep exp, erf, tanh and rsqrt within a few roundings of the type that they compute in.
FUNCTION_ROUNDINGS = 2
# A sum of equal terms is off by at most this share of one rounding per term.
WORST_DRIFT = 0.4
WEIGHT_ROWS_SAMPLED = 8  # weights that repeat do so in all of their rows, so a few show it

Error = float | Tensor  # a relative standard deviation: one for all elements, or one that broadcasts to them


def combined(*errors: Error | None) -> Error:
    """Independent errors add as squares."""
    total: Error = sum(error * error for error in errors if error is not None) ** 0.5
    return total


class Rounding:
    """Its generator is private and seeded, so a verdict never changes."""

    def __init__(self, settings: Settings) -> None:
        self.precision = settings.precision
        self.roundoff, self.smallest_normal = FORMATS[self.precision]
        # Even 16-bit code computes in float32 between one stored value and the next.
        self.register_type = "float64" if self.precision == "float64" else "float32"
        self.register_roundoff = FORMATS[self.register_type].roundoff
        self.accumulator = self.register_type if settings.accumulator == "float32" else settings.accumulator
        self.value_accumulator = settings.value_accumulator
        self.function_error = max(settings.function_error, FUNCTION_ROUNDINGS * self.register_roundoff)
        self.drifts = DriftLog()
        self._generator = torch.Generator("cpu").manual_seed(SEED)
        self._pool = self._draw((0,))

    def normal(self, *shape: int) -> Tensor:
        if self.drifts.state == "measuring":
            return torch.zeros((), dtype=torch.float32, device="cpu").expand(shape)
        if (count := math.prod(shape)) < POOLED:
            return self._draw(shape)
        if len(self._pool) < count + POOLED:
            self._pool = self._draw((count + POOLED,))
        start = int(torch.randint(len(self._pool) - count, (), generator=self._generator, device="cpu"))
        return self._pool[start : start + count].view(shape)

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def moved(self, x: Tensor, magnitude: Tensor, error: Error) -> Tensor:
        """`x` with random errors whose standard deviation is `magnitude * error`."""
        if isinstance(error, Tensor):
            magnitude, error = magnitude * error.to(x.dtype), 1
        return torch.addcmul(x, magnitude, self.normal(*x.shape), value=error)

    def rounded(self, x: Tensor, *errors: Error | None) -> Tensor:
        """`x` after one rounding to the case's precision, and with these further relative errors."""
        magnitude = x.detach() if x.requires_grad else x
        if self.precision == "float16":  # the only type whose smallest normal number matters
            magnitude = magnitude.abs().clamp_min_(self.smallest_normal)
        return self.moved(x, magnitude, combined(self.roundoff, *errors))

    def sum_error(self, terms: int | Tensor) -> Error:
        """The relative error of a sequential sum whose roundings are independent."""
        error: Error = FORMATS[self.accumulator].roundoff * terms**0.5
        return error

    def drift(self, terms: Tensor) -> Drift:
        """The further error of the sums along the last axis, where their roundings are not independent."""
        if not self._can_drift(terms.shape[-1]):
            return None
        return self.drifts.next(lambda: self._measure(terms))

    def drift_of_products(self, x: Tensor, rows: Tensor) -> Drift:
        """The same for `x @ rows.mT`, for each row of `x`. Products repeat only where both of their factors do."""

        def measure() -> Drift:
            stride = max(1, rows.shape[-2] // WEIGHT_ROWS_SAMPLED)
            if (of_rows := self._measure(rows[..., ::stride, :])) is None or (of_x := self._measure(x)) is None:
                return None
            return torch.minimum(of_x, of_rows.amax(-2, keepdim=True))

        return self.drifts.next(measure) if self._can_drift(x.shape[-1]) else None

    def _expected(self, terms: int) -> float:
        return float(combined(self.roundoff, self.sum_error(terms)))

    def _can_drift(self, terms: int) -> bool:
        """Short sums cannot drift further than they are moved anyway, and nor can float32 sums in 16-bit code."""
        return WORST_DRIFT * terms * FORMATS[self.accumulator].roundoff > self._expected(terms)

    def _measure(self, terms: Tensor) -> Drift:
        return measure_drift(terms, self.accumulator, self._expected(terms.shape[-1]))
