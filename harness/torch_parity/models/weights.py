"""Parameters in torch's layout, whatever layout they were exported in."""

import enum
import functools
import math
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ..errors import CaseError
from ..formats.precision import Array
from ..formats.stored import RowReader, Shape, Stored, as_floats, check_finite
from ..naming.structure import Structure, missing_error
from ..numerics.arrays import is_surely_finite
from ..numerics.host import release_free_memory
from ..settings.keys import Settings
from .outputs import View

TABLES = ("embed.weight", "positions.weight", "lm_head.weight")
LARGE_ARRAY = 2**23  # elements: from 32 MiB on, an array never takes the place of freed ones
PIECE = 2**19  # elements of a large table that are looked through at once: about what a cache holds
_PROJECTIONS = ("w_q", "w_k", "w_v", "w_o", "w_qkv")
_LINEARS = (*_PROJECTIONS, "linear1", "linear2", "gate", "lm_head")


class Parameter(NamedTuple):
    stored: Stored
    shape: Shape  # canonical: [out, in] or [width]
    view: View  # from the exported layout to the canonical one
    rows: slice | EllipsisType = ...  # its part of a packed projection


class Weights:
    """Reads parameters when they are asked for, and keeps none: a model need not fit in memory."""

    def __init__(self, parameters: dict[str, Parameter], *, keeps_types: bool = False) -> None:
        """With `keeps_types`, whoever uses a weight widens it."""
        self.parameters, self.keeps_types = parameters, keeps_types
        self._finite: set[int] = set()
        self._last: tuple[Stored, Array] | None = None  # a packed projection is asked for three times in a row

    def __contains__(self, name: str) -> bool:
        return name in self.parameters

    @functools.cached_property
    def size(self) -> int:
        """The number of parameters, without the tables."""
        return sum(math.prod(parameter.shape) for name, parameter in self.parameters.items() if name not in TABLES)

    @functools.cached_property
    def layers(self) -> int:
        return sum(name.endswith("linear1.weight") for name in self.parameters) or 1

    def shape(self, name: str) -> Shape:
        return self.parameters[name].shape

    def read(self, name: str) -> Array:
        stored, _, view, rows = self.parameters[name]
        if self._last and self._last[0] is stored:
            values = self._last[1]
        else:
            self._last = None
            if math.prod(stored.shape) >= LARGE_ARRAY:
                release_free_memory()
            values = stored.read()
        if rows is not ...:
            self._last = stored, values
        if id(stored) not in self._finite:
            if not is_surely_finite(values):
                check_finite(stored.origin, values)
            self._finite.add(id(stored))
        return view(values)[rows]

    def read_rows(self, name: str, numbers: list[int]) -> Array | None:
        """Some rows of a large table, which is never whole in memory. None if it is small, or cannot be read so."""
        stored, shape, view, _ = self.parameters[name]
        if not isinstance(reader := stored.read, RowReader) or view is not _same or math.prod(shape) < LARGE_ARRAY:
            return None
        if id(stored) not in self._finite:
            every_row, step = range(reader.count), max(1, PIECE // shape[1])
            for start in every_row[::step]:
                piece = reader.rows(every_row[start : start + step])
                if not is_surely_finite(piece) and not np.isfinite(piece).all():
                    self.read(name)  # which names the place in the whole table
            self._finite.add(id(stored))
        return np.concatenate([reader.rows(range(number, number + 1)) for number in numbers])

    def check_unread(self) -> None:
        """A weight that no exported output depends on must be sound too."""
        for name, parameter in self.parameters.items():
            if id(parameter.stored) not in self._finite:
                self.read(name)


def _same(array: Array) -> Array:
    return array


def _transposed(array: Array) -> Array:
    return array.T


def _flat(array: Array) -> Array:
    return array.reshape(-1)


def _kernel_into_heads(array: Array) -> Array:
    return array.reshape(len(array), -1).T  # [in, H, D]


def _kernel_from_heads(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1]).T  # [H, D, out]


class DenseOrder(enum.Enum):
    """Flax and Keras number layers as they are created, and nested calls create the outer one first."""

    AS_NAMED = enum.auto()
    OUTER_FIRST = enum.auto()
    EITHER = enum.auto()  # both are square


def dense_order(structure: Structure, arrays: list[Stored]) -> DenseOrder:
    for name, item in structure.parameters.items():
        if item.name.numbered and name.endswith("linear1.weight") and len(shape := arrays[item.at].shape) == 2:
            query = structure.parameters.get(name.replace("linear1", "self_attn.w_q"))
            if shape[0] == shape[1]:
                return DenseOrder.EITHER
            if query and shape[1:] == arrays[query.at].shape[:1]:  # kernels are [in, out], and this one's out is E
                return DenseOrder.OUTER_FIRST
    return DenseOrder.AS_NAMED


def arrange(structure: Structure, arrays: list[Stored], settings: Settings) -> dict[str, Parameter]:
    """Each exported parameter with its layout. Packed projections are still whole."""
    parameters = {}
    for name, item in structure.parameters.items():
        stored = as_floats(arrays[item.at], settings.precision)
        shape = stored.shape
        module, _, leaf = item.name.part.rpartition(".")
        module = module.rpartition(".")[2]
        if leaf != "weight" or module.startswith("norm"):
            kernel = structure.parameters.get(name.removesuffix("bias") + "weight") if len(shape) > 1 else None
            by_head = kernel is not None and shape == arrays[kernel.at].shape[1:]
            if not by_head and math.prod(shape) != max(shape, default=1):
                raise CaseError(f"{stored.origin} has the shape {list(shape)}, but {name} must be a vector.")
            parameters[name] = Parameter(stored, (math.prod(shape),), _same if len(shape) == 1 else _flat)
        elif len(shape) == 3 and module == "w_o":
            parameters[name] = Parameter(stored, (shape[2], shape[0] * shape[1]), _kernel_from_heads)
        elif len(shape) == 3 and module in _PROJECTIONS:
            parameters[name] = Parameter(stored, (shape[1] * shape[2], shape[0]), _kernel_into_heads)
        elif len(shape) != 2:
            raise CaseError(f"{stored.origin} has the shape {list(shape)}, but {name} must be a matrix.")
        elif _is_in_out(module, item.name.in_out, settings):
            parameters[name] = Parameter(stored, shape[::-1], _transposed)
        else:
            parameters[name] = Parameter(stored, shape, _same)
    return parameters


def _is_in_out(module: str, by_scheme: bool, settings: Settings) -> bool:
    if module not in _LINEARS:
        return False
    if settings.weight_layout is None or (module == "lm_head" and settings.kind == "gpt2"):
        return by_scheme
    return settings.weight_layout == "in_out"


def unpacked_names(name: str) -> tuple[str, ...]:
    return tuple(name.replace("w_qkv", part) for part in ("w_q", "w_k", "w_v")) if "w_qkv" in name else (name,)


def unpack(parameters: dict[str, Parameter], kind: str) -> Weights:
    """Split each packed projection into its queries, keys and values."""
    unpacked = dict(parameters)
    for name in [name for name in parameters if "w_qkv" in name]:
        whole = unpacked.pop(name)
        if (merge := name.partition("w_qkv")[0] + "w_o.weight") not in parameters:
            raise missing_error(merge, kind)
        total, queries = whole.shape[0], parameters[merge].shape[1]
        if total <= queries or (total - queries) % 2:
            raise CaseError(
                f"{whole.stored.origin} has the shape {list(whole.stored.shape)}, which does not split into "
                f"{queries} queries and as many keys as values. Check its shape, and `weight_layout`."
            )
        edges = [0, queries, (total + queries) // 2, total]
        for part, start, stop in zip(unpacked_names(name), edges, edges[1:], strict=False):
            if part in unpacked:
                raise CaseError(
                    f'"{part}" comes twice: as {unpacked[part].stored.origin} and in {whole.stored.origin}. Delete one.'
                )
            unpacked[part] = whole._replace(shape=(stop - start, *whole.shape[1:]), rows=slice(start, stop))
    return Weights(unpacked)


def heads_of_kernels(parameters: dict[str, Parameter]) -> tuple[int, Stored] | None:
    """The head count that a 3-D query kernel states."""
    for name, parameter in parameters.items():
        if parameter.view is _kernel_into_heads and name.endswith("w_q.weight"):
            return parameter.stored.shape[1], parameter.stored
    return None
