"""One array that the user's code computed, and how to find its counterpart among the reference's values."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from ..formats.precision import FORMATS, Array
from ..formats.stored import Shape, Stored

View = Callable[[Array], Array]  # from the exported layout to the canonical one, without a copy
Role = Literal["tokens", "attention", "row statistic", "input gradient", "weight gradient"]


class Rows(NamedTuple):
    """The rows that are not compared. A case has them as [B, H or 1, L]; an output, shaped to broadcast to it."""

    left_out: Array
    undefined: Array  # of those, the ones for which torch has no single answer, as opposed to a useless one
    may_be_nan: Array  # of those, the ones for which torch itself gives NaN on one of its paths

    def changed(self, change: Callable[[Array], Array]) -> Rows:
        return Rows(*map(change, self))


class Output(NamedTuple):
    name: str
    role: Role
    keys: tuple[str, ...]  # of the reference's values; several for the gradient of a packed projection
    shape: Shape  # the shape that it must be exported in
    view: View
    axes: tuple[
        str, ...
    ]  # what messages call an index along each canonical axis; empty for an axis that is not exported
    stored: Stored | None = None
    values: Array | None = None  # canonical; None if it is absent or has the wrong shape
    rows: Rows | None = None  # None if all are compared
    averaged: bool = False  # over the heads
    first_row: int = 0  # above 0 for the last steps of a decoding
    depth: int | None = None  # for a hidden state or an attention map of a stack: how many layers have run by then
    is_intermediate: bool = False  # it has no depth, but more steps follow it
    masked: Array | None = None  # the elements that hold a mask's large constant, which says nothing of the others
    holds_lowest: bool = False  # that constant is -inf, or the lowest number of the type

    @property
    def is_gradient(self) -> bool:
        return self.role in ("input gradient", "weight gradient")

    @property
    def is_final(self) -> bool:
        return self.role == "tokens" and self.depth is None and not self.is_intermediate

    @property
    def compared(self) -> Array | None:
        """Which elements are compared, in a shape that broadcasts to the canonical one. None for all."""
        return None if self.rows is None else ~self.rows.left_out

    def compared_in(self, shape: Shape) -> Array:
        """A flag for each element of an array of the canonical shape."""
        return np.broadcast_to(True if self.compared is None else self.compared, shape)

    def as_feed(self, precision: str) -> Array | None:
        """The user's values as a later step's input, if they are whole, finite, and stored with all their digits."""
        if self.values is None or self.stored is None or self.first_row:
            return None
        if FORMATS[self.stored.type].roundoff > FORMATS[precision].roundoff:
            return None
        # Whatever the rows that are left out hold must not reach the others.
        values = self.values if self.rows is None else np.where(self.rows.left_out, 0, self.values)
        return values if np.isfinite(values).all() else None

    def unmasked(self, sizes: Array) -> Array:
        """With the usual size of the other elements in place of the masked ones."""
        if self.masked is None or self.masked.all():
            return sizes
        return np.where(self.masked, np.median(sizes[~self.masked]), sizes)

    def leaving_out(self, rows: Rows) -> Output:
        """`rows` are a case's."""
        if self.is_gradient or not rows.left_out.any():
            return self
        own = rows.changed(lambda flags: flags[..., self.first_row :, None])
        return self._replace(rows=own if "head" in self.axes else own.changed(lambda flags: np.asarray(flags.any(1))))

    def select(self, computed: Mapping[str, Array]) -> Array:
        """The counterpart. Noisy runs have one more axis in front."""
        values = computed[self.keys[0]] if len(self.keys) == 1 else np.concatenate([computed[key] for key in self.keys])
        if self.is_gradient and values.ndim < len(self.axes):  # a module's vector, which is judged as one row
            values = values.reshape(1, -1)
        if self.averaged:
            values = values.mean(-3)
        return values[..., self.first_row :, :] if self.first_row else values

    def as_exported(self, canonical: Array) -> Array:
        exported = np.empty(self.shape, canonical.dtype)
        self.view(exported)[...] = canonical
        return exported
