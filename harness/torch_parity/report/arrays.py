"""Reference outputs as text with every digit, or as files."""

import os
from collections.abc import Mapping

import numpy as np

from .. import atomic
from ..errors import CaseError
from ..formats.precision import Array
from ..paths import is_within


def _nested(array: Array, depth: int = 1) -> str:
    if array.ndim <= 1:
        return repr(array.tolist())  # the shortest digits that read back as the same float64
    return "[" + (",\n" + " " * depth).join(_nested(part, depth + 1) for part in array) + "]"


def format_arrays(outputs: Mapping[str, Array]) -> str:
    return "\n\n".join(f"{name}: float64 {list(array.shape)}\n{_nested(array)}" for name, array in outputs.items())


def save(outputs: Mapping[str, Array], destination: str, case: str) -> str:
    """Into a `.npz` file, a `.npy` file for `y` alone, or a folder. Returns what to tell the user."""
    suffix = os.path.splitext(destination)[1].lower()
    if suffix == ".npz":
        files = {destination: outputs}
    elif suffix != ".npy":
        files = {os.path.join(destination, f"{name}.npy"): {name: array} for name, array in outputs.items()}
    elif "y" in outputs:
        files = {destination: {"y": outputs["y"]}}
    else:
        raise CaseError(f"The outputs are {', '.join(outputs)}, and none is y. Give --out a .npz file or a folder.")
    for path in files:
        if os.path.lexists(path):
            raise CaseError(f"{path} exists, and is never overwritten. Choose another --out.")
    for path, arrays in files.items():
        with atomic.writing(path) as file:
            if suffix == ".npz":
                np.savez(file, **arrays)  # type: ignore[arg-type]
            else:
                np.save(file, next(iter(arrays.values())))
    inside = is_within(os.path.abspath(destination), os.path.abspath(case))
    warning = " It lies in the case's folder, where a check would take it for your code's output." if inside else ""
    return f"Saved {', '.join(name for arrays in files.values() for name in arrays)} in {destination}.{warning}"
