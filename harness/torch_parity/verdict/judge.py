"""Measures the user's error in units of noise, with as few noisy runs as the answer allows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..errors import CaseError
from ..formats.precision import FORMATS, Array
from ..models.model import Case
from ..models.outputs import Output
from ..results.cases import OutputResult
from ..results.text import Status
from .expectation import STAGES, Expectation, Level
from .scale import outlier_limit, token_rms

# The score is 1 at either limit. Of a billion normal errors, about two exceed 6 standard deviations.
MAX_Z = 6
# The noise is an upper estimate, so correct code has an RMS below 1. Twice that leaves room for outputs of few
# elements.
RMS_Z = 2
# Few runs can overestimate the noise, so an early pass needs a margin. By the number of runs:
PASS_AT = {0: 1.0, 1: 0.7, 4: 0.85, 16: 0.95, 64: 1.0}
# Few runs can also underestimate it, by much for one element, but not for the median token of many. These are the
# (score, score of the median token) from which a case whose runs are costly fails early.
FAIL_AT = {1: (1e5, 16), 4: (3e3, 4), 16: (100, 2)}
FEWEST_TOKENS = 8  # for their median to be steady
CHEAP_WORK = 2e6  # about 2 ms a run: up to here, waiting for 16 runs costs less than the diagnosis that follows
# An error of this share of the output would hide most real bugs, even if rounding explains it.
INCONCLUSIVE_SHARE = 0.1
# A part is allowed more than the whole, since some part always has more than the average. A row that was never written
# is off by all of its size.
VAGUE_PART_SHARE, LOST_ROW_SHARE = 0.2, 0.75
FEWEST_ELEMENTS = 16  # of a head or a sample, for its share to be more than chance
# Noise of this share of the gradients is no longer linear, and has a tail that 64 runs do not show.
DERAILED_SHARE = 0.5
RUNS_UP_TO_WORK, FEWEST_RUNS = ((10e6, 64), (50e6, 16)), 4  # the work of one run, and the most runs for it
ALLCLOSE_RTOL, ALLCLOSE_ATOL = 1e-5, 1e-8  # torch.allclose's own


class Comparison(NamedTuple):
    output: Output
    status: Status
    score: float
    error: Array | None = None  # user's minus exact: 0 in rows that are left out, inf where only one is finite
    z: Array | None = None  # the error in standard deviations of the noise
    runs: int = 0  # the noisy runs behind z


def affordable_runs(case: Case) -> int:
    """For a comparison that decides no verdict."""
    return next((runs for work, runs in RUNS_UP_TO_WORK if case.work <= work), FEWEST_RUNS)


def uses_allclose(case: Case) -> bool:
    return case.settings.rtol is not None or case.settings.atol is not None


def allclose_tolerance(case: Case, exact: Array) -> Array:
    rtol, atol = case.settings.rtol, case.settings.atol
    tolerance: Array = (ALLCLOSE_ATOL if atol is None else atol) + (ALLCLOSE_RTOL if rtol is None else rtol) * np.abs(
        exact
    )
    return np.maximum(tolerance, np.finfo(np.float64).tiny)


def difference(output: Output, values: Array, exact: Array) -> Array:
    error: Array = values.astype(np.float64) - exact
    if (rows := output.rows) is not None:
        poisonous = ~rows.may_be_nan & ~np.isfinite(values)
        error = np.where(~rows.left_out | poisonous, error, 0)
    if not math.isfinite(error.sum()):
        broken = ~np.isfinite(error)
        error[broken] = np.where(np.isfinite(values) == np.isfinite(exact), 0, np.inf)[broken]
    return error


def rms_of_compared(output: Output, z: Array) -> float:
    compared = output.compared
    count = z.size if compared is None else z.size * float(compared.mean())
    return math.sqrt(np.square(z.reshape(-1)).sum() / max(count, 1))


def judge(
    expectation: Expectation, values: Mapping[str, Array] | None = None, aim: float = 1, most_runs: int = STAGES[-1][0]
) -> list[Comparison]:
    """One comparison for each output. `values` stand in for the user's. Runs go on while the score is above `aim`."""
    case = expectation.case
    settled: dict[str, Comparison] = {}
    pending: list[tuple[Output, Array]] = []
    for output in case.outputs:
        given = output.values if values is None else values[output.name]
        exact = expectation.exact[output.name]
        if not expectation.changes and not math.isfinite(exact.sum()):
            raise CaseError(
                f"torch's own {output.name} is not finite in float64, so nothing can be compared. "
                "Check the weights and inputs for values that overflow, or that make it divide by zero."
            )
        if given is None:
            settled[output.name] = Comparison(output, "fail", math.inf)
            continue
        error = difference(output, given, exact)
        if uses_allclose(case):
            z = error / allclose_tolerance(case, np.nan_to_num(exact))
            score = float(np.abs(z).max())
            settled[output.name] = Comparison(output, "pass" if score <= 1 else "fail", score, error, z * MAX_Z)
        else:
            pending.append((output, error))

    for level in expectation.levels() if pending else ():
        for output, error in pending:
            one = _compare(output, error, level)
            is_last = level.runs == most_runs
            if _passes_early(expectation, one, level, aim) or is_last or _is_gross(expectation, one, level):
                settled[output.name] = one
        if not (pending := [item for item in pending if item[0].name not in settled]):
            break
    comparisons = [settled[output.name] for output in case.outputs]
    return comparisons if uses_allclose(case) else _mark_inconclusive(expectation, comparisons)


def _compare(output: Output, error: Array, level: Level) -> Comparison:
    sigma = level.sigma[output.name]
    z = error / sigma
    status: Status = "pass"
    if not math.isfinite(sigma.sum()):  # a noisy run overflowed, so anything may be right there
        unknown = ~np.isfinite(sigma)
        z[unknown] = 0 if level.runs else np.where(error[unknown], np.inf, 0)
        status = "inconclusive" if error[unknown].any() else "pass"
    score = max(float(np.abs(z).max()) / MAX_Z, rms_of_compared(output, z) / RMS_Z)
    return Comparison(output, status if score <= 1 else "fail", score, error, z, level.runs)


def _passes_early(expectation: Expectation, comparison: Comparison, level: Level, aim: float) -> bool:
    """Whether more runs could not fail it."""
    limit = PASS_AT[level.runs] * aim
    if not comparison.score <= limit:
        return False
    if not level.runs or expectation.changes:  # only a verdict is worth more runs
        return True
    assert comparison.z is not None
    return not (np.abs(comparison.z) / level.sure_share[comparison.output.name] > limit * MAX_Z).any()


def _is_gross(expectation: Expectation, comparison: Comparison, level: Level) -> bool:
    """Whether more runs could not save it."""
    case, z, runs = expectation.case, comparison.z, level.runs
    if not level.has_drift or z is None or comparison.score <= 1:
        return False
    if comparison.score == math.inf and not expectation.changes:
        return True
    if case.work < CHEAP_WORK and runs < (4 if expectation.changes else 16):  # a lost explanation is no false alarm
        return False
    any_element, median_token = FAIL_AT[runs]
    # A ReLU input that rounds across zero moves gradients a long way, and few runs may miss that.
    if comparison.output.is_gradient and case.settings.activation == "relu" and case.layers and runs < 16:
        return False
    tokens = token_rms(z)
    return (comparison.score > any_element and not comparison.output.is_gradient) or (
        tokens.size >= FEWEST_TOKENS and float(np.median(tokens)) / RMS_Z > median_token
    )


def _mark_inconclusive(expectation: Expectation, comparisons: list[Comparison]) -> list[Comparison]:
    """Gradients count together: some, such as the key bias's, are exactly zero, and any noise is large beside that."""
    errors: dict[str, float] = {}
    sizes: dict[str, float] = {}
    vague: set[str] = set()
    for one in comparisons:
        if one.status == "pass" and one.error is not None:
            error, size = _without_outliers(one.output, live_error(one), _compared_sizes(expectation, one.output))
            group = _group(one.output)
            errors[group] = errors.get(group, 0) + float(np.square(error).sum())
            sizes[group] = sizes.get(group, 0) + float(np.square(size).sum())
            if one.output.role == "tokens" and _has_vague_part(expectation.case, error, size):
                vague.add(group)
    vague |= {group for group, error in errors.items() if error > INCONCLUSIVE_SHARE**2 * sizes[group]}
    wrong_gradient = any(one.status == "fail" and one.output.is_gradient for one in comparisons)
    derailed = wrong_gradient and _noise_derails_gradients(expectation)

    def is_vague(one: Comparison) -> bool:
        if one.status == "pass":
            return _group(one.output) in vague
        return derailed and one.output.is_gradient and one.score < math.inf

    return [one._replace(status="inconclusive") if is_vague(one) else one for one in comparisons]


def live_error(comparison: Comparison) -> Array:
    """Without the rounding of a mask's constant."""
    error, masked = comparison.error, comparison.output.masked
    assert error is not None
    return error if masked is None else np.where(masked, 0, error)


def _has_vague_part(case: Case, error: Array, sizes: Array) -> bool:
    """Whether one row, or one head or sample, is so far off that it could be anything, however right the others are."""
    errors, squares = np.square(error).mean(-1), np.square(sizes).mean(-1)
    # A row may be small by chance, or below what the type can hold.
    floor = np.maximum(squares.mean(-1, keepdims=True) / 4, FORMATS[case.settings.precision].smallest_normal ** 2)
    squares = np.maximum(squares, floor)
    if (errors > LOST_ROW_SHARE**2 * squares).any():
        return True
    is_steady = error.shape[-1] * error.shape[-2] >= FEWEST_ELEMENTS
    return is_steady and bool((errors.sum(-1) > VAGUE_PART_SHARE**2 * squares.sum(-1)).any())


def _compared_sizes(expectation: Expectation, output: Output) -> Array:
    sizes = output.unmasked(np.abs(expectation.exact[output.name]))
    compared = output.compared
    return sizes if compared is None else sizes * compared


def _without_outliers(output: Output, error: Array, sizes: Array) -> tuple[Array, Array]:
    """An outlier and its error are scaled down together, so that it counts no more than a large ordinary channel."""
    if output.role != "tokens":
        return error, sizes
    limit = outlier_limit(sizes)
    weight = np.where((sizes > limit) & (limit > 0), limit / sizes, 1)
    return error * weight, sizes * weight


def _noise_derails_gradients(expectation: Expectation) -> bool:
    names = [output.name for output in expectation.case.outputs if output.is_gradient]
    noise, size = (
        sum(float(np.square(arrays[name]).sum()) for name in names)
        for arrays in (expectation.best_level().sigma, expectation.exact)
    )
    return noise > DERAILED_SHARE**2 * size > 0


def _group(output: Output) -> str:
    return "gradients" if output.is_gradient else output.name


def summarize(expectation: Expectation, comparison: Comparison) -> OutputResult:
    output, status, score, error, z, _ = comparison
    if error is None or z is None or output.values is None:
        found = list(output.stored.shape) if output.stored else None
        detail = f"has the shape {found}, expected {list(output.shape)}"
        return OutputResult(output.name, status, score, math.inf, math.inf, detail, wrong_shape=True)
    detail = ""
    if status != "pass":
        at = np.unravel_index(np.abs(z if status == "fail" else error).argmax(), z.shape)
        exported = output.view(np.arange(z.size).reshape(output.shape))
        index = [int(i) for i in np.unravel_index(exported[at], output.shape)]
        got, expected = float(output.values[at]), float(expectation.exact[output.name][at])
        digits = next((n for n in range(6, 17) if f"{got:.{n - 1}g}" != f"{expected:.{n - 1}g}"), 17)
        places = [int(i) + (output.first_row if axis == z.ndim - 2 else 0) for axis, i in enumerate(at)]
        named = list(zip(exported.strides, output.axes, places, strict=False))
        if not exported.flags.c_contiguous:  # in the order of the user's own axes
            named.sort(key=lambda axis: -axis[0])
        axes = ", ".join(f"{word} {i}" for _, word, i in named if word and "axis-" not in word)
        detail = f"worst at {index}{f' ({axes})' if axes else ''}: {got:.{digits}g}, expected {expected:.{digits}g}"
    energy = np.square(live_error(comparison) if status == "pass" else error).sum()
    relative = math.sqrt(energy / np.square(_compared_sizes(expectation, output)).sum()) if energy else 0.0
    return OutputResult(output.name, status, score, float(np.abs(error).max()), relative, detail)
