"""The first exact run of a program, and the further ones that show whether it has one right answer."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...errors import CaseError, blaming
from ...formats.precision import FORMATS, Array, storage_type
from ...numerics.arrays import to_tensor
from ...numerics.host import shielded
from ...numerics.run import Run
from ...settings.keys import Settings
from ..tensors import Tensors
from ..weights import Weights
from .model import ModuleModel
from .program import Outcome, Program, execute

THREAD_ORDER = 1e-12  # of an output's size: threads may add in another order from one run to the next


def run_exactly(
    model: ModuleModel,
    weights: Weights,
    inputs: dict[str, Array],
    settings: Settings,
    *,
    surveying: bool = False,
    limits: torch.dtype | None = None,
) -> Outcome:
    program, tensors = model.program, Tensors(weights, 0)
    run = Run(settings, weights.parameters, lambda name: tensors.get(name, torch.float64), {})
    shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in inputs.items())
    failure = f"{program.name} cannot run on {shapes or 'no input'}"
    with shielded(), torch.random.fork_rng(devices=[]), blaming(failure, "Check the inputs."):
        given = {name: to_tensor(values, torch.float64) for name, values in inputs.items()}
        if not surveying:
            torch.rand(1)  # so that this run draws other numbers
        return execute(program, run, given, model.data, torch.float64, surveying=surveying, limits=limits)


def first_run(program: Program, run: Callable[..., Outcome]) -> tuple[Outcome, str]:
    """Also says why the reference cannot judge anything, if it cannot."""
    first = run(surveying=True)
    if not first.outputs:
        raise CaseError(f"{program.name} returns no tensor, so there is nothing to compare.")
    if not (program.is_users or first.drew_random_numbers) or _agree(first, run(), THREAD_ORDER):
        return first, ""
    return first, (
        f"{program.name} is not deterministic: two runs on the same inputs give different outputs, so no output is "
        "the right one. Take its random numbers or its state as inputs."
    )


def with_own_limits(
    program: Program, first: Outcome, run: Callable[..., Outcome], settings: Settings
) -> tuple[dict[str, Tensor], str]:
    """The outputs of a program that uses its type's eps or tiny, once the precision is known, and any doubt of them."""
    precision = storage_type(settings.precision)
    if precision == "float32":
        return first.outputs, ""
    own = run(settings, limits=getattr(torch, precision))
    if precision == "float64":
        return own.outputs, ""
    # Code of 16 bits widens some values to float32, and a run in float64 cannot tell which of the two was meant.
    if _agree(first, own, FORMATS[precision].roundoff / 4):
        return first.outputs, ""
    return first.outputs, (
        f"{program.name} takes a constant from torch.finfo, and its output depends on whether that is {precision}'s or "
        "float32's. Write the number in its place."
    )


def _agree(first: Outcome, second: Outcome, share: float) -> bool:
    for name, value in first.outputs.items():
        other = second.outputs.get(name)
        if other is None or value.shape != other.shape:
            return False
        size = float(value.nan_to_num(0, 0, 0).abs().mean()) if value.is_floating_point() and value.numel() else 0
        if not torch.allclose(value, other, rtol=share, atol=share * size, equal_nan=True):
            return False
    return True
