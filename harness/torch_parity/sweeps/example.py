"""One drawn case, without its outputs."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..formats.precision import Array, round_to
from ..models.kinds import MODELS
from ..settings.toml_file import FILE_NAME, toml_text


class Example(NamedTuple):
    settings: dict[str, Any]  # what its parity.toml states
    arrays: dict[str, Array]

    def write(self, folder: str | os.PathLike[str]) -> None:
        """As a case folder that lacks only its outputs."""
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, FILE_NAME), "x", encoding="utf-8") as file:
            file.write(toml_text(self.settings))
        for name, array in self.arrays.items():
            np.save(os.path.join(folder, f"{name}.npy"), array)


def make_arrays(settings: Mapping[str, Any]) -> dict[str, Array]:
    """In C order, and as float32 values that the example's precision can hold."""
    arrays = {}
    for name, array in MODELS[settings["kind"]].draw(settings).items():
        is_float = array.dtype.kind == "f"
        arrays[name] = np.ascontiguousarray(round_to(array.astype("<f4"), settings["precision"]) if is_float else array)
    return arrays
