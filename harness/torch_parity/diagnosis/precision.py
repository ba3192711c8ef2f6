"""Recognises an error that is nothing but rounding in a narrower type. Any small fault fits inside a wide enough
tolerance, so the error must also be as large as that type's noise, and without structure."""

import math
from dataclasses import replace

import numpy as np

from ..cases.case import Case
from ..cases.precision import Array, round_to
from ..verdict.expectation import Expectation, token_rms
from ..verdict.judge import Comparison, judge, uses_allclose
from .causes.rounding import narrower_types
from .pattern import inside_heads

FEWEST_TOKENS, FEWEST_CHANNELS = 6, 4
LOWEST_RANK = 0.45  # the effective rank of the error, over that of independent noise
LOWEST_SCORE = 0.01
MOST_UNEVEN = 5  # the worst token or channel over the median one
MOST_STRUCTURE = 0.4  # the share of the error's energy in an offset or a factor, beyond what chance puts there


def narrower_type(case: Case, failed: list[Comparison]) -> str | None:
    if uses_allclose(case) or any(
        one.output.name == "y" and case.settings.kind == "mha" and inside_heads(case, one) for one in failed
    ):
        return None
    for name in narrower_types(case):
        expectation = Expectation(replace(case, settings=case.settings._replace(precision=name)))
        comparisons = judge(expectation)
        if all(one.status == "pass" for one in comparisons):
            names = {one.output.name for one in failed}
            widest = max(
                (one for one in comparisons if one.output.name in names), key=lambda one: math.prod(one.output.shape)
            )
            exact = expectation.exact[widest.output.name]
            return name if _holds_only(name, widest.output.values) or _is_noise(case, widest, exact) else None
    return None


def _holds_only(precision: str, values: Array | None) -> bool:
    """An output whose every value fits the narrower type has been rounded to it."""
    if values is None or len(np.unique(values)) < FEWEST_TOKENS:
        return False
    return np.array_equal(values, round_to(values, precision))


def _is_noise(case: Case, comparison: Comparison, exact: Array) -> bool:
    z, error = comparison.z, comparison.error
    assert z is not None and error is not None
    compared = case.compared(comparison.output)
    rows = np.broadcast_to(True if compared is None else compared, z.shape)[..., 0]
    z, error, exact = z[rows], error[rows], exact[rows]
    tokens, channels = z.shape
    if tokens < FEWEST_TOKENS or channels < FEWEST_CHANNELS or comparison.score < LOWEST_SCORE:
        return False
    for rms in token_rms(z), token_rms(z.T):
        if rms.max() > MOST_UNEVEN * np.median(rms) or np.mean(rms < np.median(rms) / 20) > 0.15:
            return False
    # A few lost units, or one wrong head, span few directions.
    energies = np.square(np.linalg.svd(z[:1024, :1024], compute_uv=False))
    n, m = min(tokens, 1024), min(channels, 1024)
    if energies.sum() ** 2 / np.square(energies).sum() < LOWEST_RANK * n * m / (n + m + 1):
        return False
    offset = tokens * np.square(z.mean(0)).sum() / np.square(z).sum()
    level = channels * np.square(z.mean(1)).sum() / np.square(z).sum()
    factor = (np.square((error * exact).sum(1)) / np.square(exact).sum(1)).sum() / np.square(error).sum()
    return bool(offset - 1 / tokens < MOST_STRUCTURE and max(level, factor) - 1 / channels < MOST_STRUCTURE)
