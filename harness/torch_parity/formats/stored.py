"""An exported array whose shape and type are known, and whose values are read when they are needed."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import CaseError
from .precision import FORMATS, Array, numpy_type

MAX_ARRAY_BYTES = 16 * 2**30
MAX_MEMBERS = 20_000
CHECKED_AT_ONCE = 2**20
INTEGER_TYPES = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

Shape = tuple[int, ...]


class Origin(NamedTuple):
    """Where an array comes from. A `.npy` file has no key, and an array in memory has only one."""

    file: str
    key: str
    alias: str = ""  # its name in the file, if `key` is a translation of that

    def __str__(self) -> str:
        if self.file and self.key:
            return f'"{self.alias or self.key}" in {self.file}'
        return self.file or f'"{self.key}"'


Wanted = Callable[[Origin], bool]  # false for what `ignore` lists


@dataclass(frozen=True)
class RowReader:
    """A `Stored.read` for a matrix whose rows can also be read without the others."""

    rows: Callable[[range], Array]
    count: int

    def __call__(self) -> Array:
        return self.rows(range(self.count))


class Stored(NamedTuple):
    origin: Origin
    shape: Shape
    type: str
    read: Callable[[], Array]
    int8_block: int = 0  # of a quantised matrix: the blocks in which its engine rounds its inputs to int8


def check_header(origin: Origin, shape: Shape, type_name: str, itemsize: int) -> None:
    if type_name not in FORMATS and type_name not in INTEGER_TYPES and type_name != "bool":
        raise CaseError(
            f"{origin} holds {type_name} values, which cannot be judged. "
            "Export real numbers as float64, float32, float16 or bfloat16."
        )
    if math.prod(shape) * itemsize > MAX_ARRAY_BYTES:
        raise CaseError(
            f"{origin} claims the shape {list(shape)}, which is over the limit of {MAX_ARRAY_BYTES >> 30} GiB "
            "for one array. Check the shape in its header, or export a smaller case."
        )


def check_members(file: str, keys: list[str]) -> None:
    if not keys:
        raise CaseError(f"{file} is empty: it holds no arrays. Export it again.")
    if len(keys) > MAX_MEMBERS:
        raise CaseError(f"{file} holds {len(keys):,} arrays; the limit is {MAX_MEMBERS:,}. Export a smaller case.")
    if len(set(keys)) < len(keys):
        twice = next(key for key, following in itertools.pairwise(sorted(keys)) if key == following)
        raise CaseError(f'{file} holds "{twice}" twice. Delete the file and export it again, without appending.')


def as_floats(stored: Stored, precision: str) -> Stored:
    """`stored` if it holds floating-point numbers. Writers without a 16-bit float type save its bits as uint16."""
    if stored.type in FORMATS:
        return stored
    if stored.type == "uint16" and precision in ("float16", "bfloat16"):
        half = numpy_type(precision)
        return stored._replace(type=precision, read=lambda: stored.read().astype(np.uint16).view(half))
    hint = ' If these are the bits of 16-bit floats, set precision = "bfloat16" or "float16".'
    raise CaseError(
        f"{stored.origin} holds {stored.type} values. Export it as floating-point numbers."
        + (hint if stored.type == "uint16" else "")
    )


def read_integers(stored: Stored) -> Array:
    values = stored.read()
    integers = values.astype(np.int64)
    if stored.type not in INTEGER_TYPES and (stored.type == "bool" or (integers != values).any()):
        raise CaseError(f"{stored.origin} must hold whole numbers. Export it as int32 or int64.")
    return integers


def _all_finite(values: Array) -> bool:
    """A large table goes in pieces, so that the flags take no memory."""
    if values.size <= CHECKED_AT_ONCE:
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)
    pieces = np.array_split(values, min(len(values), values.size // CHECKED_AT_ONCE + 1))
    return all(np.isfinite(piece).all() for piece in pieces)


def check_finite(origin: Origin, values: Array, axes: str = "") -> None:
    """`axes` names those of `values`, if they are not the exported ones."""
    if not _all_finite(values):
        first = np.argwhere(~np.isfinite(values))[0].tolist()
        place = f"{first}, as {axes}" if axes else first
        raise CaseError(
            f"{origin} holds {values[tuple(first)]} at {place}. Weights and inputs must be finite: "
            "look for memory that was never set, or a value too large for its type."
        )


def from_memory(arrays: Mapping[Any, Any], wanted: Wanted = lambda _: True, prefix: str = "") -> Iterator[Stored]:
    """NumPy, torch, JAX or MLX arrays by name. Nested mappings, and MLX's lists of layers, give dotted names."""
    for key, value in arrays.items():
        if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from from_memory(value, wanted, f"{prefix}{key}.")
        elif value is not None and wanted(origin := Origin("", f"{prefix}{key}")):
            yield _in_memory(origin, value)


def _in_memory(origin: Origin, value: Any) -> Stored:
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CaseError(f"{origin} is not an array: {error}") from None
    check_header(origin, array.shape, array.dtype.name, array.itemsize)
    return Stored(origin, array.shape, array.dtype.name, lambda: array)


def to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):  # torch, on any device
        value = value.detach().cpu()
    if not isinstance(value, np.ndarray) and str(getattr(value, "dtype", "")).endswith("bfloat16"):
        # Neither torch nor MLX hands this type to NumPy.
        widened = value.float().numpy() if hasattr(value, "detach") else value.tolist()
        return np.array(widened, numpy_type("bfloat16"), order="C")
    array = np.asarray(value, order="C")
    return array.view(numpy_type("bfloat16")) if array.dtype == "V2" else array
