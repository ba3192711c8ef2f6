"""Faults in the backward pass. Each leaves the forward values as they are."""

from collections.abc import Iterator

from torch import Tensor

from ...models.model import Case
from ...numerics import steps
from ...numerics.run import Step
from . import needs
from .entry import Cause, Variant, both, by_sublayer, wrapping


def _diagonal(step: Step, scores: Tensor) -> Tensor:
    p: Tensor = step(scores).detach()
    finite = scores.clamp_min(steps.LOWEST_SCORE)  # -inf minus itself is NaN
    return p + (finite - finite.detach()) * p * (1 - p)


def _constants(case: Case) -> Iterator[Variant]:
    def constant(words: str, step: Step) -> Variant:
        what = f"the norms' backward pass treats the {words} as a constant"
        return wrapping(what, step, lambda step, *arguments: step(*arguments).detach())

    variance, mean = constant("variance", steps.variance), constant("mean", steps.mean)
    yield variance
    if case.settings.norm_type == "layer":
        yield mean
        yield both("the norms' backward pass treats the mean and the variance as constants", mean, variance)


def _lost(*uses: str) -> Variant:
    what = f"the gradient through the {' and the '.join(uses)} is lost"
    return wrapping(what, steps.fork, lambda step, x, use: step(x, use).detach() if use in uses else step(x, use))


def _forks(case: Case) -> Iterator[Variant]:
    yield from map(_lost, ("queries", "keys", "values"))
    for pair in ("keys", "values"), ("queries", "keys"), ("queries", "values"):
        yield _lost(*pair).audited(None)
    if case.model.has_layers:
        yield from by_sublayer(case, _lost("skip connection"))
        yield from by_sublayer(case, _lost("branch"))


CAUSES = [
    Cause(
        "softmax-backward",
        "keeps only the diagonal of softmax's Jacobian",
        "The scores' gradient is p * (g - sum(g * p))",
        lambda _: [wrapping("softmax's backward pass computes g * p * (1 - p)", steps.softmax, _diagonal)],
        applies=lambda case: case.wants_gradients,
        needs=(needs.KEYS,),
    ),
    Cause(
        "norm-backward",
        "treats a norm's mean or variance as a constant",
        "Send the gradient through the mean and the variance too",
        _constants,
        applies=lambda case: case.wants_gradients and case.model.has_layers,
        part="norm",
    ),
    Cause(
        "branch-gradient-lost",
        "does not sum the gradients at a fork",
        "Where a value is used twice, add both gradients (+=)",
        _forks,
        applies=lambda case: case.wants_gradients,
    ),
]
