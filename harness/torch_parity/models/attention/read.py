"""Makes a case of the attention operator from its arrays."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Stored, as_floats, check_finite
from ...numerics.masks import Mask
from ...settings.stated import stated_value
from ..contents import Contents, check_upstream
from ..infer_precision import infer_precision
from ..model import Case, Dimensions, Model
from ..outputs import Output
from ..read_masks import broadcast_pairs, check_score_count, read_mask
from ..slots import BATCH, HEADS, PER_HEAD, QUERIES, Sizes, Slot, check_parameters
from ..weights import Weights
from .layouts import Layout
from .outputs import find_output, find_rows, input_gradient, with_rows
from .sequences import KeyPlaces, take_key_places
from .slots import KV_HEADS, VALUE_DIM, K, Q, V, paged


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

    gradients = {}
    if contents.has_gradients:
        gradients = contents.weight_gradients()
        gradients |= {slot.name: input_gradient(slot, layouts, sizes, places) for slot in slots}
    find = functools.partial(find_output, layouts["y"], sizes, dims)
    outputs, upstream = contents.take_outputs(find, ["y", "lse"], gradients)
    precision = settings.precision or infer_precision(outputs, [one.type for one in stored.values()])
    rows, empty = find_rows(mask, dims, precision, has_sink="sinks" in weights)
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
        outputs=tuple(with_rows(output, rows, empty) for output in outputs),
        upstream=upstream,
        torch_oracle=_torch_oracle(settings.softcap, weights, outputs),
        shown=_shown(contents, sizes, places),
    )


def _torch_oracle(softcap: float, weights: Weights, outputs: list[Output]) -> str:
    """The name of torch's function, unless the case needs a feature or an output that the function lacks."""
    has_other_outputs = any(output.role in ("attention", "row statistic") for output in outputs)
    if softcap or weights.parameters or has_other_outputs:
        return ""
    return "scaled_dot_product_attention"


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
