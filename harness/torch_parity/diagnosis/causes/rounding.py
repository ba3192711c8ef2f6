"""Rounding to a narrower type than the case declares."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...formats.precision import FORMATS
from ...models.model import Case
from ...numerics import steps
from ...numerics.run import Step
from .entry import Cause, Variant, wrapping


def narrower_types(case: Case) -> list[str]:
    roundoff = FORMATS[case.settings.precision].roundoff
    return [name for name in ("float32", "float16", "bfloat16") if FORMATS[name].roundoff > roundoff]


def _one_narrow_step(case: Case, name: str) -> Iterator[Variant]:
    def narrow(x: Any) -> Any:
        return x.to(getattr(torch, name)).to(x.dtype) if isinstance(x, Tensor) else x

    def result(step: Step, *arguments: Any) -> Any:
        return narrow(step(*arguments))

    def operands(step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return step(narrow(x), narrow(weight), bias)

    def matrix(step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return step(x, narrow(weight), bias)

    choices: list[tuple[str, Step, Step]] = []
    survey = case.model.survey
    if case.model.has_projections and (survey is None or steps.linear in survey.paths):
        choices += [
            ("the operands of linear layers", steps.linear, operands),
            ("the weight matrices", steps.linear, matrix),
            ("the results of linear layers", steps.linear, result),
        ]
    choices.append(("the inputs", steps.load, result))
    if case.model.has_projections:
        choices.append(("the parameters", steps.parameter, result))
    choices += [
        ("the keys and values", steps.share_heads, result),
        ("the queries, keys and values", steps.split_heads, result),
        ("the scores", steps.score, result),
        ("the attention probabilities", steps.softmax, result),
        ("the heads' outputs", steps.mix, result),
    ]
    if case.model.has_layers:
        choices += [
            ("the activation's input and output", steps.activate, lambda step, x, kind: narrow(step(narrow(x), kind))),
            ("the activation's results", steps.activate, result),
            ("the norms' results", steps.affine, result),
            ("the residual sums", steps.residual, result),
        ]
    for place, (words, step, wrap) in enumerate(choices):
        variant = wrapping(f"{words} are rounded to {name}", step, wrap)
        yield replace(variant, settings={"precision": name}, audited_as=None if place else "")


PRECISION = Cause(
    "precision",
    "rounds to a narrower type than the case declares, sums in one, or approximates exp, erf, tanh or rsqrt",
    "Keep every intermediate value, sum and function in the declared precision",
    lambda case: [variant for name in narrower_types(case) for variant in _one_narrow_step(case, name)],
    applies=lambda case: bool(narrower_types(case)),
    part="layer",
)
CAUSES = [PRECISION]
