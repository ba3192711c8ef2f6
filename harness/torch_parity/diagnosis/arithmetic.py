"""Recognises an error that is nothing but looser arithmetic than the case states.

Any small fault fits inside a wide enough tolerance, so passing with a looser setting proves nothing. There must also be
evidence that the error is rounding: values that fit a narrower type, the shape of an approximation's error, or an error
that is as large as the looser noise and has no structure.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats.precision import Array, round_to
from ..models.model import Case
from ..verdict.expectation import Expectation
from ..verdict.judge import Comparison, judge, uses_allclose
from ..verdict.scale import token_rms
from .approximations import approximate_function
from .causes.entry import Variant
from .causes.rounding import narrower_types
from .pattern import inside_heads
from .probe import Probe

FEWEST_TOKENS, FEWEST_CHANNELS = 6, 4  # in fewer, structure cannot be told from chance
LOWEST_RANK = 0.45  # the effective rank of the error, over that of independent noise
LOWEST_SCORE = 0.01  # a type whose noise is a hundred times the error is not the one that made it
MOST_UNEVEN = 5  # the worst token or channel over the median one
MOST_STRUCTURE = 0.4  # the share of the error's energy in an offset or a factor, beyond what chance puts there
# The coarsest approximation in use, Schraudolph's exp, is 4% off.
FUNCTION_ERRORS = tuple(float(f"{digit}e{power}") for power in range(-15, -1) for digit in (1, 2, 5))
# An offered function_error leaves this much room, so that the user's other cases pass with it too.
OFFERED_SCORE = 0.6
MOST_WORK = 1e8  # for each of the 60 or so runs that test approximations, in the nanoseconds of `Case.work`


def looser_arithmetic(case: Case, failed: list[Comparison], probe: Probe, *, structured: bool) -> Variant | None:
    """The settings under which the outputs pass, if the error is the rounding that they describe.

    `structured` says that some known fault accounts for a part of the error, which rounding to a type would not allow.
    """
    if uses_allclose(case) or any(inside_heads(case, one) for one in failed):
        return None
    widest = max(failed, key=lambda one: math.prod(one.output.shape)).output
    held = next((name for name in reversed(narrower_types(case)) if _holds_only(name, widest.values)), None)
    if not held and (approximation := _approximation(case, probe)):
        return approximation
    for settings in () if structured else _looser_types(case, held):
        expectation = _expectation(case, settings)
        comparisons = judge(expectation)
        if all(one.status == "pass" for one in comparisons):
            one = next(one for one in comparisons if one.output is widest)
            if (held and "accumulator" not in settings) or _is_noise(case, one, expectation.exact[widest.name]):
                return Variant(_words(settings), (), settings)
            break
    return None


def _approximation(case: Case, probe: Probe) -> Variant | None:
    if probe.case.work > MOST_WORK or not (function := approximate_function(probe)):
        return None
    if not (error := _function_error(case)):
        return None
    return Variant(f"{function} is an approximation", (), {"function_error": error})


def _expectation(case: Case, settings: dict[str, Any]) -> Expectation:
    return Expectation(replace(case, settings=case.settings._replace(**settings)))


def _looser_types(case: Case, held: str | None) -> Iterator[dict[str, Any]]:
    """From the tightest. `held` is the narrowest type that the output's values fit, if that is not the case's own."""
    precision = held or case.settings.precision
    base = {"precision": held} if held else {}
    if held:
        yield base
    # Hardware sums in 16 bits only where the values have that same type.
    if precision in ("float16", "bfloat16") and case.settings.accumulator == "float32":
        yield base | {"accumulator": precision}
    for name in narrower_types(case):
        yield {"precision": name}


def _words(settings: dict[str, Any]) -> str:
    parts = []
    if name := settings.get("precision"):
        parts.append(f"values are rounded to {name}{' or tf32' if name == 'float16' else ''} along the way")
    if name := settings.get("accumulator"):
        parts.append(f"long sums are accumulated in {name}")
    return ", and ".join(parts)


def _function_error(case: Case) -> float | None:
    """The smallest round value with which the outputs pass, found by halving the list."""
    low, high = sum(value <= case.settings.function_error for value in FUNCTION_ERRORS), len(FUNCTION_ERRORS)
    while low < high:
        middle = (low + high) // 2
        comparisons = judge(_expectation(case, {"function_error": FUNCTION_ERRORS[middle]}), aim=OFFERED_SCORE)
        if all(one.score <= OFFERED_SCORE for one in comparisons):
            high = middle
        else:
            low = middle + 1
    return FUNCTION_ERRORS[low] if low < len(FUNCTION_ERRORS) else None


def _holds_only(precision: str, values: Array | None) -> bool:
    """An output whose every value fits the narrower type has been rounded to it."""
    if values is None or len(np.unique(values)) < FEWEST_TOKENS:
        return False
    return np.array_equal(values, round_to(values, precision))


def _is_noise(case: Case, comparison: Comparison, exact: Array) -> bool:
    z, error = comparison.z, comparison.error
    assert z is not None and error is not None
    compared = comparison.output.compared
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
