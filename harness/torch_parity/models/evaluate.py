"""Runs a case through its model, and backwards if it has gradients."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import blaming
from ..formats.precision import Array
from ..naming.names import GRADIENT
from ..numerics import steps
from ..numerics.arrays import to_tensor
from ..numerics.run import Patch, Run, by_step
from ..numerics.tap import Finished, Tap, Watcher
from .model import Case
from .tensors import Tensors

NAMED = "value "  # begins the key of an output that is one of the run's named values
INPUT, OUTPUT = "the input ", "the output "  # begin the names under which a watcher sees those


def exact(case: Case, tensors: Tensors, patches: Sequence[Patch] = ()) -> dict[str, Array]:
    """The outputs in float64, by torch's own module or function wherever it has one. `patches` may only watch."""
    has_named = case.feeds or any(key.startswith(NAMED) for output in case.outputs for key in output.keys)
    failure = f"{case.torch_oracle} has no gradients", "Check that torch can run its backward pass."
    with blaming(*failure) if case.model.survey and case.wants_gradients else contextlib.nullcontext():
        return _evaluate(case, tensors, patches, torch.float64, oracle=bool(case.torch_oracle) and not has_named)


def by_equations(
    case: Case,
    tensors: Tensors,
    patches: Sequence[Patch] = (),
    dtype: torch.dtype = torch.float64,
    watch: Watcher | None = None,
) -> dict[str, Array]:
    return _evaluate(case, tensors, patches, dtype, oracle=False, watch=watch)


def _evaluate(
    case: Case,
    tensors: Tensors,
    patches: Sequence[Patch],
    dtype: torch.dtype,
    *,
    oracle: bool,
    watch: Watcher | None = None,
) -> dict[str, Array]:
    wanted = {key for output in case.outputs for key in output.keys}
    upstream = case.upstream if case.wants_gradients else None
    leaves: dict[str, Tensor] = {}

    def tracked(name: str, tensor: Tensor) -> Tensor:
        if upstream is None or (key := GRADIENT + name) not in wanted:
            return tensor
        if key not in leaves:
            leaves[key] = tensor.detach().to(dtype).requires_grad_()
        return leaves[key]

    def lookup(name: str) -> Tensor | None:
        return None if (tensor := tensors.get(name, dtype)) is None else tracked(name, tensor)

    def loaded(name: str, values: Array) -> Tensor:
        tensor = tracked(name, to_tensor(values, dtype))
        if not case.model.gets_noise(name, values):
            return tensor
        return run.named(INPUT + name, lambda: run(steps.load, tensor))

    def fed(values: Array) -> Tensor:
        return run(steps.load, to_tensor(values, dtype).clone())

    named = {key.removeprefix(NAMED) for key in wanted if key.startswith(NAMED)}
    feeds = {name: functools.partial(fed, values) for name, values in case.feeds.items()}
    tap = (
        Tap(named, feeds, watch, ends_run=len(named) == len(wanted) and not watch) if named or feeds or watch else None
    )
    run = Run(case.settings, case.weights.parameters, lookup, by_step([*case.patches, *patches]), tap=tap)
    values: dict[str, Tensor] = {}
    with contextlib.suppress(Finished):
        inputs = {name: loaded(name, array) for name, array in case.inputs.items()}
        values = case.model.forward(
            case, run, inputs, wanted | {upstream[0]} if upstream else wanted, dtype, oracle=oracle
        )
    for key in wanted & values.keys() if watch else ():
        run.named(OUTPUT + key, values[key].clone)
    if tap:
        values |= {NAMED + name: value for name, value in tap.kept.items()}
    if upstream is not None:
        for key in wanted - values.keys() - leaves.keys():  # weights that the output does not depend on
            lookup(key.removeprefix(GRADIENT))
        total = (values[upstream[0]] * to_tensor(upstream[1], dtype)).sum()
        found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True) if total.requires_grad else ()
        for (key, leaf), gradient in zip(leaves.items(), found or [None] * len(leaves), strict=True):
            values[key] = torch.zeros_like(leaf) if gradient is None else gradient
    if missing := wanted - values.keys():
        raise ValueError(f"this run did not compute {min(missing)}")  # a fault has sent it another way
    return {
        output.name: output.select({key: values[key].detach().numpy() for key in output.keys})
        for output in case.outputs
    }
