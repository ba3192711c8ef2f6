"""Recognises an approximate exp, activation or rsqrt by the shape of its error.

The error of a polynomial or a table is a function of its argument. Each function here gets a few simple error curves.
If some mix of their effects accounts for most of the user's error, that function is the approximate one.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import Array
from ..numerics import steps
from ..numerics.run import Patch, Step
from .causes.entry import norm_names
from .probe import Probe

NUDGE = 1e-3  # small enough to act linearly, and far above the rounding of a float32 trial
EXP_WAVES = 5  # the error of a polynomial of degree n has (n + 1) / 2 waves for each power of two
# An approximate erf or tanh has a few waves on each side of zero, and is exact from about 4 on.
ACTIVATION_WAVES, ACTIVATION_RANGE = 24, 4.0
# What is left of the error, for each degree of freedom that the fit has left, must be below this share.
MOST_LEFT = 0.35
FEWEST_FREE_VALUES = 16  # with fewer, a fit that good can be chance


def approximate_function(probe: Probe) -> str | None:
    """The name of the function whose error is what the output shows."""
    case = probe.case
    if case.model.has_layers and _varies_by_token(probe):
        return "the norms' rsqrt"
    if _explains(probe, list(_exp_errors())):
        return "softmax's exp"
    if case.model.has_layers and case.settings.activation != "relu" and _explains(probe, list(_activation_errors())):
        return "the activation's erf, tanh or exp"
    return None


def _exp_errors() -> Iterator[Patch]:
    """Fast exps split their argument into a power of two and a rest, so their error repeats with every power."""

    def wave(number: int, phase: float) -> Step:
        def wrap(step: Step, scores: Tensor) -> Any:
            powers = (scores - scores.amax(-1, keepdim=True)).nan_to_num(neginf=0) / math.log(2)
            return step(scores + NUDGE * torch.cos(2 * math.pi * (number * powers.frac() + phase)))

        return wrap

    return (Patch(steps.softmax, wave(number, phase)) for number in range(1, EXP_WAVES + 1) for phase in (0, 0.25))


def _activation_errors() -> Iterator[Patch]:
    def wave(number: int) -> Step:
        def wrap(step: Step, x: Tensor, activation: str) -> Any:
            place = (x / ACTIVATION_RANGE).clamp(-1, 1)
            return step(x, activation) + NUDGE * x * torch.cos(number * math.pi * (place + 1) / 2)

        return wrap

    return (Patch(steps.activate, wave(number)) for number in range(ACTIVATION_WAVES))


def _effects(probe: Probe, patches: list[Patch]) -> Array:
    """[elements, patches], in units of noise."""
    residuals = [probe.residual([patch]) for patch in patches]
    return np.stack([probe.error - residual for residual in residuals if residual is not None], 1)


def _is_most(left: float, free_values: int, error: Array) -> bool:
    whole = float(np.square(error).sum())
    return free_values >= FEWEST_FREE_VALUES and left / free_values < MOST_LEFT * whole / int(np.count_nonzero(error))


def _explains(probe: Probe, patches: list[Patch]) -> bool:
    effects = _effects(probe, patches)
    left = np.square(probe.error - effects @ np.linalg.lstsq(effects, probe.error)[0]).sum()
    # An error in a few elements has few degrees of freedom, however many elements there are.
    values = min(int(np.count_nonzero(probe.error)), int(3 * probe.spread))
    return _is_most(left, values - len(patches), probe.error)


def _varies_by_token(probe: Probe) -> bool:
    """An approximate rsqrt scales each token in each norm by a factor of its own."""
    case, output = probe.case, probe.case.outputs[0]
    if output.role != "tokens" or output.values is None or case.model.survey:
        return False
    layers = [*case.encoder.layers, *case.stack.layers]
    sites = [f"{layer.prefix}{name}." for layer in layers for name in norm_names(case)]
    if case.stack.norm:
        sites.append(case.stack.norm)
    if 2 * len(sites) > (width := output.values.shape[-1]):
        return False
    patches = [Patch(steps.normalize, lambda step, *given: step(*given) * (1 + NUDGE), (site,)) for site in sites]
    error = probe.error[: output.values.size].reshape(-1, width, 1)
    effects = _effects(probe, patches)[: output.values.size].reshape(-1, width, len(sites))
    wrong = error.any((1, 2))
    error, effects = error[wrong], effects[wrong]
    by_token = float(np.square(error - effects @ (np.linalg.pinv(effects) @ error)).sum())
    flat = effects.reshape(-1, len(sites))
    shared = float(np.square(error.ravel() - flat @ np.linalg.lstsq(flat, error.ravel())[0]).sum())
    # One factor for all tokens is a wrong formula, not an approximation.
    return _is_most(by_token, len(error) * (width - len(sites)), error) and by_token < MOST_LEFT * shared
