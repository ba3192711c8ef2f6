"""Which of a run's named values each is computed from."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...formats.stored import Shape
from ...numerics.lowering.marks import tensors_in
from ...numerics.lowering.operators import Sort, describe

_ATTRIBUTE = "_parity_sources"
_NONE: frozenset[str] = frozenset()


class Lineage(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.parents: dict[str, frozenset[str]] = {}  # in the order of the run
        self.shapes: dict[str, Shape] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = function(*args, **(kwargs or {})), describe(function)
        if operator.sort in (Sort.QUESTION, Sort.FACTORY):
            return result
        if sources := _NONE.union(*(getattr(x, _ATTRIBUTE, _NONE) for x in tensors_in((args, kwargs)))):
            for tensor in tensors_in(args[0] if operator.in_place else result):
                setattr(tensor, _ATTRIBUTE, sources)
        return result

    def add(self, name: str, value: Tensor) -> None:
        self.parents[name], self.shapes[name] = getattr(value, _ATTRIBUTE, _NONE), tuple(value.shape)
        setattr(value, _ATTRIBUTE, frozenset([name]))

    @property
    def order(self) -> dict[str, int]:
        """Each value's turn in the run."""
        return {name: place for place, name in enumerate(self.parents)}

    def behind(self, names: Iterable[str], stopping_at: Collection[str] = ()) -> set[str]:
        """These values, and all that they are computed from."""
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += () if name in stopping_at else self.parents[name]
        return found

    def in_order(self, names: Collection[str]) -> list[str]:
        return [name for name in self.parents if name in names]
