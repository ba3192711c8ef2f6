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

    @property
    def stated(self) -> dict[str, Any]:
        """Without a reference's own dimensions, which are settings only for the subject."""
        return {key: value for key, value in self.settings.items() if key not in self.settings.get("dimensions", ())}

    def _as_text(self) -> dict[str, Any]:
        stated = self.stated
        if callable(reference := stated.get("reference")):
            stated["reference"] = getattr(reference, "__name__", type(reference).__name__)
        return stated

    def write(self, folder: str | os.PathLike[str]) -> None:
        """As a case folder that lacks only its outputs."""
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, FILE_NAME), "x", encoding="utf-8") as file:
            file.write(toml_text(self._as_text()))
        for name, array in self.arrays.items():
            np.save(os.path.join(folder, f"{name}.npy"), array)


def make_arrays(settings: Mapping[str, Any]) -> dict[str, Array]:
    return as_given(MODELS[settings["kind"]].draw(settings), settings["precision"])


def as_given(arrays: Mapping[str, Array], precision: str) -> dict[str, Array]:
    """In C order, and as float32 values that the example's precision can hold."""
    given = {}
    for name, array in arrays.items():
        given[name] = np.array(
            round_to(array.astype("<f4"), precision) if array.dtype.kind == "f" else array, order="C"
        )
    return given
