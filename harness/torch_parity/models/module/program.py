"""A reference that is ready to be called, and one call of it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...formats.precision import Array
from ...formats.stored import Stored
from ...numerics.lowering.limits import limits_of
from ...numerics.lowering.marks import CONSTANT, DATA, Mark, marked
from ...numerics.lowering.mode import Lowering
from ...numerics.lowering.modules import lowered
from ...numerics.lowering.survey import Survey
from ...numerics.run import Run


@dataclass(eq=False)
class Program:
    name: str  # such as "BertModel"
    kind: str
    module: nn.Module | None  # None for a function
    call: Callable[[dict[str, Tensor]], dict[str, Any]]  # from the inputs to the outputs, both by name
    weights: dict[str, Stored]  # by the module's own names
    marks: dict[int, Mark]  # of the module's own tensors, by their ids
    inputs: dict[str, Stored]
    others: dict[str, Stored]  # what must be outputs or gradients
    weight_names: Mapping[str, str] = field(default_factory=dict)  # the module's name for each exported one
    is_users: bool = False  # code that may keep state, or draw random numbers in any way
    generates: bool = False  # a language model, of whose logits an engine may return the last row alone
    notes: tuple[str, ...] = ()
    survey: Survey = field(default_factory=Survey)


@dataclass(frozen=True)
class Outcome:
    outputs: dict[str, Tensor]
    layers: dict[str, str]  # for each output that is also a layer's input, that layer's path
    drew_random_numbers: bool


def has_fractions(values: Array) -> bool:
    """Whole numbers may be positions or a mask, even if they are stored as floats. Noise would break them."""
    return values.dtype.kind not in "biu" and bool((values != values.round()).any())


def execute(
    program: Program,
    run: Run,
    inputs: dict[str, Tensor],
    data: set[str],
    dtype: torch.dtype,
    *,
    surveying: bool = False,
    limits: torch.dtype | None = None,
) -> Outcome:
    """`data` names the inputs whose results get noise. `limits` is the type that `torch.finfo` describes."""
    limits = limits or (torch.float64 if run.case_settings.precision == "float64" else torch.float32)
    lowering = Lowering(run, dtype, program.marks, program.survey if surveying else None)
    with _counting_writes(), limits_of(limits, program.survey):
        # The copies keep the case's arrays from a reference that writes to its arguments.
        given = {name: marked(x.clone(), DATA if name in data else CONSTANT) for name, x in inputs.items()}
        with lowered(program.module, lowering, program.survey) as layers_by_input:
            with lowering.paused():
                random_state = torch.get_rng_state()
            returned = {name: value for name, value in program.call(given).items() if isinstance(value, Tensor)}
            with lowering.paused():
                outputs = {name: lowering.resolved(value) for name, value in returned.items()}
                drew = not torch.equal(random_state, torch.get_rng_state())
    layers = {name: layers_by_input[id(value)] for name, value in returned.items() if id(value) in layers_by_input}
    return Outcome(outputs, layers, drew)


@contextlib.contextmanager
def _counting_writes() -> Iterator[None]:
    """Inference mode keeps no count of the writes to a tensor, which its mark depends on."""
    needs_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
        yield


def flattened(name: str, value: Any) -> dict[str, Any]:
    """A tuple's items as "y.0" and "y.1", and a dict's by their keys."""
    if isinstance(value, Mapping):
        items = {f"{name}.{key}".lstrip("."): item for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = {f"{name or 'y'}.{place}": item for place, item in enumerate(value)}
    else:
        return {name or "y": value}
    return {inner: leaf for key, item in items.items() for inner, leaf in flattened(key, item).items()}
