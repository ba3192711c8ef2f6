"""Lets transformers place a checkpoint's weights without reading them.

It gets placeholders that take no memory. Whatever it does to them, such as stacking a layer's experts, is written down
and done again whenever that weight is read.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...formats.precision import FORMATS, Array
from ...formats.stored import Stored, to_numpy
from ...numerics.arrays import as_stored
from ...numerics.lowering.marks import tensors_in, with_tensors
from ...numerics.lowering.operators import Sort, describe

_UNCHANGED_BY = ("contiguous", "clone", "detach", "data")


class Deferring(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, tuple[Tensor, Stored]] = {}  # by the address of each placeholder's one element

    def placeholder(self, stored: Stored) -> Tensor:
        """It holds NaN, so that nothing which is computed from it in another way can pass for a weight."""
        if stored.type not in FORMATS:
            return as_stored(stored.read())
        tensor = torch.full((), math.nan, dtype=torch.float64, device="cpu").expand(stored.shape)
        self._sources[tensor.data_ptr()] = tensor, stored
        return tensor

    def source(self, tensor: Tensor) -> Stored | None:
        found = None if tensor.is_meta else self._sources.get(tensor.data_ptr())
        return found[1] if found and found[0].shape == tensor.shape else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(function)
        if operator.in_place and operator.name.endswith(("normal", "uniform")):
            target = next(tensors_in((args, kwargs)))
            if self.source(target):  # a weight that is computed from loaded ones, which filling it would not change
                return target
        if operator.in_place or operator.sort in (Sort.QUESTION, Sort.FACTORY) or operator.name == "set":
            return function(*args, **kwargs)
        sources = [source for tensor in tensors_in((args, kwargs)) if (source := self.source(tensor))]
        if not sources:
            return function(*args, **kwargs)
        if operator.name in _UNCHANGED_BY or operator.sort is Sort.CAST:
            return function(*args, **kwargs) if operator.name in ("detach", "data") else args[0]
        compute = functools.partial(self._computed, function, args, kwargs)
        if operator.name in ("equal", "allclose"):  # whether two weights that may be tied are the same
            return compute()
        on_meta = with_tensors((args, kwargs), lambda tensor: torch.empty_like(tensor, device="meta"))
        shapes = function(*on_meta[0], **on_meta[1])
        places = iter(range(len(list(tensors_in(shapes)))))

        def deferred(shape: Tensor) -> Tensor:
            read = functools.partial(_one_result, compute, next(places))
            return self.placeholder(sources[0]._replace(shape=tuple(shape.shape), read=read))

        return with_tensors(shapes, deferred)

    def _computed(self, function: Any, args: Any, kwargs: Any) -> Any:
        def real(tensor: Tensor) -> Tensor:
            return as_stored(source.read()) if (source := self.source(tensor)) else tensor

        return function(*with_tensors(args, real), **with_tensors(kwargs, real))


def _one_result(compute: Any, place: int) -> Array:
    return to_numpy(list(tensors_in(compute()))[place])
