"""A case's weights as tensors."""

import torch
from torch import Tensor

from ..numerics.arrays import as_stored, weight_to_tensor
from .weights import TABLES, Weights

# Reading all of the embeddings again for each run can take as long as the layers do.
LARGEST_KEPT_TABLE = 2**28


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
            tensor = as_stored(values) if self._weights.keeps_types else weight_to_tensor(values, dtype)
            if tensor.nbytes <= self._budget:
                self._budget -= tensor.nbytes
                self._kept[name, dtype] = tensor
            elif name == "embed.weight" and tensor.nbytes <= LARGEST_KEPT_TABLE:
                self._kept[name, dtype] = tensor
        return tensor
