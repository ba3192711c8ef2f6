"""Builds a module whose buffers are exact."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...numerics.lowering.constants import default_type
from ...numerics.lowering.mode import widened_types


class _InFloat64(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, args, kwargs = widened_types(function, args, kwargs or {}, torch.float64)
        return function(*args, **kwargs)


@contextlib.contextmanager
def in_float64(device: str = "cpu") -> Iterator[None]:
    """Tables such as rotary frequencies come out in float64, and the host's random numbers are not used up."""
    own_random_numbers = torch.random.fork_rng(devices=[])
    with (
        own_random_numbers,
        torch.inference_mode(False),
        default_type(torch.float64),
        torch.device(device),
        _InFloat64(),
    ):
        yield
