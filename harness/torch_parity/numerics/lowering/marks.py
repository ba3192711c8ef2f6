"""What is known about each tensor of a lowered run."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

_CONTAINERS = (list, tuple, dict)
_ATTRIBUTE = "_parity_mark"


class Role(enum.Enum):
    """The parts of a norm or an attention that is written out operator by operator."""

    NONE = enum.auto()
    SQUARES = enum.auto()
    VARIANCE = enum.auto()
    SCORES = enum.auto()
    PROBABILITIES = enum.auto()


class Mark(NamedTuple):
    # Data depends on a parameter or a float input. Only data gets noise: constants may decide positions and masks.
    is_data: bool = False
    weight: str = ""  # the parameter that it is a view of
    role: Role = Role.NONE
    root: Tensor | None = None  # of squares
    angles: Tensor | None = None  # [B or 1, L, D/2]: the rotary angles that have gone into it
    again: Callable[[], Any] | None = None  # computes a constant as torch would in float32, or gives None


CONSTANT, DATA = Mark(), Mark(is_data=True)


def version_of(tensor: Tensor) -> int:
    """It rises whenever the tensor, or another view of its memory, is written to."""
    return 0 if tensor.is_inference() else tensor._version


def is_marked(tensor: Tensor) -> bool:
    return hasattr(tensor, _ATTRIBUTE)


def mark_of(value: Any) -> Mark:
    if (noted := getattr(value, _ATTRIBUTE, None)) is None:
        return CONSTANT
    mark: Mark = noted[0]
    if noted[1] == version_of(value):
        return mark
    # It was written to through another view since, so all that still holds is whether it is data.
    return DATA if mark.is_data or mark_of(value._base).is_data else CONSTANT


def marked(tensor: Tensor, mark: Mark) -> Tensor:
    setattr(tensor, _ATTRIBUTE, (mark, version_of(tensor)))
    return tensor


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every operator's arguments come through here several times, so it calls itself only for containers."""
    if not isinstance(value, _CONTAINERS):
        value = (value,)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _CONTAINERS):
            yield from tensors_in(item)
        elif isinstance(item, Tensor):
            yield item


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The arguments or the results of an operator, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple) or hasattr(value, "n_fields"):  # torch's named results have fields
        return type(value)([with_tensors(item, change) for item in value])
    return value
