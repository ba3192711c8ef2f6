"""A case's weights as tensors."""

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import Array
from .weights import TABLES, Weights

# Each run needs only a few rows of the embeddings, and reading them all again can take as long as the layers do.
LARGEST_KEPT_TABLE = 2**28
_NUMPY_TYPES = {torch.float64: np.float64, torch.float32: np.float32}


def to_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """Shares the memory of an array that has the type already. No step writes to its arguments."""
    if array.dtype.kind in "bi":
        return torch.from_numpy(array.copy())
    flags = array.flags
    return torch.from_numpy(array.astype(_NUMPY_TYPES[dtype], copy=not (flags.writeable and flags.aligned)))


def as_stored(array: Array) -> Tensor:
    """In its own type."""
    native = np.require(array, array.dtype.newbyteorder("=") if array.dtype.kind != "V" else None, ["C", "W", "A"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(native.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(native)


class Tensors:
    """Keeps tensors for the next run while they fit in `budget` bytes; a large model is read again layer by layer."""

    def __init__(self, weights: Weights, budget: int = 2**24) -> None:
        self._weights, self._budget = weights, budget
        self._kept: dict[tuple[str, torch.dtype], Tensor] = {}

    def get(self, name: str, dtype: torch.dtype) -> Tensor | None:
        if name not in self._weights.parameters:
            return None
        if name in TABLES and self._weights.parameters[name].stored.type != "float64":
            dtype = torch.float32  # exact, and half the size; whoever uses rows of a table widens those
        if (tensor := self._kept.get((name, dtype))) is None:
            values = self._weights.read(name)
            tensor = as_stored(values) if self._weights.keeps_types else to_tensor(values, dtype)
            if tensor.nbytes <= self._budget:
                self._budget -= tensor.nbytes
                self._kept[name, dtype] = tensor
            elif name == "embed.weight" and tensor.nbytes <= LARGEST_KEPT_TABLE:
                self._kept[name, dtype] = tensor
        return tensor
