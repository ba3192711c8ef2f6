"""The arrays that a model takes. Validation, a sweep's values and the axis names in messages all come from these."""

from collections import Counter
from typing import Literal, NamedTuple

from ..errors import CaseError
from ..formats.stored import Shape
from ..naming.structure import Structure, missing_error, unused_error
from .weights import Weights, unpacked_names

Role = Literal["input", "token ids", "weight", "bias", "norm weight", "norm bias", "table", "slopes", "sinks", "output"]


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

    def words(self, batched: bool) -> tuple[str, ...]:
        """What messages call its axes. One that the user does not have has no name."""
        return tuple("" if axis is BATCH and not batched else axis.word for axis in self.axes)

    def shape(self, sizes: dict[str, int]) -> Shape:
        """In a model whose modules all have the same sizes, as a sweep's has."""
        return tuple(sizes[axis.size] for axis in self.axes)


ATTENTION_MAP = Slot("attn_weights", "output", (BATCH, HEADS, QUERIES, KEYS))
PER_HEAD = (
    Slot("alibi_slopes", "slopes", (HEADS,), optional=True, switch="alibi_slopes"),
    Slot("sinks", "sinks", (HEADS,), optional=True, switch="sinks"),
)


class Sizes:
    """The lengths of a case's axes. The first array that has an axis decides its length for all the others."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, str], int] = {}

    def __getitem__(self, axis: Axis) -> int:
        return self._lengths[axis.size, axis.scope]

    def __setitem__(self, axis: Axis, length: int) -> None:
        self._lengths[axis.size, axis.scope] = length

    def copy(self) -> Sizes:
        other = Sizes()
        other._lengths = dict(self._lengths)
        return other

    def get(self, axis: Axis) -> int:
        """0 if no array has it."""
        return self._lengths.get((axis.size, axis.scope), 0)

    def expected(self, slot: Slot, shape: Shape) -> Shape:
        """The shape that an array in `slot` must have. Axes that are new take their lengths from `shape`."""
        lengths = self._lengths
        return tuple(lengths.setdefault((axis.size, axis.scope), n) for axis, n in zip(slot.axes, shape, strict=True))

    def of(self, slot: Slot) -> Shape:
        return tuple(self[axis] for axis in slot.axes)


def check_parameters(slots: tuple[Slot, ...], structure: Structure, weights: Weights, sizes: Sizes) -> None:
    """That each has the shape of its slot, that none is missing, and that each has a use."""
    used, from_inputs = 0, sizes.copy()
    for slot in slots:
        if (parameter := weights.parameters.get(slot.name)) is None:
            if not slot.optional:
                raise missing_error(slot.name, structure.kind)
            continue
        used += 1
        if sizes.expected(slot, parameter.shape) != parameter.shape:
            raise _shape_error([slot for slot in slots if slot.name in weights], weights, from_inputs)
    if used < len(weights.parameters):
        names = {slot.name for slot in slots}
        for name, item in structure.parameters.items():
            if not names.issuperset(unpacked_names(name)):
                raise unused_error(item, structure.kind)


def _shape_error(slots: list[Slot], weights: Weights, sizes: Sizes) -> CaseError:
    """For the first array that differs from the inputs, or from most of the others."""
    votes: dict[tuple[str, str], Counter[int]] = {}
    for slot in slots:
        shape = weights.shape(slot.name)
        for axis, length in zip(slot.axes, shape, strict=True):  # a vector or a square matrix cannot be reversed
            votes.setdefault((axis.size, axis.scope), Counter())[length] += 2 if shape != shape[::-1] else 3
    for slot in slots:
        stored, shape, *_ = weights.parameters[slot.name]
        expected = sizes.expected(slot, tuple(votes[axis.size, axis.scope].most_common(1)[0][0] for axis in slot.axes))
        if expected != shape:
            break
    remedy = "Export it again."
    fits_reversed = len(shape) == 2 and expected[1] == shape[0] != shape[1]
    if fits_reversed and (expected[0] == shape[1] or _firm_lengths(slots, weights, slot.axes[0]) <= {shape[1]}):
        expected = shape[::-1]
        remedy = (
            'If all matrices are transposed, set weight_layout to "in_out" or "out_in". If only the shapes are '
            "reversed, as ggml lists them, write them the other way round."
        )
    axes = " as [out, in]" if len(shape) == 2 else ""
    return CaseError(
        f"{stored.origin} has the shape {list(stored.shape)}, which gives {slot.name} {list(shape)}{axes}; the inputs "
        f"and the other weights need {list(expected)}. {remedy}"
    )


def _firm_lengths(slots: list[Slot], weights: Weights, wanted: Axis) -> set[int]:
    """Of this axis, in the vectors and square matrices, which cannot have been reversed."""
    lengths = set()
    for slot in slots:
        if (shape := weights.shape(slot.name)) == shape[::-1]:
            lengths |= {length for axis, length in zip(slot.axes, shape, strict=True) if axis == wanted}
    return lengths
