"""Rules for attention: torch's fused operator, and the operators of one that is written out."""

import math

import numpy as np
import torch
from torch import Tensor

from ...formats.precision import Array
from .. import steps
from ..attention import Context, attend, needs_inner_steps
from ..masks import HIDING_BIAS, Mask, blinding_bias
from .call import Call
from .marks import DATA, Mark, Role, mark_of, marked
from .survey import PER_ELEMENT, PER_PRODUCT

PASSES_OVER_SCORES = 2


def fused(call: Call) -> Tensor | None:
    q, k, v = (call.argument(place, name) for place, name in enumerate(("query", "key", "value")))
    given, causal = call.argument(3, "attn_mask"), bool(call.argument(5, "is_causal"))
    if call.argument(4, "dropout_p") or not 2 <= q.ndim <= 4 or not q.ndim == k.ndim == v.ndim:
        return None
    if call.survey:
        _note(call, q, k)
        call.survey.masks.append(_as_mask(given, q, k, causal))
        per_score = q.shape[-1] + v.shape[-1] + PASSES_OVER_SCORES * PER_ELEMENT / PER_PRODUCT
        call.count_products(math.prod(q.shape[:-1]) * k.shape[-2] * per_score)
        for step in steps.softmax, steps.mask_bias, attend:
            call.note(step)
    if not needs_inner_steps(call.run) and not call.is_patched(attend, steps.share_heads, steps.rotated):
        return marked(call.native(), DATA)
    shape = (*q.shape[:-1], v.shape[-1])
    bias = given if given is not None and (given.requires_grad or _swamps_a_row(given)) else None
    mask = _as_mask(None if bias is not None else given, q, k, causal)
    q, k, v = _rotated(call, q), _rotated(call, k), _lifted(v)
    run = call.run_with(scale=call.argument(6, "scale"))
    context = Context(mask, empty_rows_give_zeros=True, bias=None if bias is None else _lifted(bias))
    return marked(run(attend, run, q, k, v, context).reshape(shape), DATA)


def _swamps_a_row(given: Tensor) -> bool:
    """A row of -1e9 hides nothing in float64, but in float32 its scores are lost when they are rounded with it."""
    if not given.is_floating_point():
        return False
    highest = given.amax(-1)
    return bool(((highest <= HIDING_BIAS) & (highest > steps.LOWEST_SCORE)).any())


def _lifted(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.ndim)]


def _note(call: Call, q: Tensor, k: Tensor) -> None:
    call.note(steps.score, num_heads=_lifted(q).shape[-3], head_dim=q.shape[-1], key_len=k.shape[-2])
    if mark_of(q).angles is not None:
        call.note(steps.rotated)


def _rotated(call: Call, x: Tensor) -> Tensor:
    angles = mark_of(x).angles
    x = _lifted(x)
    if angles is None or angles.shape[1] != x.shape[-2] or len(angles) not in (1, len(x)):
        return x
    return call.run(steps.rotated, x, angles[:, None]) if 2 * angles.shape[-1] <= x.shape[-1] else x


def _as_mask(given: Tensor | None, q: Tensor, k: Tensor, causal: bool) -> Mask:
    """`given` is as torch's operator takes it: True attends."""
    mask = Mask(q.shape[-2], k.shape[-2], causal=causal)
    if given is None:
        return mask
    values = _lifted(given).detach().numpy()
    values = np.broadcast_to(values, (*values.shape[:3], mask.keys))
    if values.dtype == bool:
        return _with_structure(mask, ~values)
    hidden = values <= blinding_bias("float32")
    if (hidden | (values == 0)).all() and not hidden.all(-1).any():
        return _with_structure(mask, hidden)
    return mask._replace(pairs=values)


def _with_structure(mask: Mask, hidden: Array) -> Mask:
    """As padding, a causal mask and a window, if that is all that it is. Faults change those one by one."""
    visible = ~np.asarray(hidden.all((0, 1)))
    if mask.causal or not visible.any():
        return mask._replace(pairs=hidden)
    if hidden.shape[1:3] == (1, 1):
        return mask._replace(padding=hidden)
    padding = np.asarray(hidden.all((1, 2), keepdims=True))
    offsets = (np.arange(mask.keys) - np.arange(len(visible))[:, None] - (mask.keys - mask.queries))[visible]
    reach = int(np.flatnonzero(visible.any(0))[[0, -1]] @ [-1, 1])  # between the first and the last key in use
    left, right = -int(offsets.min()), int(offsets.max())
    found = mask._replace(padding=padding if padding.any() else None, align_end=True, causal=right == 0)
    for left_side, right_side in (None, None), (left, None), (left, right if 0 < right < reach else None):
        candidate = found._replace(left=left_side, right=right_side)
        bias = candidate.bias(0, mask.queries)
        if ((np.zeros(1) if bias is None else bias < 0) == hidden).all():
            return candidate
    return mask._replace(pairs=hidden)


# An attention that is written out


def scores(call: Call, q: Tensor, transposed_keys: Tensor) -> Tensor:
    """A product of two values that may go into a softmax."""
    k = marked(transposed_keys.mT, mark_of(transposed_keys))
    _note(call, q, k)
    shape = (*torch.broadcast_tensors(q[..., :1, :1], k[..., :1, :1])[0].shape[:-2], q.shape[-2], k.shape[-2])
    q, k = _rotated(call, q), _rotated(call, k)
    product = call.run(steps.score, q, call.run(steps.share_heads, k, k.shape[-3]), 1.0)
    return marked(call.run(steps.add_mask, product, None).reshape(shape), Mark(is_data=True, role=Role.SCORES))


def masked(call: Call) -> Tensor | None:
    """`scores + mask`, or `scores.masked_fill(mask, -inf)`."""
    x, given = call.argument(0, "input"), call.argument(1, "mask")
    if mark_of(x).role is not Role.SCORES or not isinstance(given, Tensor) or mark_of(given).is_data:
        return None
    if not (call.survey or call.is_patched(steps.mask_bias)) or max(x.ndim, given.ndim) > 4:
        return None
    if call.operator.name == "masked_fill":
        if call.argument(2, "value") > HIDING_BIAS:
            return None
        given = ~given
    elif not given.is_floating_point() or call.kwargs:
        return None
    mask = _as_mask(given, x, x.mT, causal=False)
    if call.survey:
        call.note(steps.mask_bias)
        call.survey.masks.append(mask)
        return None
    bias = call.run(steps.mask_bias, mask, 0, mask.queries, x.dtype)
    lowest = torch.finfo(x.dtype).min / 2  # with -inf, a query that sees no key would spread NaN
    return marked(x if bias is None else (x + bias.clamp_min(lowest)).reshape(x.shape), mark_of(x))


def softmax(call: Call) -> Tensor | None:
    x, axis = call.argument(0, "input"), call.argument(1, "dim")
    if not isinstance(axis, int) or x.ndim == 0:
        return None
    call.note(steps.softmax)
    rows = torch.atleast_2d(x.movedim(axis, -1))
    probabilities = call.run(steps.softmax, rows).reshape(x.movedim(axis, -1).shape).movedim(-1, axis)
    return marked(probabilities.contiguous(), Mark(is_data=True, role=Role.PROBABILITIES))
