"""Makes a `Case` of arrays and settings, or says what is wrong with them."""

import numpy as np

from ..errors import CaseError, MissingArray
from ..formats.stored import Stored
from ..naming.structure import SINGLE_LAYERS, Structure, find_structure, unused_error
from ..settings.keys import KIND_DEFAULTS, Settings, Stated, Statement, override, state, stated_value
from .config_json import MODEL
from .features import check_model_facts, check_stated_features
from .infer_precision import infer_precision
from .model import Case, Dimensions, Output
from .transformer.inputs import input_names, take_inputs, take_masks, take_positions
from .transformer.outputs import OutputShapes
from .transformer.rows import find_rows
from .transformer.shapes import ShapeCheck
from .weights import DenseOrder, Parameter, Weights, arrange, dense_order, heads_of_kernels, unpack

_FIELDS = frozenset(Settings._fields)


def build_case(arrays: list[Stored], stated: Stated, *, every_output: bool = False, outer_first: bool = False) -> Case:
    """With `every_output`, the case also asks for the outputs that it does not hold, and need hold none.

    `outer_first` chooses the other order for a feed-forward network whose names and shapes allow both.
    """
    origins = tuple(stored.origin for stored in arrays)
    naming = origins, stated_value(stated, "names", ()), stated_value(stated, "kind", "")
    structure = find_structure(*naming)
    order = dense_order(structure, arrays)
    if order is DenseOrder.OUTER_FIRST or (order is DenseOrder.EITHER and outer_first):
        structure = find_structure(*naming, outer_first=True)
    stated = override(_stated_by_arrays(structure, arrays), stated)
    for group in structure.parameters, structure.data, structure.gradients:
        for item in group.values():
            if 0 in arrays[item.at].shape:
                raise CaseError(
                    f"{item.origin} is empty: its shape is {list(arrays[item.at].shape)}, so there is nothing to check."
                )
    data = {name: arrays[item.at] for name, item in structure.data.items()}
    gradients = {name: arrays[item.at] for name, item in structure.gradients.items()}
    values = {key: statement.value for key, statement in stated.items() if key in _FIELDS}
    settings = Settings(**{**KIND_DEFAULTS.get(structure.kind, {}), **values, "kind": structure.kind})

    parameters = arrange(structure, arrays, settings)
    weights = unpack(parameters, structure.kind)
    settings, stated = _with_heads(settings, stated, parameters)
    input_types = [data[name].type for name in input_names(structure.kind, data) if name in data]
    inputs, batching = take_inputs(data, settings)
    found = ShapeCheck(structure, weights, settings, {name: values.shape[-1] for name, values in inputs.items()})
    _check_stated_sizes(stated, structure, found)

    positions = take_positions(data, inputs, batching, weights, settings, is_transformers=MODEL in stated)
    masks = take_masks(data, inputs, batching, settings)
    first = f"{structure.stack.layers[0].prefix}self_attn." if structure.stack.layers else ""
    batch, queries = next(iter(inputs.values())).shape[:2]
    dims = Dimensions(
        batch=batch,
        queries=queries,
        keys=masks.get("cross_attn", masks["self_attn"]).keys,
        width=found.width,
        heads=settings.num_heads,
        head_dim=weights.shape(f"{first}w_q.weight")[0] // settings.num_heads,
        batched=batching.batched,
    )

    widths = {"y": found.output_width, "logits": found.vocabulary}
    shapes = OutputShapes(structure, settings, dims, batching, weights, widths)
    outputs = shapes.take_forward(data)
    upstream = shapes.take_upstream(gradients)
    possible = dict(shapes.gradients(inputs, parameters)) if gradients or upstream else {}
    if possible and _is_tied(weights, settings):
        del weights.parameters["lm_head.weight"]
        possible["lm_head.weight"] = possible["lm_head.weight"]._replace(keys=possible["embed.weight"].keys)
    outputs += shapes.take_gradients(gradients, possible)
    for left, group in (data, structure.data), (gradients, structure.gradients):
        for name in left:
            raise unused_error(group[name], structure.kind)
    if every_output:
        wanted = [shapes.forward("y"), shapes.forward("logits"), *possible.values()]
        held = {output.keys for output in outputs}
        outputs += [output for output in wanted if output and output.keys not in held]
    _check_outputs(outputs, upstream is not None)

    if not settings.precision:
        if "input_ids" in inputs:
            input_types = [parameter.stored.type for parameter in parameters.values()]
        if MODEL in stated and stated[MODEL].value.computes_in_float32 and "float64" in input_types:
            input_types.append("float32")
        settings = settings._replace(precision=infer_precision(outputs, input_types))
    rows = find_rows(structure, masks, weights, settings, inputs)
    if upstream is not None and (upstream[1].any(-1) & rows.undefined).any():
        raise CaseError(
            f"grad.{upstream[0]} is not zero for queries that see no key, so the gradients have no single right "
            "answer. Set it to zero in those rows."
        )
    case = Case(
        settings=settings,
        stated=stated,
        dims=dims,
        weights=weights,
        stack=structure.stack,
        encoder=structure.encoder,
        inputs=inputs,
        masks=masks,
        positions=positions,
        adds_positions="positions.weight" in weights,
        rows=rows,
        obeys_mask_true="attention_mask" not in structure.data,
        outputs=tuple(outputs),
        upstream=upstream,
        torch_has_module=found.torch_has_module,
        either_dense_order=order is DenseOrder.EITHER,
    )
    for output in outputs:
        if output.first_row and (compared := case.compared(output)) is not None and not compared.any():
            raise CaseError(f"The masks leave no row of {output.name} with a single right answer.")
    check_stated_features(case)
    check_model_facts(case)
    return case


def _stated_by_arrays(structure: Structure, arrays: list[Stored]) -> Stated:
    stated: dict[str, Statement] = {}
    for item in structure.settings:
        key, values = item.name.setting, arrays[item.at].read()
        found = state({key: values.item() if values.size == 1 else values.shape}, str(item.origin))[key]
        if (first := stated.setdefault(key, found)).value != found.value:
            raise CaseError(f"{first.source} and {found.source} differ, but a case has only one {key}.")
    return stated


def _with_heads(settings: Settings, stated: Stated, parameters: dict[str, Parameter]) -> tuple[Settings, Stated]:
    if kernel := heads_of_kernels(parameters):
        heads, stored = kernel
        if not settings.num_heads:
            return settings._replace(num_heads=heads), {**stated, "num_heads": Statement(heads, str(stored.origin))}
        if settings.num_heads != heads:
            raise CaseError(
                f"{stated['num_heads'].source} has num_heads = {settings.num_heads}, "
                f"but the shape of {stored.origin}, {list(stored.shape)}, has {heads} heads."
            )
    if not settings.num_heads:
        raise CaseError(
            "num_heads is not stated, and the weights do not show it. Put `num_heads = N` in a parity.toml "
            "in this folder or above it; `parity init` proposes one."
        )
    return settings, stated


def _check_stated_sizes(stated: Stated, structure: Structure, found: ShapeCheck) -> None:
    depths = {len(stack.layers) for stack in (structure.stack, structure.encoder) if stack.layers}
    from_config = "num_layers" in stated and MODEL in stated and stated["num_layers"].source == stated[MODEL].source
    if structure.kind in SINGLE_LAYERS or (from_config and depths == {1} and "input_ids" not in structure.data):
        depths = set()
    sizes = {"embed_dim": {found.width}, "dim_feedforward": found.feedforward_widths, "num_layers": depths}
    for key, actual in sizes.items():
        if key in stated and (other := actual - {stated[key].value}):
            raise CaseError(f"{stated[key].source} has {key} = {stated[key].value}, but the arrays have {min(other)}.")


def _is_tied(weights: Weights, settings: Settings) -> bool:
    """A state_dict lists a tied table twice; its gradient is the sum of both uses."""
    return (
        settings.tie_word_embeddings is not False
        and "lm_head.weight" in weights
        and "embed.weight" in weights
        and np.array_equal(weights.read("lm_head.weight"), weights.read("embed.weight"))
    )


def _check_outputs(outputs: list[Output], has_upstream: bool) -> None:
    if not any(output.name != "hidden_states.0" for output in outputs):
        raise MissingArray('The case has no output to check. Export what your code computed as "y".')
    if has_upstream != any(output.is_gradient for output in outputs):
        raise CaseError(
            "The case has an upstream gradient, but no gradient to check. Export grad.NAME for an input or a weight."
            if has_upstream
            else "The case has gradients, but not the upstream gradient that they came from. Export it as grad.y."
        )
