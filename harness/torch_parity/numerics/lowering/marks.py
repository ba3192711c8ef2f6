"""What is known about each tensor of a lowered run."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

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
    again: Callable[[], Any] | None = None  # computes a constant once more, as torch would in float32


CONSTANT, DATA = Mark(), Mark(is_data=True)


def is_marked(tensor: Tensor) -> bool:
    return hasattr(tensor, _ATTRIBUTE)


def mark_of(value: Any) -> Mark:
    return getattr(value, _ATTRIBUTE, CONSTANT)


def marked(tensor: Tensor, mark: Mark) -> Tensor:
    setattr(tensor, _ATTRIBUTE, mark)
    return tensor


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The arguments or the results of an operator, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple) or hasattr(value, "n_fields"):  # torch's named results have fields
        return type(value)([with_tensors(item, change) for item in value])
    return value
