"""Infers the precision of a case that states none. How one array was stored must not loosen the check of another."""

import numpy as np

from ..formats.precision import FORMATS, round_to
from .outputs import Output


def infer_precision(outputs: list[Output], input_types: list[str]) -> str:
    """The widest type among the outputs, unless the inputs and the final output agree on a narrower one."""
    # Attention maps are often saved narrow, only to be looked at, and even 16-bit kernels keep lse in float32.
    deciding = [output for output in outputs if output.role not in ("attention", "row statistic")] or outputs
    stored = {output.stored.type for output in deciding if output.stored}
    final = {output.stored.type for output in deciding if output.stored and output.is_final}
    widest = min((_type_of_values(output, stored) for output in deciding), key=_roundoff, default="float64")
    if len(final) == 1 and final == set(input_types):
        return max(widest, *final, key=_roundoff)
    if widest == "float64" and any(name != "float64" for name in input_types):
        return "float32"  # a float32 result that was widened on its way out
    return widest


def _type_of_values(output: Output, stored_types: set[str]) -> str:
    """An output that was only widened for its export still fits the type of the others."""
    if output.stored is None:
        return "float64"
    narrower = [name for name in stored_types if _roundoff(name) > _roundoff(output.stored.type)]
    for name in sorted(narrower, key=_roundoff, reverse=True):
        if output.values is None or np.array_equal(output.values, round_to(output.values, name), equal_nan=True):
            return name
    return output.stored.type


def _roundoff(name: str) -> float:
    return FORMATS[name].roundoff
