"""Which steps each operator goes through, once it has data among its arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import equations, steps
from . import attention, sums
from .call import Call, Rule
from .marks import DATA, Mark, Role, is_float, mark_of, marked, tensors_in, with_tensors
from .operators import Sort


def lower(call: Call) -> Any:
    for rule in _RULES.get(call.operator.name, ()):
        if (result := rule(call)) is not None:
            return result
    sort = call.operator.sort
    if sort is Sort.OTHER:
        return sums.unknown(call)
    result, mark = call.native(), _passed_on(call)
    step = {Sort.ARITHMETIC: steps.store, Sort.FUNCTION: steps.approximate}.get(sort)

    def finished(y: Tensor) -> Tensor:
        if not is_float(y):
            return y
        return marked(call.run(step, y) if step and not y.is_complex() else y, mark)

    return with_tensors(result, finished)


def _passed_on(call: Call) -> Mark:
    """The mark of an elementwise or exact operator's result."""
    operands = list(tensors_in((call.args, call.kwargs)))
    marks = [mark_of(operand) for operand in operands]
    data = [mark for mark in marks if mark.is_data]
    angles = next((mark.angles for mark in marks if mark.angles is not None), None)
    if call.operator.sort is Sort.CAST and len(data) == 1:
        return data[0]._replace(angles=angles)
    if call.operator.sort is Sort.EXACT and len(data) == 1:  # it may move or replace squares, but not their root
        return data[0]._replace(angles=angles, root=None)
    name, exponent = call.operator.name, call.argument(1, "exponent")
    is_power = name == "pow" and call.function is not Tensor.__rpow__ and not isinstance(exponent, Tensor)
    is_own_product = name == "mul" and len(operands) == 2 and operands[0] is operands[1]
    if name == "square" or (is_power and exponent == 2) or is_own_product:
        return Mark(is_data=True, role=Role.SQUARES, root=operands[0].clone())  # which may be written to later
    role = Role.SCORES if any(mark.role is Role.SCORES for mark in data) else Role.NONE
    return Mark(is_data=True, role=role, angles=angles)


# Norms


def _norm(call: Call, x: Tensor, width: int, norm_type: str, eps: float) -> Tensor:
    call.note(steps.normalize, layer_norm_eps=eps)
    call.note(equations.normalized, norm_type=norm_type)
    rows = x.reshape(-1, width)
    return equations.normalized(call.run_with(norm_type=norm_type, layer_norm_eps=eps), rows)


def _layer_norm(call: Call) -> Tensor | None:
    is_rms = call.operator.name == "rms_norm"
    x, shape, weight = call.argument(0, "input"), call.argument(1, "normalized_shape"), call.argument(2, "weight")
    bias, eps = (None, call.argument(3, "eps")) if is_rms else (call.argument(3, "bias"), call.argument(4, "eps", 1e-5))
    if eps is None:  # torch takes it from the type that it computes in
        eps = torch.finfo(torch.float64 if call.run.case_settings.precision == "float64" else torch.float32).eps
    if call.survey:  # torch holds the shapes against each other
        call.native()
    width = math.prod(shape)
    normed = _norm(call, x, width, "rms" if is_rms else "layer", eps)
    weight, bias = (None if vector is None else vector.reshape(width) for vector in (weight, bias))
    return marked(call.run(steps.affine, normed, weight, bias).reshape(x.shape), DATA)


def _group_norm(call: Call) -> Tensor | None:
    x = call.argument(0, "input")
    if call.operator.name == "group_norm":
        groups, first_parameter, place_of_eps = call.argument(1, "num_groups"), 2, 4
    elif call.argument(5, "use_input_stats", True):
        groups, first_parameter, place_of_eps = x.shape[1], 3, 7
    else:
        return None
    if call.survey:
        call.native()
    weight, bias = call.argument(first_parameter, "weight"), call.argument(first_parameter + 1, "bias")
    normed = _norm(call, x, x[0].numel() // groups, "layer", call.argument(place_of_eps, "eps", 1e-5))
    channels_last = normed.reshape(x.shape).movedim(1, -1)
    return marked(call.run(steps.affine, channels_last, weight, bias).movedim(-1, 1).contiguous(), DATA)


def _eps(call: Call) -> Tensor | None:
    """`variance + eps`, in a norm that is written out."""
    variance, eps = call.argument(0, "input"), call.argument(1, "other")
    if mark_of(variance).role is not Role.VARIANCE or not isinstance(eps, float) or "alpha" in call.kwargs:
        return None
    call.note(steps.normalize, layer_norm_eps=eps)
    return marked(variance + call.run_with(layer_norm_eps=eps).settings.layer_norm_eps, DATA)


# Activations and choices


def activate(call: Call, x: Tensor, name: str) -> Tensor:
    call.note(steps.activate, activation=name)
    return marked(call.run(steps.activate, x, call.run_with(activation=name).settings.activation), DATA)


def _activation(call: Call) -> Tensor | None:
    name = "gelu_tanh" if call.kwargs.get("approximate") == "tanh" else call.operator.name
    if call.survey:
        call.native()
    return activate(call, call.argument(0, "input"), name)


def _choice(call: Call) -> Any:
    """Noise must not change which expert a token takes, so the choice is a step of its own."""
    name, x = call.operator.name, call.argument(0, "input")
    if name == "topk":
        count, axis, largest = call.argument(1, "k"), call.argument(2, "dim", -1), call.argument(3, "largest", True)
    else:
        count, axis, largest = 1, call.argument(1, "dim"), name.endswith("max")
    if not isinstance(axis, int) or not x.ndim or not 0 < count < x.shape[axis]:
        return None
    call.note(steps.choose)
    native, scores = call.native(), x.movedim(axis, -1).detach()
    indices = call.run(steps.choose, scores if largest else -scores, count, call.next_choice()).movedim(-1, axis)
    if name.startswith("arg"):
        return indices.reshape(native.shape)
    values = marked(x.gather(axis, indices).reshape(native[0].shape), DATA)
    return type(native)([values, indices.reshape(native[1].shape)])


def _table(*entries: tuple[str, Rule]) -> dict[str, list[Rule]]:
    rules: dict[str, list[Rule]] = {}
    for names, rule in entries:
        for name in names.split():
            rules.setdefault(name, []).append(rule)
    return rules


_RULES = _table(
    ("linear", sums.linear),
    ("embedding", sums.embedding),
    ("matmul mm bmm", sums.matrix_product),
    ("addmm baddbmm", sums.added_product),
    ("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d einsum dot mv inner", sums.product),
    ("mean sum", sums.mean),
    ("log_softmax", sums.log_softmax),
    ("cross_entropy", sums.cross_entropy),
    ("layer_norm rms_norm", _layer_norm),
    ("group_norm instance_norm", _group_norm),
    ("add", _eps),
    ("relu gelu silu", _activation),
    ("scaled_dot_product_attention", attention.fused),
    ("add masked_fill", attention.masked),
    ("softmax", attention.softmax),
    ("topk max min argmax argmin", _choice),
)
# Their rules widen a weight themselves, and only as much of it as they need at once.
TAKE_STORED_WEIGHTS = ("linear", "embedding")
# These decide no position or mask, so they round even where their input is a constant, such as whole numbers.
ALWAYS_ROUND = ("layer_norm", "rms_norm", "gelu", "silu", "softmax", "scaled_dot_product_attention")
