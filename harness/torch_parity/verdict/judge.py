"""Measures the user's error in units of noise, with as few noisy runs as the answer allows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..cases.case import Case, Output
from ..cases.precision import Array
from ..errors import CaseError
from ..results import OutputResult, Status
from .expectation import RUNS, Expectation, Level, token_rms

MAX_Z, RMS_Z = 6, 2  # the score is 1 at either
# Few runs can overestimate the noise, so an early pass needs a margin.
PASS_AT = {0: 1.0, 1: 0.7, 4: 0.85, 16: 0.95, 64: 1.0}
# Few runs can also underestimate it, by much for one element, but not for the median token of many. These are the
# (score, score of the median token) from which a case whose runs are costly fails early.
FAIL_AT = {1: (1e5, 16), 4: (3e3, 4), 16: (100, 2)}
FEWEST_TOKENS = 8
CHEAP_WORK = 2e6
INCONCLUSIVE_SHARE = 0.1
DERAILED_SHARE = 0.5
ALLCLOSE_RTOL, ALLCLOSE_ATOL = 1e-5, 1e-8


class Comparison(NamedTuple):
    output: Output
    status: Status
    score: float
    error: Array | None = None  # user's minus exact: 0 in rows that are left out, inf where only one is finite
    z: Array | None = None


def uses_allclose(case: Case) -> bool:
    return case.settings.rtol is not None or case.settings.atol is not None


def allclose_tolerance(case: Case, exact: Array) -> Array:
    rtol, atol = case.settings.rtol, case.settings.atol
    tolerance: Array = (ALLCLOSE_ATOL if atol is None else atol) + (ALLCLOSE_RTOL if rtol is None else rtol) * np.abs(
        exact
    )
    return np.maximum(tolerance, np.finfo(np.float64).tiny)


def difference(case: Case, output: Output, values: Array, exact: Array) -> Array:
    error: Array = values.astype(np.float64) - exact
    if (compared := case.compared(output)) is not None:
        error = np.where(compared, error, 0)
    if not math.isfinite(error.sum()):
        broken = ~np.isfinite(error)
        error[broken] = np.where(np.isfinite(values) == np.isfinite(exact), 0, np.inf)[broken]
    return error


def _count(case: Case, output: Output, size: int) -> float:
    compared = case.compared(output)
    return size if compared is None else size * float(compared.mean())


def score_of(z: Array, count: float) -> float:
    flat = z.reshape(-1)
    return max(float(np.abs(flat).max()) / MAX_Z, math.sqrt(np.square(flat).sum() / count) / RMS_Z)


def judge(expectation: Expectation, values: Mapping[str, Array] | None = None, aim: float = 1) -> list[Comparison]:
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
                "Check the sizes of the weights and inputs, and layer_norm_eps."
            )
        if given is None:
            settled[output.name] = Comparison(output, "fail", math.inf)
            continue
        error = difference(case, output, given, exact)
        if uses_allclose(case):
            z = error / allclose_tolerance(case, np.nan_to_num(exact))
            score = float(np.abs(z).max())
            settled[output.name] = Comparison(output, "pass" if score <= 1 else "fail", score, error, z * MAX_Z)
        else:
            pending.append((output, error))

    for level in expectation.levels() if pending else ():
        for output, error in pending:
            one = _compare(case, output, error, level)
            if (
                one.score <= PASS_AT[level.runs] * aim
                or level.runs == RUNS[-1]
                or _is_gross(expectation, one, level.runs)
            ):
                settled[output.name] = one
        if not (pending := [item for item in pending if item[0].name not in settled]):
            break
    comparisons = [settled[output.name] for output in case.outputs]
    return comparisons if uses_allclose(case) else _mark_inconclusive(expectation, comparisons)


def _compare(case: Case, output: Output, error: Array, level: Level) -> Comparison:
    sigma = level.sigma[output.name]
    z = error / sigma
    status: Status = "pass"
    if not math.isfinite(sigma.sum()):  # a noisy run overflowed, so anything may be right there
        unknown = ~np.isfinite(sigma)
        z[unknown] = 0 if level.runs else np.where(error[unknown], np.inf, 0)
        status = "inconclusive" if error[unknown].any() else "pass"
    score = score_of(z, _count(case, output, z.size))
    return Comparison(output, status if score <= 1 else "fail", score, error, z)


def _is_gross(expectation: Expectation, comparison: Comparison, runs: int) -> bool:
    """Whether more runs could not save it."""
    case, z = expectation.case, comparison.z
    if not runs or z is None or comparison.score <= 1:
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
    for output, status, _, error, _ in comparisons:
        if status == "pass" and error is not None:
            group, exact = _group(output), expectation.exact[output.name]
            if (compared := expectation.case.compared(output)) is not None:
                exact = exact * compared
            errors[group] = errors.get(group, 0) + float(np.square(error).sum())
            sizes[group] = sizes.get(group, 0) + float(np.square(exact).sum())
    vague = {group for group, error in errors.items() if error > INCONCLUSIVE_SHARE**2 * sizes[group]}
    wrong_gradient = any(one.status == "fail" and one.output.is_gradient for one in comparisons)
    derailed = wrong_gradient and _noise_derails_gradients(expectation)

    def is_vague(one: Comparison) -> bool:
        if one.status == "pass":
            return _group(one.output) in vague
        return derailed and one.output.is_gradient and one.score < math.inf

    return [one._replace(status="inconclusive") if is_vague(one) else one for one in comparisons]


def _noise_derails_gradients(expectation: Expectation) -> bool:
    """Noise that nears the gradients' own size is no longer linear, and has a tail that 64 runs do not show."""
    names = [output.name for output in expectation.case.outputs if output.is_gradient]
    noise, size = (
        sum(float(np.square(arrays[name]).sum()) for name in names)
        for arrays in (expectation.best_level().sigma, expectation.exact)
    )
    return noise > DERAILED_SHARE**2 * size > 0


def _group(output: Output) -> str:
    return "gradients" if output.is_gradient else output.name


def summarize(comparison: Comparison, exact: Array) -> OutputResult:
    output, status, score, error, z = comparison
    if error is None or z is None or output.values is None:
        found = list(output.stored.shape) if output.stored else None
        detail = f"has the shape {found}, expected {list(output.shape)}"
        return OutputResult(output.name, status, score, math.inf, detail)
    detail = ""
    if status != "pass":
        at = np.unravel_index(np.abs(z if status == "fail" else error).argmax(), z.shape)
        exported = output.view(np.arange(z.size).reshape(output.shape))[at]
        index = [int(i) for i in np.unravel_index(exported, output.shape)]
        got, expected = float(output.values[at]), float(exact[at])
        digits = next((n for n in range(6, 17) if f"{got:.{n - 1}g}" != f"{expected:.{n - 1}g}"), 17)
        detail = f"worst at {index}: {got:.{digits}g}, expected {expected:.{digits}g}"
    return OutputResult(output.name, status, score, float(np.abs(error).max()), detail)
