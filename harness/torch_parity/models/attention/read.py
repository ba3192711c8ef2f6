"""Makes a case of the attention operator from its arrays."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape, Stored, as_floats, check_finite
from ...naming.names import GRADIENT
from ...numerics.masks import HIDING_BIAS, Mask, overflowing_bias
from ...settings.stated import stated_value
from ..contents import Contents, check_upstream
from ..infer_precision import infer_precision
from ..model import Case, Dimensions, Model
from ..outputs import Output, Rows
from ..read_masks import broadcast_pairs, check_score_count, read_mask
from ..slots import ATTENTION_MAP, BATCH, HEADS, PER_HEAD, QUERIES, Sizes, Slot, check_parameters
from ..weights import Weights
from .layouts import Layout
from .sequences import KeyPlaces, take_key_places
from .slots import KV_HEADS, LSE, VALUE_DIM, K, Q, V, Y, paged


def read_case(model: Model, contents: Contents) -> Case:
    settings, sizes, weights = contents.settings, Sizes(), Weights(contents.parameters)
    stored = {name: as_floats(contents.take(name), settings.precision) for name in "qkv"}
    layout = Layout.of(stored["q"], settings.head_layout)
    if "cu_seqlens_q" in contents.data and layout.batched:
        raise CaseError('Packed sequences have no batch axis. With cu_seqlens_q, set head_layout = "lhd".')
    kv_layout = layout.of_pages if "block_table" in contents.data else layout
    slots = (Q, paged(K), paged(V)) if "block_table" in contents.data else (Q, K, V)
    layouts = {"q": layout, "k": kv_layout, "v": kv_layout, "y": Layout(settings.output_layout or layout.letters)}
    inputs = _read_inputs(contents, stored, slots, layouts, sizes)
    check_parameters(PER_HEAD, contents.structure, weights, sizes)

    places = take_key_places(contents, inputs["q"].shape, inputs["k"].shape)
    for name in "kv":
        inputs[name] = _without_garbage(inputs[name], places.used)
    for name, values in inputs.items():
        check_finite(stored[name].origin, values, "sample, head, position and feature")
    batch, heads, queries, head_dim = inputs["q"].shape
    dims = Dimensions(batch, queries, places.keys, heads * head_dim, heads, sizes[KV_HEADS], head_dim, layout.batched)
    check_score_count(batch, heads, queries, places.keys)
    mask = _take_mask(contents, dims, places)

    gradients = contents.weight_gradients() | {slot.name: _gradient(slot, layouts, sizes, places) for slot in slots}
    find = functools.partial(_find_output, layouts["y"], sizes, dims)
    outputs, upstream = contents.take_outputs(find, ["y", "lse"], gradients if contents.has_gradients else {})
    precision = settings.precision or infer_precision(outputs, [one.type for one in stored.values()])
    rows, empty = _find_rows(mask, dims, precision, has_sink="sinks" in weights)
    check_upstream(upstream, rows.undefined[..., None])
    return Case(
        model=model,
        settings=settings._replace(num_heads=heads, head_layout=layout.letters, precision=precision),
        stated=contents.stated,
        dims=dims,
        weights=weights,
        inputs=inputs if places.table is None else inputs | {"block_table": places.table},
        masks={"self_attn": mask},
        rows=rows,
        outputs=tuple(_with_rows(output, rows, empty) for output in outputs),
        upstream=upstream,
        torch_oracle=""
        if settings.softcap or weights.parameters or _wants_more(outputs)
        else "scaled_dot_product_attention",
        shown=_shown(contents, sizes, places),
    )


def _wants_more(outputs: list[Output]) -> bool:
    """Than torch's function returns."""
    return any(output.role in ("attention", "row statistic") for output in outputs)


def _read_inputs(
    contents: Contents, stored: dict[str, Stored], slots: tuple[Slot, ...], layouts: dict[str, Layout], sizes: Sizes
) -> dict[str, Array]:
    """As [B, H, L, D]."""
    stated_heads, letters = contents.settings.num_heads, layouts["q"].letters
    for name, one in stored.items():
        layouts[name].check_rank(one)
    described = ", ".join(f"{one.origin} {list(one.shape)}" for one in stored.values())
    mismatch = CaseError(
        f'The inputs do not go together: {described}. With head_layout = "{letters}" they need one batch size, one '
        "head size for q and k, as many keys as values, and key/value heads that divide the query heads."
    )
    heads = kv_heads = stated_heads
    if layouts["q"].merged:
        if not heads:
            raise CaseError(f'head_layout = "{letters}" merges the heads, so put `num_heads = N` in parity.toml.')
        q_width, k_width, v_width = (one.shape[-1] for one in stored.values())
        if q_width % heads:
            raise CaseError(f"num_heads = {heads} does not divide the {q_width} features of {stored['q'].origin}.")
        kv_heads, rest = divmod(k_width, q_width // heads)
        if rest or v_width % kv_heads:
            raise mismatch
    inputs = {}
    for slot in slots:
        values = layouts[slot.name].view(stored[slot.name].read(), heads if slot is Q else kv_heads)
        if sizes.expected(slot, values.shape) != values.shape:
            raise mismatch
        inputs[slot.name] = values
    if sizes[HEADS] % sizes[KV_HEADS]:
        raise mismatch
    if stated_heads not in (0, sizes[HEADS]):
        raise CaseError(
            f"{contents.stated['num_heads'].source} has num_heads = {stated_heads}, but with head_layout = "
            f'"{letters}", {stored["q"].origin} {list(stored["q"].shape)} has {sizes[HEADS]}. Correct one of the two.'
        )
    return inputs


def _without_garbage(values: Array, used: Array) -> Array:
    """Slots without a key may hold anything. Ordinary values stay there, so that a fault that reads them is named."""
    if used.all():
        return values
    used, size = used[:, None, :, None], np.abs(values)
    largest = np.where(used, size, 0).max()
    return np.where(used | (size <= 4 * largest), values, np.zeros((), values.dtype))


def _take_mask(contents: Contents, dims: Dimensions, places: KeyPlaces) -> Mask:
    pairs, settings = None, contents.settings
    if stored := contents.data.pop("attn_mask", None):
        values = read_mask(stored, settings.mask_true, "mask_true" in contents.stated)
        pairs = broadcast_pairs(stored, values, dims.batch, dims.heads, dims.queries, dims.keys)
    return Mask(dims.queries, dims.keys, pairs, sequences=places.sequences).with_settings(settings)


def _laid_out(slot: Slot, layout: Layout, sizes: Sizes) -> Output:
    canonical = sizes.of(slot)
    if (canonical[0] > 1 and not layout.batched) or (canonical[1] > 1 and layout.letters == "ld"):
        raise CaseError(f'output_layout = "{layout.letters}" lacks an axis that y, {list(canonical)}, needs.')
    view = functools.partial(layout.view, heads=canonical[1])
    return Output(slot.name, "tokens", (slot.name,), layout.shape(canonical), view, slot.words(layout.batched))


def _gradient(slot: Slot, layouts: dict[str, Layout], sizes: Sizes, places: KeyPlaces) -> Output:
    name, unused = GRADIENT + slot.name, ~places.used[:, None, :, None]
    rows = Rows(unused, np.zeros_like(unused), unused) if slot is not Q and unused.any() else None
    return _laid_out(slot, layouts[slot.name], sizes)._replace(
        name=name, role="input gradient", keys=(name,), rows=rows
    )


def _find_output(layout: Layout, sizes: Sizes, dims: Dimensions, name: str, exported: Shape) -> Output | None:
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


def _find_rows(mask: Mask, dims: Dimensions, precision: str, *, has_sink: bool) -> tuple[Rows, Array]:
    """Also gives the queries that see no key, whose output is zero.

    A row that only finite mask values hide has no single right answer: float64 attends as if it were not masked, and
    float32 evenly. A sink takes all of its attention in both.
    """
    highest = np.broadcast_to(mask.highest_bias(), (dims.batch, dims.heads, dims.queries))
    empty = highest == -np.inf
    if (highest <= HIDING_BIAS).all():
        raise CaseError(
            "No query sees a key, so there is nothing to check. For bare attention, True or 1 in a mask attends; if "
            'it hides a key in yours, set mask_true = "ignore".'
        )
    undefined = (highest <= HIDING_BIAS) & ~empty & (not has_sink)
    return Rows(undefined, undefined, undefined & (highest <= overflowing_bias(precision))), empty


def _with_rows(output: Output, rows: Rows, empty: Array) -> Output:
    if output.role != "row statistic":
        return output.leaving_out(rows)
    own = rows.changed(lambda flags: flags | empty)  # kernels give -inf, +inf or 0 for the lse of an empty row
    return output._replace(rows=own) if own.left_out.any() else output


def _shown(contents: Contents, sizes: Sizes, places: KeyPlaces) -> dict[str, Collection[Any]]:
    data = contents.structure.data
    shown: dict[str, Collection[Any]] = {
        name: [name in data] for name in ("key_lengths", "block_table", "cu_seqlens_q")
    }
    shown["value_head_dim"] = [sizes[VALUE_DIM]]
    if stated_value(contents.stated, "lse") and "y" in data:  # a kernel may also write it unasked
        shown["lse"] = ["lse" in data]
    if "cu_seqlens_q" in data:  # the number of sequences, and the longest
        shown |= {BATCH.size: [len(places.query_counts)], QUERIES.size: [int(places.query_counts.max())]}
    if "cu_seqlens_q" in data or "block_table" in data:
        shown["key_len"] = [int(places.key_counts.max())]
    return shown
