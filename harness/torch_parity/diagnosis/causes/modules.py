"""The causes as they apply to a module that is run as it is: each wherever its step runs."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...models.model import Case
from ...numerics import equations, steps
from ...numerics.lowering.constants import rotary_base
from ...numerics.lowering.survey import Survey, site_of
from ...numerics.run import Patch, Step
from . import attention, backward, layers, masks, online_softmax, parameters, positions, rounding
from .entry import Cause, Fit, Variant, wrapping

Variants = Callable[[Case], Iterable[Variant]]


def _survey(case: Case) -> Survey:
    assert case.model.survey is not None
    return case.model.survey


def _in_part(case: Case, names: Iterable[str]) -> list[str]:
    """Modules or parameters, without those outside the layers that are known to be wrong."""
    inside = tuple(f"{path}." for path in case.part.paths)
    return [name for name in names if not inside or f"{name}.".startswith(inside)]


def _paths(case: Case, step: Step) -> list[str]:
    """The modules in which it runs. All layers share the rotary frequencies."""
    paths = _survey(case).paths.get(step, [])
    return paths if step is steps.frequency_table else _in_part(case, paths)


def _by_role(names: Iterable[str]) -> dict[str, list[str]]:
    """Those that differ only in their layer, under a name such as "layers.*.mlp"."""
    roles: dict[str, list[str]] = {}
    for name in names:
        roles.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1), []).append(name)
    return {role if group[1:] else group[0]: group for role, group in roles.items()}


def _module(path: str) -> str:
    return path or "the reference itself"


def _everywhere(case: Case, step: Step, variant: Variant) -> Variant:
    """With the narrower places where it could be."""
    paths = _paths(case, step)

    def only(words: str, group: list[str]) -> Variant:
        patches = tuple(patch._replace(sites=(site_of(path),)) for path in group for patch in variant.patches)
        return Variant(f"{variant.what}, in {_module(words)} only", patches, audited_as=None, fix=variant.fix)

    if len(paths) == 1:
        return replace(variant, what=f"{variant.what}, in {paths[0]}" if paths[0] else variant.what, settings={})
    return replace(variant, settings={}, narrower=lambda: [only(*place) for place in _places(case, paths).items()])


def _places(case: Case, paths: list[str]) -> dict[str, list[str]]:
    """Sets of modules that may share a fault, by their words. The larger ones come first."""
    by_layer = {layer: [path for path in paths if f"{path}.".startswith(f"{layer}.")] for layer in _survey(case).layers}
    by_end: dict[str, list[str]] = {}  # across an encoder and a decoder
    for layer, group in by_layer.items():
        for path in group:
            by_end.setdefault(f"each layer's {path[len(layer) + 1 :]}", []).append(path)
    stacks = {role: [path for layer in group for path in by_layer[layer]] for role, group in _by_role(by_layer).items()}
    in_layers = {"the layers": [path for group in by_layer.values() for path in group]}
    places: dict[frozenset[str], tuple[str, list[str]]] = {}
    for groups in {path: [path] for path in paths}, _by_role(paths), by_layer, stacks, in_layers, by_end:
        for words, group in groups.items():
            if 0 < len(group) < len(paths):
                places.setdefault(frozenset(group), (words, group))
    return dict(sorted(places.values(), key=lambda place: -len(place[1])))


def _adapted(cause: Cause, step: Step, variants: Variants | None = None, fits: Any = None) -> Cause:
    """For a fault in the operator that `step` stands for."""

    def own_fits(case: Case) -> Iterator[Fit]:
        for fit in (fits or cause.fits)(case):
            yield fit._replace(variant=lambda number, fit=fit: _everywhere(case, step, fit.variant(number)))  # type: ignore[misc]

    condition = _CONDITIONS.get(cause.id, lambda case: True)
    return replace(
        cause,
        variants=lambda case: [_everywhere(case, step, one) for one in (variants or cause.variants)(case)],
        fits=own_fits,
        applies=lambda case: bool(_paths(case, step)) and condition(case),
        changes_shapes=True,
        shares_places=True,
        often_local=step is steps.activate,
    )


_CONDITIONS: dict[str, Callable[[Case], bool]] = {
    "score-scale": lambda case: steps.softmax in _survey(case).paths,
    "window": lambda case: case.settings.has_window,
    "softmax-backward": lambda case: case.wants_gradients,
    "norm-backward": lambda case: case.wants_gradients,
}


def _for_each(what: str, names: list[str], patch: Callable[[list[str]], tuple[Patch, ...]]) -> Iterator[Variant]:
    """A fault in one role of all layers, or in one of its modules. `what` has {} for the name."""
    for role, group in _by_role(names).items():

        def alone(group: list[str] = group) -> list[Variant]:
            return [Variant(what.format(name), patch([name]), audited_as=None) for name in group if group[1:]]

        yield Variant(what.format(role), patch(group), narrower=alone)


def _changing(change: Callable[[Tensor], Tensor]) -> Callable[[list[str]], tuple[Patch, ...]]:
    def patch(names: list[str]) -> tuple[Patch, ...]:
        def wrap(step: Step, lookup: Step, name: str) -> Any:
            return change(step(lookup, name)) if name in names else step(lookup, name)

        return (Patch(steps.parameter, wrap),)

    return patch


def _biases(case: Case) -> list[str]:
    normed = tuple(f"{path}.".lstrip(".") + "bias" for path in _survey(case).paths.get(steps.normalize, ()))
    return _in_part(case, (name for name in case.weights.parameters if name.endswith("bias") and name not in normed))


def _biases_dropped(case: Case) -> Iterator[Variant]:
    names, zeroed = _biases(case), _changing(torch.zeros_like)
    yield from _for_each("{} is left out", names, zeroed)
    if len(_by_role(names)) > 1:
        yield Variant("every bias is left out", zeroed(names))


def _matrices(case: Case) -> list[str]:
    return _in_part(case, _survey(case).matrices)


def _transposed(case: Case) -> Iterator[Variant]:
    names = _matrices(case)
    square = [name for name in names if len(set(case.weights.shape(name)[-2:])) == 1]
    others = [name for name in names if name not in square and len(case.weights.shape(name)) > 1]
    flipped = _changing(lambda weight: weight.reshape(weight.mT.shape).mT)
    yield from _for_each("{} is transposed", [name for name in square if len(case.weights.shape(name)) > 1], flipped)
    yield from _for_each("{} is read with its strides exchanged", others, flipped)
    reordered = _changing(lambda weight: weight.mT.reshape(weight.shape))
    yield from (one.audited(None) for one in _for_each("{} is stored in the other memory order", others, reordered))


def _gated(case: Case) -> dict[str, list[str]]:
    """For each gated MLP: its two matrices that widen, or the one that holds both."""
    found = {}
    for path in _paths(case, steps.activate):
        owner = path.rpartition(".")[0]
        names = [name for name in _survey(case).matrices if name.startswith(f"{owner}.")]
        shapes = [case.weights.shape(name) for name in names]
        if len(names) == 3 and shapes[0] == shapes[1]:
            found[owner] = names[:2]
        elif len(names) == 2 and len(shapes[0]) > 1 and shapes[0][-2] == 2 * shapes[1][-1]:
            found[owner] = names[:1]
    return found


def _gates_swapped(case: Case) -> Iterator[Variant]:
    gated = _gated(case)

    def swapped(owners: list[str]) -> tuple[Patch, ...]:
        others = {name: other for owner in owners for name, other in zip(gated[owner], gated[owner][::-1], strict=True)}

        def wrap(step: Step, lookup: Step, name: str) -> Any:
            weight = step(lookup, others.get(name, name))
            return weight.roll(weight.shape[-2] // 2, -2) if others.get(name) == name else weight

        return (Patch(steps.parameter, wrap),)

    return _for_each("the gate and the up projection of {} are exchanged", list(gated), swapped)


def _norm_modules(case: Case) -> list[str]:
    survey = _survey(case)
    paths = [path for path in survey.paths.get(steps.normalize, ()) if path in survey.shape_keepers]
    return _in_part(case, (path for path in paths if path and path not in survey.layers))


def _norms_dropped(case: Case) -> Iterator[Variant]:
    def skipped(paths: list[str]) -> tuple[Patch, ...]:
        return tuple(Patch(steps.leave, lambda step, y, x: x.clone(), (site_of(path),)) for path in paths)

    paths = _norm_modules(case)
    yield from _for_each("the norm {} is skipped", paths, skipped)
    siblings: dict[str, list[str]] = {}
    for path in paths:
        siblings.setdefault(path.rpartition(".")[0], []).append(path)
    owners = [owner for owner, group in siblings.items() if group[1:]]
    yield from _for_each(
        "the norms in {} are skipped", owners, lambda names: skipped([p for n in names for p in siblings[n]])
    )


def _norm_parameters_dropped(case: Case) -> Iterator[Variant]:
    paths = _paths(case, steps.normalize)
    for leaf, neutral in ("weight", torch.ones_like), ("bias", torch.zeros_like):
        names = [name for path in paths if (name := f"{path}.{leaf}".lstrip(".")) in case.weights]
        yield from _for_each("{} is ignored", names, _changing(neutral))


def _scaled(words: str, factor: float) -> Variant:
    variant = wrapping(words, steps.score, lambda step, q, k, scale: step(q, k, scale * factor))
    return variant.fixed_by(f"Multiply your scores by {1 / factor:.4g}")


def _scales(case: Case) -> Iterator[Variant]:
    """As factors, since a module may scale its queries before the operator sees them."""
    root = math.sqrt(case.dims.head_dim)
    yield _scaled("the scores are sqrt(D) times too large, as when they are not scaled", root)
    yield _scaled("the scores are divided by sqrt(D) once too often", 1 / root)
    if case.dims.heads > 1:
        yield _scaled("the scores are divided by sqrt(E), not by sqrt(D)", case.dims.heads**-0.5)


def _fitted_scales(case: Case) -> Iterator[Fit]:
    if case.dims.keys > 2:
        yield Fit(lambda factor: _scaled(f"the scores are {factor:.4g} times what they should be", factor), 0.01, 100)


def _base(case: Case, base: float) -> Variant:
    def wrap(step: Step, frequencies: Tensor) -> Any:
        exponents = torch.arange(len(frequencies), dtype=frequencies.dtype) / len(frequencies)
        return step(frequencies * (rotary_base(frequencies) / base) ** exponents)

    return wrapping(f"the rotary base is {base:.5g}, not {case.settings.rope_base:.5g}", steps.frequency_table, wrap)


def _bases(case: Case) -> Iterator[Variant]:
    for base in positions.other_bases(case):
        yield _base(case, base).audited("the rotary base is another")


def _pairings(case: Case) -> Iterator[Variant]:
    """The module's own rotation is undone, and done again in the other way. Either may be its own."""

    def repaired(own: str, other: str) -> Step:
        def wrap(step: Step, x: Tensor, angle: Tensor) -> Tensor:
            turned, rest = x.tensor_split([2 * angle.shape[-1]], -1)
            return torch.cat([steps.rotate(steps.rotate(turned, -angle, own), angle, other), rest], -1)

        return wrap

    yield wrapping("rotary positions pair neighbouring features", steps.rotated, repaired("halves", "neighbours"))
    halves = wrapping("rotary positions pair the two halves of a head", steps.rotated, repaired("neighbours", "halves"))
    yield halves.audited(None)


def _with_variants(cause: Cause, variants: Variants, names: Callable[[Case], list[str]]) -> Cause:
    return replace(cause, variants=variants, applies=lambda case: bool(names(case)), needs=(), changes_shapes=True)


_GROUPS = attention, backward, layers, masks, online_softmax, parameters, positions
_BY_ID = {cause.id: cause for group in _GROUPS for cause in group.CAUSES}
_MASK_CAUSES = "window", "causal", "causal-offset", "mask-ignored", "mask-inverted", "mask-indexing"

# In the order in which a search with too little time takes them.
CAUSES = [
    _adapted(_BY_ID["softmax-backward"], steps.softmax),
    _adapted(_BY_ID["norm-backward"], equations.normalized),
    _adapted(_BY_ID["activation"], steps.activate),
    _adapted(_BY_ID["norm-eps"], steps.normalize),
    _adapted(_BY_ID["score-scale"], steps.score, _scales, _fitted_scales),
    _adapted(
        _BY_ID["rope-base"], steps.frequency_table, _bases, lambda case: [Fit(lambda base: _base(case, base), 10, 1e8)]
    ),
    _adapted(_BY_ID["rope-pairing"], steps.rotated, _pairings),
    *(_adapted(_BY_ID[name], steps.mask_bias) for name in _MASK_CAUSES),
    _with_variants(_BY_ID["norm-dropped"], _norms_dropped, _norm_modules),
    _with_variants(_BY_ID["gate-swapped"], _gates_swapped, lambda case: list(_gated(case))),
    _with_variants(_BY_ID["bias-dropped"], _biases_dropped, _biases),
    _with_variants(_BY_ID["weight-transposed"], _transposed, _matrices),
    _adapted(_BY_ID["norm-eps-outside-sqrt"], equations.normalized),
    _adapted(_BY_ID["norm-unbiased-variance"], steps.normalize),
    _adapted(_BY_ID["norm-rms"], equations.normalized),
    _with_variants(
        _BY_ID["norm-affine-dropped"],
        _norm_parameters_dropped,
        lambda case: _paths(case, steps.normalize),
    ),
    _adapted(_BY_ID["softmax-plus-one"], steps.softmax),
    _adapted(_BY_ID["softmax-unstable"], steps.softmax),
    rounding.PRECISION,
]
