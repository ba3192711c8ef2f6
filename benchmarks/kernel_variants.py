"""Faults for a copy of the tiled attention kernel in examples/cpp, in the form that `variants.py` describes."""

from pathlib import Path

import variants
from variants import Edit, Fault

FEATURES = ["is_causal", "causal_align", "attn_mask", "sliding_window", "window_left", "window_right", "softcap"]
FEATURES += ["scale", "alibi_slopes", "sinks", "key_lengths", "cu_seqlens_q", "block_table", "lse", "head_layout"]
FEATURES += ["output_layout", "value_head_dim", "num_kv_heads"]

CAP = "options.softcap * std::tanh(result / options.softcap)"
RETURN = "return is_visible(options, query.position, key) ? result : -infinity;"
SLOPE = "query.slope * static_cast<float>(std::abs(query.position - key))"
INVERSE = "total > 0 ? 1 / total : 0"
LOOP = "for (int first = 0; first < keys; first += tile_size) {"
INDEXING = "std::size_t index = 0;"


def fault(anchor: str, text: str, cause: str, *vary: str, also: tuple[Edit, ...] = ()) -> Fault:
    return Fault((Edit(anchor, text), *also), "attention", cause=cause, vary=vary)


def tile_fault(tile: int) -> Fault:
    """As in a kernel with larger tiles: the sum of values is rescaled within one, but not from one to the next."""
    wrong = fault("value *= rescale", f"(value *= first % {tile} ? rescale : 1)", "")
    return wrong._replace(smallest=(("key_len", tile + 1),))


FAULTS = {
    "cap-dropped": fault(CAP, "result", "softcap", "softcap"),
    "cap-after-mask": fault(
        CAP,
        "result",
        "softcap",
        *("softcap", "attn_mask"),
        also=(Edit(RETURN, f"if (options.softcap > 0) return {CAP};"),),
    ),
    "slopes-dropped": fault(SLOPE, "0.0f", "alibi", "alibi_slopes"),
    "slopes-added": fault(SLOPE, f"-{SLOPE}", "alibi", "alibi_slopes"),
    "slopes-reversed": fault("slopes[head]", "slopes[heads - 1 - head]", "alibi", "alibi_slopes"),
    "sink-ignored": fault("sinks[head]", "-infinity", "sink-ignored", "sinks"),
    "one-more-than-the-sum": fault(INVERSE, "1 / (1 + total)", "softmax-plus-one"),
    "one-more-than-the-powers": fault(INVERSE, "1 / (std::exp(-highest) + total)", "softmax-plus-one"),
    "maximum-starts-at-0": fault(LOOP, "highest = 0;", "softmax-finite-start"),
    "maximum-starts-at-minus-10000": fault(LOOP, "highest = -10000;", "softmax-finite-start"),
    "values-not-rescaled": fault("value *= rescale", "value", "tile-rescale"),
    "empty-row-nan": fault(INVERSE, "1 / total", "empty-row", "attn_mask"),
    "empty-row-mean": fault("query.mask[key]", "std::max(query.mask[key], -1e30f)", "empty-row", "attn_mask"),
    "lse-in-base-2": fault("highest + std::log(total)", "highest * 1.44269504f + std::log2(total)", "lse-base", "lse"),
    "other-strides": fault(
        INDEXING,
        'if (layout == "bhld") return &data[((std::size_t(sample) * length + position) * heads + head) * features];',
        "head-layout",
    ),
    "mask-not-in-log2": fault("query.mask[key]", "query.mask[key] * 0.69314718f", "mask-scaled", "attn_mask"),
    "last-key-lost": fault(RETURN, "if (key > 0 && key + 1 == int(cache.keys.size())) return -infinity;", ""),
}

# These need a particular shape.
SHAPE_FAULTS = {
    **{f"no-rescale-between-tiles-of-{tile}": tile_fault(tile) for tile in (16, 128, 256)},
    "last-key-lost-past-512": fault(
        RETURN, "if (key >= 512 && key + 1 == int(cache.keys.size())) return -infinity;", ""
    )._replace(options=(("precision", "bfloat16"),)),
    "queries-equal-heads": fault("head / (heads / kv_heads)", "(queries == heads ? 0 : head / (heads / kv_heads))", ""),
}


def build(folder: Path) -> Path:
    edits = {name: one.edits for name, one in (FAULTS | SHAPE_FAULTS).items()}
    return variants.build_copy(folder, ["tiled_attention.h", "tiled_subject.cpp"], edits)
