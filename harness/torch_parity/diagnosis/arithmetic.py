"""Recognises an error that is nothing but looser arithmetic than the case states.

Any small fault fits inside a wide enough tolerance, so passing with a looser setting proves nothing. There must also be
evidence that the error is rounding: values that fit a narrower type, the shape of an approximation's error, or an error
that is as large as the looser noise and has no structure.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..formats.precision import FORMATS, Array, round_to
from ..models.model import Case
from ..models.outputs import Output
from ..numerics.run import Patch
from ..verdict.expectation import STEADY_RUNS, Expectation
from ..verdict.judge import MAX_Z, Comparison, affordable_runs, judge, uses_allclose
from ..verdict.scale import token_rms
from .approximations import approximate_function
from .causes.entry import Variant
from .causes.rounding import PRECISION, narrower_types
from .int8 import block_words, has_quantised_weights, replayed_int8
from .pattern import inside_heads
from .probe import Fault, Probe, Trial
from .search import Search

GROSS = 0.2  # an error of at least this share of the output is no rounding that a verdict could allow
SOME_KNOWN_CAUSE = 0.8  # a cause that takes the error down to this share shows that it has structure
MOST_OF_IT = 0.5  # and one that takes it down to this share is tried together with looser arithmetic
FEWEST_TOKENS, FEWEST_CHANNELS = 6, 4  # in fewer, structure cannot be told from chance
MOST_VALUES = 2**16  # that are looked at
LOWEST_RANK = 0.55  # the effective rank of the error, over that of a noisy run
# Narrow arithmetic throughout has an RMS of a quarter of its noise or more. Many small faults fit into less than that,
# so a fainter error must have nearly the rank of noise.
FAINT_RMS, LOWEST_FAINT_RANK = 0.2, 0.8
RANK_RUNS = 8  # in a small case, the rank of one noisy run may be half or twice that of the next
LOWEST_SCORE = 0.01  # a type whose noise is a hundred times the error is not the one that made it
MOST_UNEVEN = 5  # the worst token or channel over the median one
MOST_STRUCTURE = 0.4  # the share of the error's energy in an offset or a factor, beyond what chance puts there
# The coarsest approximation in use, Schraudolph's exp, is 4% off.
FUNCTION_ERRORS = tuple(float(f"{digit}e{power}") for power in range(-15, -1) for digit in (1, 2, 5))
# An offered function_error leaves this much room, so that the user's other cases pass with it too.
OFFERED_SCORE = 0.6
MOST_REPLAY_WORK = 3e8  # for each of the 14 runs that round to int8
MOST_WORK = 5e7  # for each of the 60 or so runs that test approximations, in the nanoseconds of `Case.work`


class Loose(NamedTuple):
    trial: Trial | None = None  # looser arithmetic, alone or with a known fault, that is shown to make the error
    passes_with: Mapping[str, Any] = MappingProxyType({})  # settings under which the outputs pass, without such proof


def with_looser_arithmetic(search: Search) -> Loose:
    """For a search that has found no cause within the case's own noise."""
    case, probe = search.whole, search.probe
    if uses_allclose(case):
        return Loose()
    nearest = min(search.tried, key=lambda trial: (float(f"{trial.distance:.2g}"), len(trial.faults)), default=None)
    if (
        nearest
        and nearest.distance < MOST_OF_IT * probe.distance
        and all(c is not PRECISION for c, _ in nearest.faults)
    ):
        settings, is_rounding = _tightest(case, nearest.distance, nearest.patches)
        if is_rounding:
            return Loose(Trial((*nearest.faults, _fault(settings)), 0))
    if probe.distance * FORMATS[case.settings.precision].roundoff > GROSS:
        return Loose()
    if not _held(case):
        cheap = search.sketch or probe
        int8 = replayed_int8(cheap) if cheap.case.work < MOST_REPLAY_WORK else {}
        if int8 and (settings := _tightest(case, 0, (), int8)[0]):
            return Loose(Trial((_fault(settings),), 0))
        if approximation := _approximation(case, probe):
            return Loose(Trial(((PRECISION, approximation),), 0))
    settings, is_rounding = _tightest(case, probe.distance, ())
    is_structured = any(trial.distance < SOME_KNOWN_CAUSE * probe.distance for trial in search.singles)
    return Loose(Trial((_fault(settings),), 0)) if is_rounding and not is_structured else Loose(passes_with=settings)


def _fault(settings: dict[str, Any]) -> Fault:
    return PRECISION, Variant(_words(settings), (), settings)


def _widest(case: Case) -> Output:
    return max(case.outputs, key=lambda output: (output.role == "tokens", output.depth != 0, math.prod(output.shape)))


def _held(case: Case) -> str | None:
    return next((name for name in reversed(narrower_types(case)) if _holds_only(name, _widest(case).values)), None)


def _tightest(
    case: Case, distance: float, changes: Sequence[Patch], int8: dict[str, Any] | None = None
) -> tuple[dict[str, Any], bool]:
    """The first looser settings under which the outputs pass, and whether the error is their rounding."""
    widest, held = _widest(case), _held(case)
    with_int8 = [int8, *(int8 | looser for looser in _looser_types(case, held))] if int8 else []
    for settings in with_int8 or _looser_types(case, held):
        # The noise grows at most as the rounding does, so a type may be ruled out without a run.
        growth = (
            FORMATS[settings.get("precision", case.settings.precision)].roundoff
            / FORMATS[case.settings.precision].roundoff
        )
        if settings.keys() == {"precision"} and distance / growth > MAX_Z:
            continue
        expectation = _expectation(case, settings, changes)
        comparisons = judge(expectation, most_runs=affordable_runs(case))
        if all(one.status == "pass" for one in comparisons):
            one = next(one for one in comparisons if one.output is widest)
            is_shown_by_values = bool(held) and settings.keys() == {"precision"}
            is_rounding = is_shown_by_values or _is_noise(expectation, one)
            return settings, is_rounding and not _is_inside_heads(case, changes)
    return {}, False


def _is_inside_heads(case: Case, changes: Sequence[Patch]) -> bool:
    """Whether only some heads are wrong, which only a lone attention can show."""
    return not case.model.has_layers and any(inside_heads(case, one) for one in judge(Expectation(case, changes)))


def _approximation(case: Case, probe: Probe) -> Variant | None:
    if probe.case.work > MOST_WORK or not (function := approximate_function(probe)):
        return None
    if not (error := _function_error(case)):
        return None
    return Variant(f"{function} is an approximation", (), {"function_error": error})


def _expectation(case: Case, settings: dict[str, Any], changes: Sequence[Patch] = ()) -> Expectation:
    return Expectation(replace(case, settings=case.settings._replace(**settings)), changes)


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
        if name == "bfloat16" and not case.settings.int8_inputs and has_quantised_weights(case):
            # Its noise is as large, and quantised weights make it the likelier one.
            halved = {"precision": "float16"} if "float16" in narrower_types(case) else {}
            yield from ({"int8_inputs": block} | halved for block in (32, 256))
        yield {"precision": name}


def _words(settings: dict[str, Any]) -> str:
    parts = []
    if name := settings.get("precision"):
        parts.append(f"values are rounded to {name}{' or tf32' if name == 'float16' else ''} along the way")
    if name := settings.get("accumulator"):
        parts.append(f"long sums are accumulated in {name}")
    for key, words in ("int8_inputs", "the inputs of linear layers"), ("int8_cache", "keys and values"):
        if block := settings.get(key):
            parts.append(f"{words} are rounded to int8, {block_words(block)}")
    return ", and ".join(parts)


def _function_error(case: Case) -> float | None:
    """The smallest round value with which the outputs pass, found by halving the list."""
    low, high = sum(value <= case.settings.function_error for value in FUNCTION_ERRORS), len(FUNCTION_ERRORS)
    while low < high:
        middle = (low + high) // 2
        expectation = _expectation(case, {"function_error": FUNCTION_ERRORS[middle]})
        comparisons = judge(expectation, aim=OFFERED_SCORE, most_runs=affordable_runs(case))
        if all(one.score <= OFFERED_SCORE for one in comparisons):
            high = middle
        else:
            low = middle + 1
    return FUNCTION_ERRORS[low] if low < len(FUNCTION_ERRORS) else None


def _holds_only(precision: str, values: Array | None) -> bool:
    """An output whose every value fits the narrower type has been rounded to it."""
    if values is None:
        return False
    some = values.reshape(-1)[:: values.size // MOST_VALUES + 1]
    return np.array_equal(some, round_to(some, precision)) and len(np.unique(some)) >= FEWEST_TOKENS


def _effective_rank(z: Array) -> float:
    energies = np.square(np.linalg.svd(z[:1024, :1024], compute_uv=False))
    return float(energies.sum() ** 2 / np.square(energies).sum())


def _is_noise(expectation: Expectation, comparison: Comparison) -> bool:
    name = comparison.output.name
    exact = expectation.exact[name]
    error, level = comparison.error, expectation.best_level()
    assert error is not None
    if expectation.case.is_small:  # one run may leave a narrow token nearly still, and its error would then stand out
        level = next(level for level in expectation.levels() if level.runs >= STEADY_RUNS)
    sigma, rows = level.sigma[name], comparison.output.compared_in(error.shape)[..., 0]
    z, error, exact = (error / sigma)[rows], error[rows], exact[rows]
    tokens, channels = z.shape
    if tokens < FEWEST_TOKENS or channels < FEWEST_CHANNELS or comparison.score < LOWEST_SCORE:
        return False
    for rms in token_rms(z), token_rms(z.T):
        if rms.max() > MOST_UNEVEN * np.median(rms) or np.mean(rms < np.median(rms) / 20) > 0.15:
            return False
    # A few lost units, or one wrong head, span few directions.
    batches = expectation.deviations(RANK_RUNS if expectation.case.is_small else 1)
    usual_rank = np.median([_effective_rank((run / sigma)[rows]) for batch in batches for run in batch[name]])
    is_faint = np.square(z).mean() < FAINT_RMS**2
    if _effective_rank(z) < (LOWEST_FAINT_RANK if is_faint else LOWEST_RANK) * usual_rank:
        return False
    offset = tokens * np.square(z.mean(0)).sum() / np.square(z).sum()
    token_offset = channels * np.square(z.mean(1)).sum() / np.square(z).sum()
    factor = (np.square((error * exact).sum(1)) / np.square(exact).sum(1)).sum() / np.square(error).sum()
    return bool(offset - 1 / tokens < MOST_STRUCTURE and max(token_offset, factor) - 1 / channels < MOST_STRUCTURE)
