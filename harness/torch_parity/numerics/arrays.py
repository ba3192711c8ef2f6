"""NumPy's arrays as tensors."""

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import Array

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
