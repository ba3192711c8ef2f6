"""Makes a Transformer case of its arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import CaseError
from ...naming.schemes import PER_HEAD
from ...settings.stated import Statement
from ..config_json import MODEL
from ..contents import Contents, check_upstream
from ..infer_precision import infer_precision
from ..model import Case, Dimensions, Model
from ..outputs import Output
from ..slots import BATCH, HEADS, Sizes, check_parameters
from ..weights import Weights, heads_of_kernels, unpack
from .inputs import take_inputs, take_masks, take_positions
from .outputs import OutputShapes
from .rows import find_rows
from .shapes import check_against_config, check_heads
from .slots import (
    KEY_POSITIONS,
    KEY_WIDTH,
    OUTPUT_WIDTH,
    POSITIONS,
    VALUE_WIDTH,
    VOCABULARY,
    WIDTH,
    AttentionAxes,
    Blueprint,
    attention_prefixes,
    hidden_axis,
    parameter_slots,
)


def read_case(model: Model, blueprint: Blueprint, contents: Contents) -> Case:
    structure, sizes = contents.structure, Sizes()
    weights = unpack(contents.parameters, model.kind)
    _find_head_count(contents)
    settings, stated = contents.settings, contents.stated
    input_types = _input_types(blueprint, contents)
    inputs, batching = take_inputs(contents, blueprint.inputs, sizes)

    slots, attentions = parameter_slots(blueprint), attention_prefixes(blueprint)
    sizes[HEADS] = settings.num_heads
    check_parameters(slots, structure, weights, sizes)
    for prefix in attentions:
        check_heads(prefix, weights, sizes, settings)
    if MODEL in stated:
        check_against_config(slots, weights, stated, model.kind)

    positions = take_positions(contents, inputs, batching, weights)
    masks = take_masks(contents, inputs, batching)
    first = AttentionAxes.at(attentions[len(blueprint.encoder.layers)])
    head_dim = sizes[first.queries] // settings.num_heads
    dims = Dimensions(
        batch=sizes[BATCH],
        queries=sizes[POSITIONS],
        keys=sizes.get(KEY_POSITIONS) or sizes[POSITIONS],
        width=sizes[WIDTH],
        heads=settings.num_heads,
        kv_heads=sizes[first.keys] // head_dim,
        head_dim=head_dim,
        batched=batching.batched,
    )

    shows_layers = "num_layers" in model.keys and not blueprint.encoder.layers
    shapes = OutputShapes(blueprint, shows_layers, settings, dims, batching, weights, sizes)
    gradients = shapes.input_gradients() | _weight_gradients(contents, weights) if contents.has_gradients else {}
    outputs, upstream = contents.take_outputs(shapes.find, ["y", "logits"], gradients)
    if not settings.precision:
        settings = settings._replace(precision=infer_precision(outputs, input_types))

    rows, lost_samples = find_rows(blueprint, masks, weights, settings, inputs)
    outputs = [output.leaving_out(rows) for output in outputs]
    for output in outputs:
        if output.first_row and output.rows and output.rows.left_out.all():
            raise CaseError(f"The masks leave no row of {output.name} with a single right answer.")
    check_upstream(upstream, rows.undefined[:, 0, :, None])
    return Case(
        model=model,
        settings=settings,
        stated=stated,
        dims=dims,
        weights=weights,
        inputs=inputs,
        masks=masks,
        rows=rows,
        outputs=tuple(outputs),
        upstream=upstream,
        torch_oracle="torch.nn" if _torch_has_module(blueprint, contents, sizes) else "",
        shown=_shown(blueprint, contents, weights, sizes),
        stack=structure.stack,
        encoder=structure.encoder,
        positions=positions,
        adds_positions="positions.weight" in weights,
        lost_samples=lost_samples,
        mask_true_applies="attention_mask" not in structure.data,
    )


def _find_head_count(contents: Contents) -> None:
    stated_heads = contents.settings.num_heads
    if kernel := heads_of_kernels(contents.parameters):
        heads, stored = kernel
        if not stated_heads:
            contents.settings = contents.settings._replace(num_heads=heads)
            contents.stated = {**contents.stated, "num_heads": Statement(heads, str(stored.origin))}
        elif stated_heads != heads:
            raise CaseError(
                f"{contents.stated['num_heads'].source} has num_heads = {stated_heads}, "
                f"but the shape of {stored.origin}, {list(stored.shape)}, has {heads} heads."
            )
    elif not stated_heads:
        raise CaseError(
            "num_heads is not stated, and the weights do not show it. Put `num_heads = N` in a parity.toml "
            "in this folder or above it; `parity init` proposes one."
        )


def _input_types(blueprint: Blueprint, contents: Contents) -> list[str]:
    """The number types that the computation starts from."""
    if "input_ids" in blueprint.inputs:
        types = [parameter.stored.type for parameter in contents.parameters.values()]
    else:
        types = [contents.data[name].type for name in blueprint.inputs if name in contents.data]
    if "float64" in types and MODEL in contents.stated and contents.stated[MODEL].value.computes_in_float32:
        types.append("float32")
    return types


def _weight_gradients(contents: Contents, weights: Weights) -> dict[str, Output]:
    """A state_dict lists a tied table twice. It is one parameter, whose gradient is the sum of both uses."""
    gradients = contents.weight_gradients()
    if (
        contents.settings.tie_word_embeddings is not False
        and "lm_head.weight" in weights
        and "embed.weight" in weights
        and np.array_equal(weights.read("lm_head.weight"), weights.read("embed.weight"))
    ):
        del weights.parameters["lm_head.weight"]
        gradients["lm_head.weight"] = gradients["lm_head.weight"]._replace(keys=gradients["embed.weight"].keys)
    return gradients


def _torch_has_module(blueprint: Blueprint, contents: Contents, sizes: Sizes) -> bool:
    settings = contents.settings
    if settings.rope_base or settings.softcap or blueprint.gated or settings.norm_type != "layer":
        return False
    if any(name.endswith(PER_HEAD) for name in contents.parameters):
        return False
    for prefix in attention_prefixes(blueprint):  # torch has no grouped heads, and no inner width of its own
        width = contents.parameters[f"{prefix}w_o.weight"].shape[0]
        if any(sizes[axis] != width for axis in AttentionAxes.at(prefix)):
            return False
    return sizes.get(OUTPUT_WIDTH) in (0, sizes[WIDTH])


def _shown(blueprint: Blueprint, contents: Contents, weights: Weights, sizes: Sizes) -> dict[str, Collection[Any]]:
    stacks = [stack for stack in (blueprint.stack, blueprint.encoder) if stack.layers]
    linear_biases = (slot for slot in parameter_slots(blueprint) if slot.role == "bias" and slot.switch)
    shown: dict[str, Collection[Any]] = {
        "dim_feedforward": {sizes[hidden_axis(layer.prefix)] for stack in stacks for layer in stack.layers},
        "num_layers": {len(stack.layers) for stack in stacks},
        "vocab_size": [sizes[VOCABULARY]] if sizes.get(VOCABULARY) else [],
        "kdim": [sizes.get(KEY_WIDTH) or sizes[WIDTH]],
        "vdim": [sizes.get(VALUE_WIDTH) or sizes[WIDTH]],
        "w_qkv": [any("w_qkv" in name for name in contents.parameters)] if not blueprint.is_language_model else [],
        "self_attention": [len(blueprint.inputs) == 1],
        "bias": [any(slot.name in weights for slot in linear_biases)],
    }
    is_one_block = shown["num_layers"] == {1} and "input_ids" not in blueprint.inputs
    if is_one_block and MODEL in contents.stated:  # cut out of the model that the config describes
        del shown["num_layers"]
    if "attention_mask" in contents.structure.data:  # it stands for a mask of either sort, and of either style
        shown |= {"attn_mask": [], "key_padding_mask": []}
    return shown
