"""Finds the number in a fault such as a wrong scale or eps."""

import math

import numpy as np

from .causes.entry import Fit, Variant
from .probe import Fault, Probe

# The grid only has to land within a factor of about 2, from where a few steps converge. Each point costs one run.
POINTS_PER_E_FOLD, MOST_POINTS, STEPS = 1.2, 13, 10
MOST_DIGITS = 8
AS_GOOD = 1.3  # a rounded number may leave this many times the squared error of the best one


def fit_variant(probe: Probe, fit: Fit, beside: tuple[Fault, ...] = ()) -> Variant | None:
    """A coarse logarithmic grid, then Gauss-Newton steps with slopes from the last two points."""
    fixed = [patch for _, variant in beside for patch in variant.patches]
    tried: list[tuple[float, float, np.ndarray]] = []  # (squared distance, logarithm, residual)

    def attempt(logarithm: float) -> None:
        residual = probe.residual([*fixed, *fit.variant(math.exp(logarithm)).patches])
        if residual is not None:
            tried.append((float(np.square(residual).sum()), logarithm, residual))

    low, high = math.log(fit.low), math.log(fit.high)
    grid, spacing = np.linspace(low, high, min(MOST_POINTS, int((high - low) * POINTS_PER_E_FOLD)), retstep=True)
    for point in grid:
        attempt(float(point))
    if not tried:
        return None
    reach = float(spacing)
    attempt(min(tried, key=lambda item: item[0])[1] + reach / 8)
    for _ in range(STEPS):
        tried.sort(key=lambda item: item[0])
        best, at, residual = tried[0]
        _, other_at, other = min(tried[1:], key=lambda item: abs(item[1] - at))
        # The slope is in the number itself, in which a small eps acts linearly.
        slope = (other - residual) / (math.expm1(other_at - at) or math.inf)
        if not (steepness := float(np.square(slope).sum())):
            break
        change = -float((slope * residual).sum()) / steepness
        if change**2 * steepness < 1e-3 * best:  # nothing is left to gain
            break
        attempt(at + min(reach, max(-reach, math.log1p(max(change, -0.999)))))
        reach /= 1 if tried[-1][0] < best else 2
    best, at, _ = min(tried, key=lambda item: item[0])
    for digits in (
        range(1, MOST_DIGITS) if best < np.square(probe.error).sum() / 4 else ()
    ):  # people write round numbers
        attempt(math.log(number := float(f"{math.exp(at):.{digits}g}")))
        if tried[-1][1] == math.log(number) and tried[-1][0] <= AS_GOOD * best + 1:
            return fit.variant(number)
    return fit.variant(float(f"{math.exp(at):.{MOST_DIGITS if probe.case.settings.precision != 'float64' else 17}g}"))
