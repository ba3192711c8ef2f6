"""Intercepts every operator that a module calls, gives it weights of the working type, and sends it to its rule."""

import contextlib
import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..run import Run
from . import rules
from .call import Call
from .constants import compute_constant
from .marks import CONSTANT, DATA, Mark, is_float, is_marked, mark_of, marked, tensors_in, with_tensors
from .operators import Operator, Sort, describe
from .survey import PER_CALL, PER_ELEMENT, Survey, site_of

_NARROW_TYPES = (torch.float16, torch.bfloat16)


@functools.cache
def _attention_without_dispatch() -> Callable[..., Any]:
    """torch hands its multi-head attention to a mode as one call. This copy runs the operators inside it."""
    original = functional.multi_head_attention_forward
    names = {**original.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(original.__code__, names, argdefs=original.__defaults__)


def widened_types(function: Callable[..., Any], args: Any, kwargs: Any, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    """The call with `dtype` wherever it asks for float32 or float64."""
    if function in (Tensor.float, Tensor.double):
        return Tensor.to, (args[0], dtype), {}

    def widened(value: Any) -> Any:
        return dtype if value is torch.float32 or value is torch.float64 else value

    return function, tuple(map(widened, args)), {key: widened(value) for key, value in kwargs.items()}


class Lowering(TorchFunctionMode):
    def __init__(self, run: Run, dtype: torch.dtype, weights: Mapping[int, Mark], survey: Survey | None) -> None:
        """`weights` has the module's own tensors, by their ids, in whose place the case's are used."""
        super().__init__()
        self.run, self.dtype, self.survey = run, dtype, survey
        self.paths = [""]  # of the modules that are running, the innermost last
        self._weights = weights
        self._in_use: dict[str, Tensor] = {}  # the weights that the running module has read
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # of other tensors from outside the run, by their ids
        self._choices: Counter[str] = Counter()
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def release_weights(self) -> None:
        self._in_use.clear()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        run = self.run.at(site_of(self.paths[-1]))
        return Call(
            function, describe(function), args, kwargs, run, self.paths[-1], self.dtype, self.survey, self._choices
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return function(*args, **kwargs)
        operator = describe(function)
        if operator.name == "base":  # only `mark_of` asks
            return function(*args, **kwargs)
        if operator.sort in (Sort.QUESTION, Sort.FACTORY) and args:
            args = (self._stand_in(args[0]), *args[1:])
            if operator.sort is Sort.QUESTION:
                return function(*args, **kwargs)
        if function is functional.multi_head_attention_forward:
            with self:
                return _attention_without_dispatch()(*args, **kwargs)
        if self.survey and (function is Tensor.float or torch.float32 in map(_type_only, (*args, *kwargs.values()))):
            self.survey.casts_to_float32 |= mark_of(args[0] if args else None).is_data
        function, args, kwargs = widened_types(function, args, kwargs, self.dtype)
        if operator.in_place or kwargs.get("inplace"):
            return self._in_place(function, operator, args, kwargs)
        target = kwargs.pop("out", None)
        result = self._compute(function, operator, args, kwargs)
        return result if target is None else marked(target.resize_as_(result).copy_(result), mark_of(result))

    def _compute(self, function: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        as_stored = operator.name in rules.TAKE_STORED_WEIGHTS
        args, kwargs = with_tensors((args, kwargs), functools.partial(self.resolved, as_stored=as_stored))
        call = self.call(function, args, kwargs)
        operands = args[:1] if operator.sort is Sort.CAST or operator.name.endswith("_as") else (args, kwargs)
        has_data = operator.sort is not Sort.FACTORY and any(mark_of(x).is_data for x in tensors_in(operands))
        if not (has_data or as_stored or operator.name in rules.ALWAYS_ROUND):
            result = compute_constant(call)
        elif self.run.tap is None or operator.sort is Sort.CAST:
            result = rules.lower(call)
        else:
            result = self._named(call)
        if self.survey:
            self.survey.work += PER_CALL + PER_ELEMENT * sum(
                x.numel() for x in tensors_in(result) if x._is_view() is False
            )
        return with_tensors(result, self._finished)

    def _named(self, call: Call) -> Any:
        """A float result is a value that a trace can be matched with, unless it is only another view of one."""
        name = f"{call.path} ({call.operator.name})".lstrip()
        if call.operator.name == "linear":  # the tap may spare the work
            return marked(self.run.named(name, lambda: rules.lower(call)), DATA)
        first = next(tensors_in((call.args, call.kwargs)))

        def named(y: Tensor) -> Tensor:
            is_view = call.operator.sort is Sort.EXACT and (y.numel() == first.numel() or mark_of(y).weight)
            if is_view or not y.is_floating_point() or not mark_of(y).is_data:
                return y
            return marked(self.run.named(name, lambda: y), mark_of(y))

        return with_tensors(rules.lower(call), named)

    def _finished(self, result: Tensor) -> Tensor:
        """A cast to 16 bits is a part of the model, so its rounding stays; its type does not."""
        mark = mark_of(result)
        return marked(result.to(self.dtype) if result.dtype in _NARROW_TYPES else result, mark)

    def _in_place(self, function: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        target = self.resolved(args[0])
        if id(args[0]) in self._weights:  # for the rest of the run, and never the case's own
            target = marked(target.clone(), mark_of(target))
            self._copies[id(args[0])] = args[0], target
        others, kwargs = with_tensors((args[1:], kwargs), self.resolved)
        has_data = any(mark_of(x).is_data for x in tensors_in((target, others, kwargs)))
        fresh = (
            function
            if kwargs.pop("inplace", False)
            else getattr(Tensor, _METHODS.get(operator.name, operator.name), None)
        )
        if has_data and is_float(target) and target._base is not None:
            marked(target._base, DATA)
        if has_data and is_float(target) and fresh and (operator.sort is not Sort.EXACT or fresh is function):
            before = marked(target.clone(), mark_of(target))
            result = self._compute(fresh, describe(fresh), (before, *others), kwargs)
            return marked(target.copy_(result), mark_of(result))
        result = function(target, *others, **kwargs)
        marked(target, DATA._replace(role=mark_of(target).role) if has_data and is_float(target) else CONSTANT)
        return target if fresh is function else result

    def resolved(self, tensor: Tensor, as_stored: bool = False) -> Tensor:
        """What an operator gets in place of a tensor."""
        if id(tensor) in self._copies:
            return self._copies[id(tensor)][1]
        if mark := self._weights.get(id(tensor)):
            if mark.weight not in self._in_use:
                self._in_use[mark.weight] = self.run.required(mark.weight)
            weight = self._in_use[mark.weight]
            if not as_stored and weight.is_floating_point():
                weight = self._in_use[mark.weight] = weight.to(self.dtype)
            return marked(weight.view_as(weight), mark)
        if is_marked(tensor):
            return tensor
        copy = tensor.detach().to("cpu", self._type_for(tensor), copy=True)
        self._copies[id(tensor)] = tensor, marked(copy, DATA if isinstance(tensor, torch.nn.Parameter) else CONSTANT)
        return copy

    def _type_for(self, tensor: Tensor) -> torch.dtype:
        if tensor.is_complex():
            return self.dtype.to_complex()
        return self.dtype if tensor.is_floating_point() else tensor.dtype

    def _stand_in(self, tensor: Any) -> Any:
        """With the shape and the type of what `resolved` gives, but without reading a weight."""
        if not isinstance(tensor, Tensor) or is_marked(tensor):
            return tensor
        return torch.zeros((), dtype=self._type_for(tensor), device="cpu").expand(tensor.shape)


_METHODS = {"truediv": "div"}


def _type_only(value: Any) -> torch.dtype | None:
    return value if isinstance(value, torch.dtype) else None
