"""Faults in how weights and biases are read."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...models.model import Case
from ...numerics import steps
from ...numerics.run import Step
from . import needs
from .entry import Cause, Variant, dropping, has_projections, wrapping

_QKV = ("w_q", "w_k", "w_v")


def _groups(case: Case) -> dict[str, tuple[str, ...]]:
    """Sets of linear modules that may share a fault, by their description."""
    attention = (*_QKV, "w_o")
    feed_forward: tuple[str, ...] = ()
    if case.model.has_layers:
        feed_forward = ("linear1", "linear2", "gate") if case.model.gated else ("linear1", "linear2")
    groups = {"every linear layer": attention + feed_forward}
    groups |= {name: (name,) for name in attention + feed_forward}
    groups["w_q, w_k and w_v"] = _QKV
    if feed_forward:
        groups |= {"the attention": attention, "the feed-forward network": feed_forward}
    return groups


def _transposed(case: Case) -> Iterator[Variant]:
    def variant(what: str, endings: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> Variant:
        def wrap(step: Step, lookup: Step, name: str) -> Tensor | None:
            weight: Tensor | None = step(lookup, name)
            return change(weight) if weight is not None and name.endswith(endings) else weight

        return wrapping(what, steps.parameter, wrap)

    for words, modules in _groups(case).items():
        endings = tuple(f"{module}.weight" for module in modules)
        what = f"the weights of {words} are transposed"
        flipped = variant(what, endings, lambda weight: weight.reshape(weight.shape[::-1]).T)
        found = [parameter for name, parameter in case.weights.parameters.items() if name.endswith(endings)]
        if any(parameter.shape[0] != parameter.shape[1] for parameter in found):
            what = f"the weights of {words} are stored in the other memory order"
            yield variant(what, endings, lambda weight: weight.T.reshape(weight.shape)).audited(None)
        elif words == "every linear layer":
            layout = "out_in" if case.settings.weight_layout == "in_out" else "in_out"
            flipped = replace(flipped, settings={"weight_layout": layout})
        yield flipped


def _biases_dropped(case: Case) -> Iterator[Variant]:
    # Unless positions rotate it or a key lacks it, the key bias adds the same to all of a query's scores.
    key_bias_matters = case.settings.rope_base or case.settings.add_zero_attn or "bias_k" in case.weights
    for words, modules in _groups(case).items():
        if modules != ("w_k",) or key_bias_matters:
            yield dropping(f"the bias of {words} is left out", tuple(f"{module}.bias" for module in modules))


def _interleaved(case: Case) -> Iterator[Variant]:
    heads = case.dims.heads

    def regrouped(outer: int, inner: int) -> Step:
        def wrap(step: Step, lookup: Step, name: str) -> Tensor | None:
            module = next((module for module in _QKV if f"{module}." in name), None)
            parts = [step(lookup, name.replace(module, other)) for other in _QKV] if module else []
            if module is None or any(part is None for part in parts):
                unchanged: Tensor | None = step(lookup, name)
                return unchanged
            packed: Tensor = torch.cat(parts).unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
            return packed.chunk(3)[_QKV.index(module)]

        return wrap

    yield wrapping("the packed projection is read as [H,3,D]", steps.parameter, regrouped(heads, 3))
    yield wrapping("weights packed as [H,3,D] are read as [3,H,D]", steps.parameter, regrouped(3, heads)).audited(None)


CAUSES = [
    Cause(
        "weight-transposed",
        "uses one or all weights transposed, or exported column-major memory as row-major",
        "Compute x @ W.T with W as [out, in], and export W in row-major order",
        _transposed,
        applies=has_projections,
    ),
    Cause(
        "bias-dropped",
        "leaves out one or all biases",
        "Add the bias, or do not export it",
        _biases_dropped,
        applies=lambda case: case.model.has_biases or needs.BIASES.met(case),
        needs=(needs.BIASES,),
    ),
    Cause(
        "qkv-interleaved",
        "reads a packed projection as `[H,3,D]`",
        "Pack all queries, then all keys, then all values: [3,H,D]",
        _interleaved,
        applies=lambda case: (
            case.model.has_projections and not case.model.groups_heads and case.dims.kv_heads == case.dims.heads
        ),
        needs=(needs.HEADS,),
        changes_shapes=True,
    ),
]
