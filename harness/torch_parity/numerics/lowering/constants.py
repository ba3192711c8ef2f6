"""Operators on values that come only from positions, masks and buffers."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import steps
from .call import Call
from .marks import Mark, is_float, mark_of, marked, tensors_in, version_of, with_tensors

_PRODUCTS = ("mul", "matmul", "bmm", "outer", "einsum")
_TO_WHOLE_NUMBERS = ("long", "int", "floor", "ceil", "round", "trunc", "bucketize")


@contextlib.contextmanager
def default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def compute_constant(call: Call) -> Any:
    name, operands = call.operator.name, list(tensors_in((call.args, call.kwargs)))
    angles = next((mark.angles for mark in map(mark_of, operands) if mark.angles is not None), None)
    if _makes_whole_numbers(call):
        with default_type(torch.float32):
            return with_tensors(_in_float32(call), lambda x: x.to(call.dtype) if is_float(x) else x)
    if name in _PRODUCTS and len(operands) == 2 and (rotary := _rotary_product(call, *operands)):
        result, angles = rotary
    elif name in ("cos", "sin", "polar"):
        angle = operands[-1]
        result = call.native_on(lambda x: call.run(steps.angle_table, x) if x is angle else x)
    else:
        result = call.native()
    if is_float(result) and not any(result is operand for operand in operands):
        marked(result, Mark(angles=angles, again=functools.partial(_again, call, _versions(call))))
    return result


def _makes_whole_numbers(call: Call) -> bool:
    """Whether 1.9999999 or 2 comes out decides a position's bucket, so float32's answer is a part of the model."""
    types = [item for item in (*call.args, *call.kwargs.values()) if isinstance(item, torch.dtype)]
    is_cast = call.operator.name in ("to", "type") and types in ([torch.int64], [torch.int32])
    return (is_cast or call.operator.name in _TO_WHOLE_NUMBERS) and is_float(call.argument(0, "input"))


def _versions(call: Call) -> list[int]:
    return [version_of(x) for x in tensors_in((call.args, call.kwargs))]


def _again(call: Call, versions: list[int]) -> Any:
    """None if an operand has been written to since the call."""
    return _in_float32(call) if _versions(call) == versions else None


def _in_float32(call: Call) -> Any:
    def narrow(x: Tensor) -> Tensor:
        again = mark_of(x).again
        value: Tensor | None = again() if again else None
        value = x if value is None else value
        return value.float() if value.is_floating_point() else value

    return call.native_on(narrow)


def _rotary_product(call: Call, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """Positions times frequencies: the product, and its angles as [B or 1, L, D/2]."""
    for table, positions in (first, second), (second, first):
        if (exact := _frequencies(table)) is None or positions.ndim == 0 or (positions.double() % 1).any():
            continue
        call.note(steps.frequency_table, rope_base=float(f"{rotary_base(exact):.6g}"))
        used = call.run(steps.frequency_table, exact)
        along = [len(exact) if axis == _long_axis(table) else 1 for axis in range(table.ndim)]
        changed = (table * (used / exact).reshape(along)).to(table.dtype)
        operands = {id(table): changed}
        length = next((size for size in reversed(positions.shape) if size > 1), 1)
        angles = positions.reshape(-1, length, 1) * used
        return call.native_on(lambda x, operands=operands: operands.get(id(x), x)), angles  # type: ignore[misc]
    return None


def _long_axis(table: Tensor) -> int:
    return max(axis for axis, size in enumerate(table.shape) if size > 1)


def _frequencies(table: Tensor) -> Tensor | None:
    """Its values as a vector, if they fall from at most 1 towards 0. The vector may be repeated for each sample."""
    if not table.is_floating_point() or table.numel() < 2:
        return None
    rows = table.movedim(_long_axis(table), -1).reshape(-1, table.shape[_long_axis(table)])
    vector = rows[0]
    falls = vector[0] <= 1 and vector[-1] > 0 and (vector.diff() < 0).all()
    return vector if falls and (rows == vector).all() else None


def rotary_base(frequencies: Tensor) -> float:
    """From the two highest, which no scaling for long contexts changes, or both alike."""
    return math.exp(min(math.log(frequencies[0] / frequencies[1]) * len(frequencies), 700))
