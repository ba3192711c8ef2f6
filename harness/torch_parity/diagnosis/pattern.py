"""Says where an error is and what it looks like, for faults that no known cause explains."""

import itertools

import numpy as np

from ..formats.precision import Array
from ..models.model import Case
from ..models.outputs import Output
from ..results.text import listed
from ..verdict.judge import MAX_Z, RMS_Z, Comparison

MOST_RANGES = 6  # that a sentence lists
# A pattern is stated only if it leaves less than this share of the error's energy, beyond each element's rounding.
MOST_LEFT, ROUNDING_ENERGY = 0.01, 0.1
FEWEST_VALUES = 6  # a number that is fitted to fewer may fit by chance
MOST_WRONG_SHARE = 0.98  # of an axis. The few that are left are mostly outlier channels, whose noise is wide
BROKEN = 1e30  # stands for an infinite error, and can still be squared


def wrong_along(z: Array, axis: int) -> Array:
    """For each index along an axis, the score of everything at that index."""
    slices = np.minimum(np.abs(np.moveaxis(z, axis, 0).reshape(z.shape[axis], -1)), BROKEN)
    scores: Array = np.maximum(slices.max(1) / MAX_Z, np.sqrt(np.square(slices).mean(1)) / RMS_Z)
    return scores


def describe(case: Case, comparison: Comparison, exact: Array) -> str:
    output, z, error = comparison.output, comparison.z, comparison.error
    if z is None or error is None or output.values is None:
        return _wrong_shape(output)
    values = output.values.astype(np.float64)
    compared = output.compared
    if compared is not None and np.isinf(error).any() and np.isfinite(np.where(compared, error, 0)).all():
        return (
            f"{output.name} is not finite in rows that are padded or masked. Their values are not compared, but "
            "torch's are finite, and a NaN there reaches every row of the next layer, as 0 * NaN. Write zeros."
        )
    wrong = np.abs(z) > min(MAX_Z, np.abs(z).max() / 2)
    if wrong.sum() == 1 and z.size > 1 and _is_nearly_all(np.where(wrong, 0, z), z):
        place = ", ".join(f"{name} {i}" for name, i in zip(output.axes, np.argwhere(wrong)[0], strict=True) if name)
        where = f"Only one element of {output.name} is wrong{f', at {place}' if place else ''}."
    else:
        where = _where(case, comparison)
    everywhere = output.compared_in(z.shape)
    looks = (_look(values, exact, z, error, region) for region in (everywhere, wrong))
    return f"{where} {next(filter(None, looks), '')}".strip()


def _is_nearly_all(left: Array, z: Array) -> bool:
    """Whether little of the error is left, but for the rounding that a right output has too."""
    left, z = np.clip(left, -BROKEN, BROKEN), np.clip(z, -BROKEN, BROKEN)
    return bool(np.square(left).sum() - ROUNDING_ENERGY * z.size < MOST_LEFT * np.square(z).sum())


def _wrong_shape(output: Output) -> str:
    found = output.stored.shape if output.stored else ()
    if sorted(found) == sorted(output.shape):
        return f"{output.name} has its axes in another order. Check batch_first, weight_layout and the export."
    if [n for n in found if n != 1] == [n for n in output.shape if n != 1]:
        return f"{output.name} has the wrong number of axes. It has a batch axis exactly if the inputs do."
    return f"{output.name} has the wrong shape."


def _plural(name: str) -> str:
    return name[:-1] + "ies" if name.endswith("ry") else name.replace("index", "indice") + "s"


def _ranges(name: str, indices: Array) -> str:
    runs = [
        [int(i) for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = f" and {sum(map(len, runs[MOST_RANGES:]))} more" if len(runs) > MOST_RANGES else ""
    return f"{name if len(indices) == 1 else _plural(name)} {', '.join(words[:MOST_RANGES])}{more}"


def _where(case: Case, comparison: Comparison) -> str:
    output, z = comparison.output, comparison.z
    assert z is not None
    present = output.compared_in(z.shape)
    only, everywhere, mostly = [], [], []
    for axis, name in enumerate(output.axes):
        if not name or z.shape[axis] == 1:
            continue
        scores, held = wrong_along(z, axis), wrong_along(present * 1.0, axis) > 0
        shift = output.first_row if name in ("position", "query") else 0
        if 0 < (scores > 1).sum() < held.sum() and _clear_cut(scores[held]):
            if (scores > 1).sum() <= MOST_WRONG_SHARE * held.sum():
                only.append(_ranges(name, np.flatnonzero(scores > 1) + shift))
            continue
        everywhere.append(name)
        high = scores > 5 * np.median(scores[held])
        if np.square(scores[high]).sum() > 0.9 * np.square(scores).sum() and _clear_gap(scores[high], scores[~high]):
            mostly.append(_ranges(name, np.flatnonzero(high) + shift))
    if "channel" in everywhere:
        if inside := inside_heads(case, comparison):
            only += inside
        elif inside is not None and case.dims.heads > 1:
            everywhere.append("head")
    across = f" in every {listed(everywhere)}" if everywhere else ""
    largest = f" The error is largest in {listed(mostly)}." if mostly else ""
    if not only:
        return f"{output.name} is wrong{across}.{largest}"
    return f"{output.name} is wrong only in {listed(only)}; the rest is right.{largest}"


def _clear_cut(scores: Array) -> bool:
    """Whether right and wrong lie apart, and are not both ends of one spread around the limit."""
    return bool(np.median(scores[scores > 1]) > 4 * max(scores[scores <= 1].max(), 0.25))


def _clear_gap(high: Array, low: Array) -> bool:
    return bool(high.min() > 2 * low.max())


def inside_heads(case: Case, comparison: Comparison) -> list[str] | None:
    """Undo the output projection, and say which heads and features alone are wrong. None if it cannot be undone."""
    error, z = comparison.error, comparison.z
    if case.model.has_layers or not case.model.has_projections or comparison.output.name != "y":
        return None
    merge = case.weights.read("w_o.weight").astype(np.float64)
    if error is None or z is None or not np.isfinite(error).all() or np.linalg.matrix_rank(merge) < merge.shape[1]:
        return None
    undo = np.linalg.pinv(merge).T
    sigma = np.where(z != 0, error / np.where(z != 0, z, 1), 0).max(-1, keepdims=True)
    inner = (error @ undo) / np.maximum(sigma * np.sqrt(np.square(undo).sum(0)), np.finfo(np.float64).tiny)
    inner = inner.reshape(*error.shape[:-1], case.dims.heads, -1)
    if np.abs(inner).max() <= MAX_Z:
        return None
    found = []
    for axis, name, suffix in (-2, "head", ""), (-1, "feature", " of a head"):
        scores = wrong_along(inner, axis)
        if 0 < (scores > 1).sum() < len(scores) and _clear_cut(scores):
            found.append(_ranges(name, np.flatnonzero(scores > 1)) + suffix)
    return found


def _look(values: Array, exact: Array, z: Array, error: Array, wrong: Array) -> str:
    """What the wrong values are, if that is simple."""
    got, expected = values[wrong], exact[wrong]
    if not (finite := np.isfinite(got)).all():
        if wrong.sum() > (np.abs(z) > MAX_Z).sum():  # right values are among them
            return ""
        kind = "NaN" if np.isnan(got[~finite]).all() else "not finite"
        return f"{'The' if not finite.any() else f'{(~finite).sum()} of the'} wrong values are {kind}."
    sigma = np.abs(np.divide(error, z, out=np.full(z.shape, np.inf), where=z != 0))[wrong]

    def explains(guess: Array | float) -> bool:
        left = z.copy()
        left[wrong] = (got - guess) / sigma
        return _is_nearly_all(left, z) and bool((np.abs(left[wrong]) <= MAX_Z + np.abs(z[wrong]) / 50).all())

    if not got.any() and explains(0):
        return "The wrong values are zero: they may never be written."
    if got.size >= 3 and (got == got[0]).all() and explains(got[0]):
        return f"The wrong values are all {got[0]:g}: they may never be written."
    if got.size < FEWEST_VALUES:
        return ""
    if explains(expected * (factor := (got * expected).sum() / np.square(expected).sum())):
        return f"The wrong values are {factor:.7g} times the right ones."
    if explains(expected + (offset := (got - expected).mean())):
        return f"The wrong values are off by a constant {offset:.6g}."
    by_channel = np.where(wrong, error, 0).reshape(-1, z.shape[-1]).sum(0) / wrong.reshape(-1, z.shape[-1]).sum(0)
    if got.size >= 3 * wrong.reshape(-1, z.shape[-1]).any(0).sum() and explains((exact + by_channel)[wrong]):
        return "Each channel is off by its own constant, as with a wrong bias, or one that was not exported."
    if explains(np.sort(expected)[np.argsort(np.argsort(got))]) and np.ptp(expected) > got.size * np.median(sigma):
        return "The values are the right ones in another order: check strides and memory order."
    for source in range(len(exact)) if exact.ndim == 3 else ():
        if explains(np.broadcast_to(exact[source], exact.shape)[wrong]):
            return f"The wrong values are those of sample {source}: check the batch stride."
    return ""
