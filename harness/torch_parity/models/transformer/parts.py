"""Smaller cases cut from a case: the layers between two exported hidden states, and the first tokens."""

from dataclasses import replace

from ...naming.structure import Stack
from ..model import Case, Part
from ..outputs import Output


def split_at_hidden_states(case: Case) -> list[Case]:
    """Each run of layers fed with the user's own input to it, in order; then the final outputs, end to end."""
    by_layer = [(output.depth, output) for output in case.outputs if output.depth is not None]
    if not by_layer:
        return [case]
    layers = case.stack.layers
    feeds = {
        place: values
        for place, output in by_layer
        if output.role == "tokens"
        and place < len(layers)
        and (values := output.as_feed(case.settings.precision)) is not None
    }
    groups: dict[int | None, list[tuple[int, Output]]] = {}
    for place, output in by_layer:
        groups.setdefault(max((start for start in feeds if start < place), default=None), []).append((place, output))

    parts = []
    for start, group in groups.items():
        stop = max(place for place, _ in group)
        stack = Stack(layers[start:stop], case.stack.norm if stop == len(layers) else "")
        part = replace(case, stack=stack, outputs=tuple(output for _, output in group), upstream=None)
        if start is not None:
            main, *others = case.inputs
            inputs = {"x" if main == "input_ids" else main: feeds[start]} | {name: case.inputs[name] for name in others}
            part = replace(part, inputs=inputs, adds_positions=False)
        parts.append(replace(part, part=_describe(part)))
    final = tuple(output for output in case.outputs if output.depth is None)
    return [*parts, replace(case, outputs=final)] if final else parts


def _describe(part: Case) -> Part:
    layers = part.stack.layers
    if not layers:
        return Part("the input to layer 0")
    extras = []
    if part.adds_positions or "input_ids" in part.inputs:
        extras.append("the embedding")
    if part.stack.norm:
        extras.append("the final norm")
    along = f" (with {' and '.join(extras)})" if extras else ""
    if len(layers) == 1:
        return Part(f"layer {layers[0].number}{along}", layers[0].number)
    return Part(f"layers {layers[0].number} to {layers[-1].number}{along}")


def first_tokens(case: Case, count: int) -> Case:
    """Of a model that attends to itself. Unless it is causal, their outputs are not those of the whole."""
    main = next(iter(case.inputs))
    masks = {**case.masks, "self_attn": case.masks["self_attn"].corner(count, count)}
    if "cross_attn" in masks:
        masks["cross_attn"] = masks["cross_attn"].corner(count, case.dims.keys)
    rows = case.rows.changed(lambda flags: flags[..., :count])
    outputs = tuple(
        output._replace(values=output.values[:, :count], rows=None).leaving_out(rows)
        for output in case.outputs
        if output.role == "tokens" and output.values is not None
    )
    return replace(
        case,
        dims=case.dims._replace(queries=count, keys=masks.get("cross_attn", masks["self_attn"]).keys),
        inputs={**case.inputs, main: case.inputs[main][:, :count]},
        masks=masks,
        positions=None if case.positions is None else case.positions[:, :count],
        rows=rows,
        outputs=outputs,
        upstream=None,
    )
