"""The arrays that a model takes. Validation, a sweep's values and the axis names in messages all come from these."""

from typing import Literal, NamedTuple

from ..formats.stored import Shape

Role = Literal["input", "token ids", "weight", "bias", "norm weight", "norm bias", "table", "output"]


class Axis(NamedTuple):
    size: str  # the name of its length, such as "embed_dim"
    word: str  # what messages call one index along it
    scope: str = ""  # the module in which that length is the same everywhere; empty for the whole model


BATCH = Axis("batch", "sample")
HEADS = Axis("num_heads", "head")
QUERIES = Axis("query_len", "query")
KEYS = Axis("key_len", "key")


class Slot(NamedTuple):
    name: str
    role: Role
    axes: tuple[Axis, ...]  # in the canonical order
    optional: bool = False
    switch: str = ""  # for an optional slot, the key with which a sweep asks for it

    def shape(self, sizes: dict[str, int]) -> Shape:
        """In a model whose modules all have the same sizes, as a sweep's has."""
        return tuple(sizes[axis.size] for axis in self.axes)


class Sizes:
    """The lengths of a case's axes. The first array that has an axis decides its length for all the others."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, str], int] = {}

    def __getitem__(self, axis: Axis) -> int:
        return self._lengths[axis.size, axis.scope]

    def get(self, axis: Axis) -> int:
        """0 if no array has it."""
        return self._lengths.get((axis.size, axis.scope), 0)

    def expected(self, slot: Slot, shape: Shape) -> Shape:
        """The shape that an array in `slot` must have. Axes that are new take their lengths from `shape`."""
        lengths = self._lengths
        return tuple(lengths.setdefault((axis.size, axis.scope), n) for axis, n in zip(slot.axes, shape, strict=True))

    def of(self, slot: Slot) -> Shape:
        return tuple(self[axis] for axis in slot.axes)
