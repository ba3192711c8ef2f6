"""Rules for operators that sum: linear layers, other products, means, and any operator without a rule of its own."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import steps
from . import attention
from .call import Call
from .marks import DATA, Mark, Role, is_float, mark_of, marked, tensors_in, with_tensors

WIDENED_AT_ONCE = 2**21  # elements of a matrix: 16 MiB in float64
# A sum that is small by chance errs as much as its neighbours. A row with fewer has too few to show how much.
FEWEST_NEIGHBOURS = 16


def embedding(call: Call) -> Tensor | None:
    """Its table arrives in its stored type."""
    ids, table = call.argument(0, "input"), call.argument(1, "weight")
    rows = call.native() if call.argument(3, "max_norm") is None else call.native_on(_widening(call))
    is_data = mark_of(table).is_data and ids.numel()
    return marked(call.run(steps.load, rows.to(call.dtype)), DATA) if is_data else rows.to(call.dtype)


def _widening(call: Call) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(call.dtype) if x.is_floating_point() else x


def linear(call: Call) -> Tensor | None:
    """Its weight arrives in its stored type."""
    return _linear(call, call.argument(0, "input"), call.argument(1, "weight"), call.argument(2, "bias"))


def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if call.survey and (name := mark_of(weight).weight) and name not in call.survey.matrices:
        call.survey.matrices.append(name)
    call.note(steps.linear)
    call.count_products(math.prod(x.shape[:-1]) * weight.numel() + 20 * weight.numel())  # reading it counts too
    shape = (*x.shape[:-1], *weight.shape[:-1])
    x, weight = torch.atleast_2d(x.to(call.dtype)), torch.atleast_2d(weight)
    chunks = weight.split(max(1, WIDENED_AT_ONCE // max(1, weight.shape[1])))
    biases = [None] * len(chunks) if bias is None else bias.to(call.dtype).expand(len(weight)).split(len(chunks[0]))
    parts = [call.run(steps.linear, x, rows.to(call.dtype), part) for rows, part in zip(chunks, biases, strict=True)]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if len(weight) < FEWEST_NEIGHBOURS:
        y = call.run(steps.summed, y, x.shape[-1], lambda: _partial_sums(x, weight.to(call.dtype).T))
    return marked(y.reshape(shape), DATA)


def _partial_sums(left: Tensor, right: Tensor) -> Tensor:
    """How large they get: by chance, or half way through terms that first rise and then fall."""
    half = left.shape[-1] // 2
    return torch.hypot((left.square() @ right.square()).sqrt(), left[..., :half] @ right[..., :half, :])


def matrix_product(call: Call) -> Tensor | None:
    if len(call.args) != 2 or call.function is Tensor.__rmatmul__:
        return product(call)
    return _matrix_product(call, *call.args)


def _matrix_product(call: Call, left: Tensor, right: Tensor) -> Tensor | None:
    if mark_of(right).weight and right.ndim == 2:
        return _linear(call, left, marked(right.T, mark_of(right)), None)
    if not (2 <= left.ndim <= 4 and 2 <= right.ndim <= 4) or left.is_complex():
        return _product(call, lambda change: change(left) @ change(right), left.shape[-1])
    call.count_products(left.numel() * right.shape[-1])
    is_between_values = all(mark.is_data and not mark.weight for mark in (mark_of(left), mark_of(right)))
    if is_between_values and mark_of(left).role is not Role.PROBABILITIES:
        result = attention.scores(call, left, right)
    else:
        values = call.run(steps.share_heads, right, right.shape[-3]) if is_between_values and right.ndim > 2 else right
        result = marked(call.run(steps.product, left, values), DATA)
    if result.shape[-1] >= FEWEST_NEIGHBOURS:
        return result
    sized = call.run(steps.summed, result, left.shape[-1], lambda: _partial_sums(left, right))
    return marked(sized, mark_of(result))


def added_product(call: Call) -> Tensor | None:
    """beta * input + alpha * (left @ right)."""
    first, second = ("mat1", "mat2") if call.operator.name == "addmm" else ("batch1", "batch2")
    added, left, right = call.argument(0, "input"), call.argument(1, first), call.argument(2, second)
    alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    if alpha == beta == 1 and added.ndim == 1 and right.ndim == 2:
        return _linear(call, left, marked(right.T, mark_of(right)), added)
    result = _matrix_product(call, left, right)
    assert result is not None
    total = alpha * result + beta * added if beta else alpha * result
    return marked(call.run(steps.store, total), mark_of(result))


def product(call: Call) -> Tensor:
    """A convolution, an einsum, or another operator that sums products of its arguments."""
    operands = list(tensors_in((call.args, call.kwargs)))
    if call.operator.name.startswith("conv"):
        weight = operands[1]
        terms = weight[:, 0].numel() if "transpose" in call.operator.name else weight[0].numel()
    elif call.operator.name == "einsum" and isinstance(call.args[0], str):
        terms = _einsum_terms(call.args[0], operands)
    else:
        terms = max(operand.shape[-1] for operand in operands if operand.ndim)
    return _product(call, call.native_on, terms)


def _einsum_terms(equation: str, operands: list[Tensor]) -> int:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(inputs.split(","), operands, strict=True):
        front, _, back = letters.partition("...")
        sizes |= zip(front, operand.shape, strict=False)
        sizes |= zip(reversed(back), reversed(operand.shape), strict=False)
    return math.prod(
        size for letter, size in sizes.items() if (letter not in output if arrow else inputs.count(letter) > 1)
    )


def _product(call: Call, compute: Callable[[Callable[[Tensor], Tensor]], Tensor], terms: int) -> Tensor:
    y = compute(lambda x: x)
    call.count_products(y.numel() * terms)
    if y.is_complex():
        return marked(y, DATA)
    return marked(call.run(steps.summed, y, terms, lambda: torch.hypot(y, compute(torch.square).sqrt())), DATA)


def mean(call: Call) -> Tensor | None:
    """Or a sum. The mean of squares along the last axis is a norm's variance."""
    x, axes = call.argument(0, "input"), call.argument(1, "dim", call.kwargs.get("axis"))
    if x.is_complex() or not x.numel() or not x.ndim:
        return None
    shape = call.native().shape
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    axes = sorted(axis % x.ndim for axis in axes)
    root = mark_of(x).root
    if call.operator.name == "mean" and root is not None and root.shape == x.shape and axes == [x.ndim - 1]:
        variance = call.run(steps.variance, root, root) if call.is_patched(steps.variance) else call.native()
        return marked(variance.reshape(shape), Mark(is_data=True, role=Role.VARIANCE))
    rows = x.movedim(axes, list(range(-len(axes), 0))).reshape(math.prod(shape), -1)
    factor = 1 if call.operator.name == "mean" else rows.shape[-1]
    role = Role.VARIANCE if mark_of(x).role is Role.SQUARES else Role.NONE
    return marked((call.run(steps.mean, rows) * factor).reshape(shape), Mark(is_data=True, role=role))


def log_softmax(call: Call) -> Tensor | None:
    axis = call.argument(1, "dim")
    return _log_softmax(call, call.argument(0, "input"), axis) if isinstance(axis, int) else None


def cross_entropy(call: Call) -> Tensor | None:
    x, target, options = call.argument(0, "input"), call.argument(1, "target"), dict(call.kwargs)
    if len(call.args) != 2 or target.is_floating_point() or options.pop("label_smoothing", 0):
        return None
    if (logarithms := _log_softmax(call, x, min(1, x.ndim - 1))) is None:
        return None
    picked: Tensor = unknown(replace(call, function=functional.nll_loss, args=(logarithms, target), kwargs=options))
    return picked


def _log_softmax(call: Call, x: Tensor, axis: int) -> Tensor | None:
    """The likeliest class has a result near 0, but the error of a sum near 1."""
    if not call.is_patched(steps.summed) or not x.ndim or not x.numel():
        return None
    shifted = call.run(steps.store, x - x.detach().amax(axis, keepdim=True))
    total = shifted.exp().sum(axis, keepdim=True)
    noisy = call.run(steps.summed, call.run(steps.approximate, total), x.shape[axis], lambda: total)
    return marked(call.run(steps.store, shifted - call.run(steps.approximate, noisy.log())), DATA)


def unknown(call: Call) -> Any:
    """It may sum over its arguments' last axis, or over as many values as go into each of its results."""
    operands = [x for x in tensors_in((call.args, call.kwargs)) if mark_of(x).is_data and x.ndim]
    role = Role.VARIANCE if call.operator.name == "var" else Role.NONE

    def rounded(y: Tensor) -> Tensor:
        if not is_float(y) or y.is_complex() or not y.numel():
            return marked(y, DATA) if is_float(y) else y
        terms = max((max(x.shape[-1], x.numel() // y.numel()) for x in operands), default=1)

        def size() -> Tensor:
            finite = y.nan_to_num(0, 0, 0).abs()
            return finite.maximum(finite.median())

        return marked(call.run(steps.summed, call.run(steps.approximate, y), terms, size), DATA._replace(role=role))

    return with_tensors(call.native(), rounded)
