"""Recognises values that went through text with too few digits."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..formats.precision import Array
from ..models import evaluate
from ..numerics import steps
from ..numerics.run import Patch, Step
from ..verdict.expectation import Expectation
from ..verdict.judge import MAX_Z, Comparison, difference, rms_of_compared, uses_allclose
from ..verdict.scale import token_rms
from .causes.entry import Variant

RUNS = 4  # that measure what the printing of the inputs does
MOST_RMS = 1.4  # the error of printing is known well, so this is tighter than the verdict's limit
FEWEST_VALUES = 12  # different ones, for their all being round to be no chance
MOST_VALUES = 4096  # that are looked at
MOST_DIGITS = 7  # float32 itself has little more
FIX = "Export the values in binary, or print them with 9 significant digits (%.9g)"


Spacing = Callable[[Array], Array]  # the distance between two printable numbers near each value


def _forms() -> Iterator[tuple[str, Spacing]]:
    for digits in range(1, MOST_DIGITS + 1):

        def fixed(x: Array, digits: int = digits) -> Array:
            return np.full(x.shape, 10.0**-digits)

        def floating(x: Array, digits: int = digits) -> Array:
            return np.asarray(10.0 ** (np.floor(np.log10(np.maximum(np.abs(x), 1e-300))) + 1 - digits))

        yield f"{digits} decimals", fixed
        yield f"{digits} significant digits", floating


def _round_values(values: Array, spacing: Spacing) -> int:
    """How many different values are printable by more than chance, if all are printable."""
    values = values[np.isfinite(values) & (values != 0)].astype(np.float64)
    steps_apart, of_float32 = spacing(values), np.spacing(np.abs(values).astype(np.float32))
    if not (abs(values - np.round(values / steps_apart) * steps_apart) <= of_float32).all():
        return 0
    return len(np.unique(values[steps_apart > 2 * of_float32]))


def _form_of(values: Array) -> tuple[str, Spacing] | None:
    sample = values.reshape(-1)[:MOST_VALUES]
    return next((form for form in _forms() if _round_values(sample, form[1]) >= FEWEST_VALUES), None)


def printed(expectation: Expectation, failed: list[Comparison]) -> tuple[Variant | None, str]:
    """The fault, if printing accounts for the whole error. Otherwise a hint, if an output was printed all the same."""
    outputs = [one.output for one in failed if one.output.values is not None]
    found = [how for output in outputs if output.values is not None and (how := _form_of(output.values))]
    if not found or len(found) < len(failed) or uses_allclose(expectation.case):
        return None, ""
    case, words, inputs_too = expectation.case.with_outputs(outputs), found[0][0], []
    generator = np.random.default_rng(0)

    def unprinted(step: Step, *arguments: Any) -> Any:
        """An input or a weight as it may have been before it was printed."""
        if (x := step(*arguments)) is None:
            return x
        values, spacing = x.detach().double().numpy(), found[0][1]
        if not _round_values(values.reshape(-1)[:MOST_VALUES], spacing):
            return x
        inputs_too.append(True)
        return x + torch.from_numpy(spacing(values) * generator.uniform(-0.5, 0.5, x.shape)).to(x.dtype)

    patches = [Patch(steps.load, unprinted), Patch(steps.parameter, unprinted)]
    runs = [evaluate.by_equations(case, expectation.tensors, patches) for _ in range(RUNS)]
    for output, (_, step) in zip(outputs, found, strict=True):
        assert output.values is not None
        exact = expectation.exact[output.name]
        moved = token_rms(np.concatenate([run[output.name] - exact for run in runs], -1))
        sigma = np.sqrt(moved**2 + step(exact) ** 2 / 12 + expectation.best_level().sigma[output.name] ** 2)
        z = difference(output, output.values, exact) / sigma
        if not (np.abs(z).max() <= MAX_Z and rms_of_compared(output, z) <= MOST_RMS):
            return None, f"The values of {outputs[0].name} have only {words}, as if they were printed. {FIX}."
    what = "the arrays were" if inputs_too else f"{outputs[0].name} was"
    return Variant(f"{what} printed with {words}, and read back", (), fix=FIX), ""
