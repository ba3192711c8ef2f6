"""The outputs that a case of the attention operator may hold, and which of their rows are compared."""

import functools

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape
from ...naming.names import GRADIENT
from ...numerics.masks import Mask, blinding_bias, overflowing_bias
from ..model import Dimensions
from ..outputs import Output, Rows
from ..slots import ATTENTION_MAP, Sizes, Slot
from .layouts import Layout
from .sequences import KeyPlaces
from .slots import LSE, Q, Y


def _laid_out(slot: Slot, layout: Layout, sizes: Sizes) -> Output:
    canonical = sizes.of(slot)
    if (canonical[0] > 1 and not layout.batched) or (canonical[1] > 1 and layout.letters == "ld"):
        raise CaseError(f'output_layout = "{layout.letters}" lacks an axis that y, {list(canonical)}, needs.')
    view = functools.partial(layout.view, heads=canonical[1])
    return Output(slot.name, "tokens", (slot.name,), layout.shape(canonical), view, slot.words(layout.batched))


def input_gradient(slot: Slot, layouts: dict[str, Layout], sizes: Sizes, places: KeyPlaces) -> Output:
    name, unused = GRADIENT + slot.name, ~places.used[:, None, :, None]
    rows = Rows(unused, np.zeros_like(unused), unused) if slot is not Q and unused.any() else None
    return _laid_out(slot, layouts[slot.name], sizes)._replace(
        name=name, role="input gradient", keys=(name,), rows=rows
    )


def find_output(layout: Layout, sizes: Sizes, dims: Dimensions, name: str, exported: Shape) -> Output | None:
    if name == Y.name:
        return _laid_out(Y, layout, sizes)
    if name not in (LSE.name, ATTENTION_MAP.name):
        return None
    is_map = name == ATTENTION_MAP.name
    canonical = (*sizes.of(LSE), dims.keys) if is_map else sizes.of(LSE)
    shape = canonical if dims.batched else canonical[1:]
    if exported and [n for n in exported if n != 1] == [n for n in canonical if n != 1]:  # as [B,H,L,1] or [L]
        shape = exported

    def view(array: Array) -> Array:
        return array.reshape(canonical)

    if is_map:
        return Output(name, "attention", ("attentions.0",), shape, view, ATTENTION_MAP.words(dims.batched))
    return Output(name, "row statistic", (name,), shape, view, LSE.words(dims.batched))


def find_rows(mask: Mask, dims: Dimensions, precision: str, *, has_sink: bool) -> tuple[Rows, Array]:
    """Also gives the queries that see no key, whose output is zero.

    A row that only finite mask values hide has no single right answer: float64 attends as if it were not masked, and
    float32 evenly. A sink takes all of its attention in both.
    """
    highest = np.broadcast_to(mask.highest_bias(), (dims.batch, dims.heads, dims.queries))
    empty = highest == -np.inf
    blind = highest <= blinding_bias(precision)
    if blind.all():
        raise CaseError(
            "No query sees a key, so there is nothing to check. For bare attention, True or 1 in a mask attends; if "
            'it hides a key in yours, set mask_true = "ignore".'
        )
    undefined = blind & ~empty & (not has_sink)
    return Rows(undefined, undefined, undefined & (highest <= overflowing_bias(precision))), empty


def with_rows(output: Output, rows: Rows, empty: Array) -> Output:
    if output.role != "row statistic":
        return output.leaving_out(rows)
    own = rows.changed(lambda flags: flags | empty)  # kernels give -inf, +inf or 0 for the lse of an empty row
    return output._replace(rows=own) if own.left_out.any() else output
