"""Sorts torch's operators by how they round."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Sort(enum.Enum):
    QUESTION = enum.auto()  # about a tensor's shape or type
    FACTORY = enum.auto()  # takes only the shape or the type of its tensor
    CAST = enum.auto()
    EXACT = enum.auto()  # moves or picks values
    ARITHMETIC = enum.auto()  # one rounding
    FUNCTION = enum.auto()  # of each element, such as exp
    OTHER = enum.auto()  # it may hold sums


class Operator(NamedTuple):
    name: str  # the same for `a + b`, `a.add_(b)` and `torch.add(a, b)`
    sort: Sort
    in_place: bool


_NAMES = {
    Sort.QUESTION: """
        shape size dim ndim ndimension numel nelement len dtype device layout stride is_floating_point is_complex
        is_contiguous is_cuda is_cpu is_meta is_nested is_sparse is_quantized requires_grad grad_fn is_leaf hash
        element_size data_ptr get_device version is_inference
    """,
    Sort.CAST: "to type type_as float double half bfloat16 cpu cfloat cdouble",
    Sort.EXACT: """
        getitem setitem iter T mT data clone copy contiguous fill zero repeat repeat_interleave tile cat concat
        concatenate stack hstack vstack index_select gather take_along_dim scatter index_put index_copy masked_scatter
        masked_select masked_fill index_fill pad roll flip where tril triu neg abs clamp clip clamp_min clamp_max amax
        amin maximum minimum max min sort dropout dropout1d dropout2d dropout3d alpha_dropout nan_to_num pixel_shuffle
        pixel_unshuffle max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
        hardtanh relu6 broadcast_tensors floor ceil round trunc sign
    """,
    Sort.ARITHMETIC: "add sub subtract mul multiply div divide truediv true_divide square index_add view_as_real",
    # The others are those that torch tags as pointwise.
    Sort.FUNCTION: "batch_norm logsigmoid log_sigmoid prelu glu hardswish tanhshrink softsign elu celu selu threshold",
}
_SORTS = {name: sort for sort, names in _NAMES.items() for name in names.split()}
_PYTHON_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "matmul")


@functools.lru_cache(maxsize=4096)
def describe(function: Callable[..., Any]) -> Operator:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property
        name = function.__self__.__name__  # type: ignore[attr-defined]
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    is_special = name.startswith("__")
    name = name.strip("_").removeprefix("special_")
    if is_special and name[1:] in _PYTHON_OPERATORS:  # __iadd__ and __radd__
        name, in_place = name[1:], name[0] == "i"
    return Operator(name, Sort.ARITHMETIC if name == "rsub" else _sort(name), in_place)


def _sort(name: str) -> Sort:
    if name in _SORTS:
        return _SORTS[name]
    if name.startswith("new_") or name.endswith("_like"):
        return Sort.FACTORY
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if callable(packet) else []
    if any(overload.is_view for overload in overloads):
        return Sort.EXACT
    return Sort.FUNCTION if any(torch.Tag.pointwise in overload.tags for overload in overloads) else Sort.OTHER
