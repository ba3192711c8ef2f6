"""Faults in norms, activations and residual connections."""

import itertools
from collections.abc import Callable, Iterator

from torch import Tensor

from ...models.model import Case
from ...numerics import equations, steps
from ...numerics.run import Patch, Run, Step
from . import needs
from .entry import (
    Cause,
    Fit,
    Variant,
    by_sublayer,
    dropping,
    has_layers,
    norm_names,
    renaming,
    replacing,
    setting,
    wrapping,
)

_ACTIVATIONS = {
    "relu": "ReLU",
    "gelu": "the exact (erf) GELU",
    "gelu_tanh": "the tanh approximation of GELU",
    "gelu_quick": "the sigmoid approximation of GELU",
    "silu": "SiLU",
}


def _activations(case: Case) -> Iterator[Variant]:
    stated = case.settings.activation
    for name, words in _ACTIVATIONS.items():
        if name != stated:
            variant = setting(f"the activation is {words}, not {_ACTIVATIONS[stated]}", activation=name)
            yield variant.fixed_by(f"Use {_ACTIVATIONS[stated]} in your code")


def _eps(case: Case, eps: float) -> Variant:
    stated = case.settings.layer_norm_eps
    return setting(f"the norms' eps is {eps:.4g}, not {stated:g}", layer_norm_eps=eps).fixed_by(
        f"Use an eps of {stated:g} in your code"
    )


def _usual_eps(case: Case) -> Iterator[Variant]:
    for eps in 1e-6, 1e-5, 1e-3, 1e-12, 1e-8, 1e-7, 1e-4:
        if eps != case.settings.layer_norm_eps:
            yield _eps(case, eps).audited(f"the norms' eps is {eps:g}" if eps >= 1e-6 else None)


def _fitted_eps(case: Case) -> Iterator[Fit]:
    if case.dims.batch * case.dims.queries > 1:  # some eps fits any factor on one token
        yield Fit(lambda eps: _eps(case, eps), 1e-10, 1.0)


def _unbiased(step: Step, centred: Tensor, x: Tensor) -> Tensor:
    var: Tensor = step(centred, x)
    return var * x.shape[-1] / (x.shape[-1] - 1)


def _centring(case: Case) -> Iterator[Variant]:
    if case.settings.norm_type == "layer":
        yield setting("the norms do not subtract the mean, as in RMSNorm", norm_type="rms")
    else:
        yield setting("the norms subtract the mean, as in LayerNorm", norm_type="layer")


def _affine_dropped(case: Case) -> Iterator[Variant]:
    choices = {"weights and biases": ("weight", "bias"), "weights": ("weight",), "biases": ("bias",)}
    for words, leaves in choices.items():
        if case.settings.norm_type == "layer" or words == "weights":
            endings = tuple(f"{name}.{leaf}" for name in (*norm_names(case), "norm") for leaf in leaves)
            yield dropping(f"the norms' {words} are ignored", endings)


def _norms_dropped(case: Case) -> Iterator[Variant]:
    sites = {f"{name}.": name for name in norm_names(case)}
    if case.stack.norm:
        sites["norm."] = "the final norm"
    for site, words in sites.items():
        yield Variant(f"{words} is skipped", (Patch(equations.norm, lambda step, run, x: x, (site,)),))


def _swapped_norms(case: Case) -> Iterator[Variant]:
    names = norm_names(case)
    for a, b in itertools.combinations(names, 2):
        yield renaming(f"{a} and {b} are exchanged", {a: b, b: a})
    for a, b in itertools.permutations(names, 2):
        yield renaming(f"{b} is used in place of {a}", {a: b}).audited(None)
    if len(names) > 2:
        yield renaming("norm1 is used for every norm", dict.fromkeys(names, "norm1")).audited(None)


def _placement(case: Case) -> Iterator[Variant]:
    first = not case.settings.norm_first
    where = "before each branch (pre-norm)" if first else "after each residual sum (post-norm)"
    yield setting(f"the norms come {where}", norm_first=first)


def _no_skip(step: Step, run: Run, x: Tensor, branch: Step, normed: Step) -> Tensor:
    y: Tensor = branch(normed(x)) if run.settings.norm_first else normed(branch(x))
    return y


def _skip_from_normed(step: Step, run: Run, x: Tensor, branch: Step, normed: Callable[[Tensor], Tensor]) -> Tensor:
    y: Tensor = step(run, normed(x), branch, lambda h: h) if run.settings.norm_first else step(run, x, branch, normed)
    return y


def _from_normed(case: Case) -> Iterator[Variant]:
    if case.settings.norm_first:
        what = "the skip connection starts after the norm"
        yield from by_sublayer(case, wrapping(what, equations.sublayer, _skip_from_normed))


CAUSES = [
    Cause(
        "activation",
        "uses another activation: ReLU, SiLU, or the erf, tanh or sigmoid GELU",
        "Use the stated activation in your code",
        _activations,
        applies=has_layers,
        part="layer",
        subtle=True,
    ),
    Cause(
        "norm-eps",
        "uses another eps, which is fitted",
        "Use the stated eps in your code",
        _usual_eps,
        applies=has_layers,
        needs=(needs.SMALL_INPUTS,),
        part="norm",
        fits=_fitted_eps,
        subtle=True,
    ),
    Cause(
        "norm-placement",
        "is pre-norm where the case is post-norm, or the reverse",
        "Move the norms",
        _placement,
        applies=has_layers,
        part="layer",
    ),
    Cause(
        "norm-eps-outside-sqrt",
        "adds eps after the root",
        "Divide by sqrt(variance + eps)",
        lambda _: [
            replacing("eps is added after the root", steps.normalize, lambda x, var, eps: x / (var.sqrt() + eps))
        ],
        applies=has_layers,
        needs=(needs.SMALL_INPUTS,),
        part="norm",
        subtle=True,
    ),
    Cause(
        "norm-unbiased-variance",
        "divides the variance by E-1",
        "Divide the sum of squares by E",
        lambda _: [wrapping("the variance is divided by E-1", steps.variance, _unbiased)],
        applies=has_layers,
        part="norm",
        subtle=True,
    ),
    Cause(
        "norm-rms",
        "does not centre in a LayerNorm, or does in an RMSNorm",
        "Subtract the mean in LayerNorm, and only there",
        _centring,
        applies=has_layers,
        part="norm",
    ),
    Cause(
        "norm-affine-dropped",
        "ignores a norm's parameters",
        "Multiply by the norm's weight, then add its bias",
        _affine_dropped,
        applies=has_layers,
        needs=(needs.NORM_WEIGHTS,),
        part="norm",
    ),
    Cause(
        "norm-dropped",
        "skips a norm, such as those on queries and keys",
        "Apply every norm that the model has",
        _norms_dropped,
        applies=has_layers,
        part="layer",
        audited=lambda case: case.model.survey is not None,
    ),
    Cause(
        "norms-swapped",
        "uses another norm's parameters",
        "Use norm1, norm2 and norm3 in the order of the branches, in the code and in the export",
        _swapped_norms,
        applies=has_layers,
        needs=(needs.NORM_WEIGHTS,),
        part="layer",
    ),
    Cause(
        "residual-dropped",
        "loses a skip connection",
        "Add each branch's input to its output",
        lambda case: by_sublayer(case, wrapping("the skip connection is missing", equations.sublayer, _no_skip)),
        applies=has_layers,
        part="layer",
    ),
    Cause(
        "residual-from-normed",
        "starts a skip connection after the norm",
        "Add the input from before the norm: x + branch(norm(x))",
        _from_normed,
        applies=has_layers,
        needs=(needs.PRE_NORM,),
        part="layer",
    ),
    Cause(
        "gate-swapped",
        "activates the wrong branch of a gated MLP",
        "Compute down(activation(gate(x)) * up(x))",
        lambda _: [renaming("up_proj is activated in place of gate_proj", {"gate": "linear1", "linear1": "gate"})],
        applies=lambda case: case.model.gated,
        part="layer",
    ),
]
