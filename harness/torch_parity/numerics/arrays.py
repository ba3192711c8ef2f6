"""NumPy's arrays as tensors."""

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import FORMATS, Array

# From this many elements on, torch repays the cost of a call: it uses every core, and is quick with 16-bit types.
LARGE = 2**16
_NUMPY_TYPES = {torch.float64: np.float64, torch.float32: np.float32}


def to_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """Shares the memory of an array that has the type already. No step writes to its arguments."""
    if array.dtype.kind in "bi":
        return torch.from_numpy(array.copy())
    return torch.from_numpy(array.astype(_NUMPY_TYPES[dtype], copy=not _can_be_shared(array)))


def weight_to_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    """The same, and faster for a large matrix. It calls torch's operators, so it is not for use inside a module."""
    if array.dtype == _NUMPY_TYPES[dtype] or not _is_work_for_torch(array):
        return to_tensor(array, dtype)
    # NumPy asks for huge pages, which saves most page faults.
    return torch.from_numpy(np.empty_like(array, _NUMPY_TYPES[dtype])).copy_(_shared(array))


def as_stored(array: Array) -> Tensor:
    """In its own type."""
    return _shared(
        np.require(array, array.dtype.newbyteorder("=") if array.dtype.kind != "V" else None, ["C", "W", "A"])
    )


def is_surely_finite(array: Array) -> bool:
    """A quick look at a large array. False proves nothing, since a sum of finite values may overflow."""
    return _is_work_for_torch(array) and bool(_shared(array).sum().isfinite())


def _is_work_for_torch(array: Array) -> bool:
    return array.size >= LARGE and array.dtype.name in FORMATS and _can_be_shared(array)


def _can_be_shared(array: Array) -> bool:
    flags = array.flags
    return flags.writeable and flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0


def _shared(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
