"""Runs a case through its model, and backwards if it has gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats.precision import Array
from ..naming.names import GRADIENT
from ..numerics import steps
from ..numerics.run import Patch, Run, by_step
from .model import Case
from .tensors import Tensors, to_tensor


def exact(case: Case, tensors: Tensors) -> dict[str, Array]:
    """The outputs in float64, by torch's own module or function wherever it has one."""
    return _evaluate(case, tensors, (), torch.float64, oracle=bool(case.torch_oracle))


def by_equations(
    case: Case, tensors: Tensors, patches: Sequence[Patch] = (), dtype: torch.dtype = torch.float64
) -> dict[str, Array]:
    return _evaluate(case, tensors, patches, dtype, oracle=False)


def _evaluate(
    case: Case, tensors: Tensors, patches: Sequence[Patch], dtype: torch.dtype, *, oracle: bool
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
        if values.dtype.kind == "i":
            return torch.from_numpy(values)
        return run(steps.load, tracked(name, to_tensor(values, dtype)))

    run = Run(case.settings, case.weights.parameters, lookup, by_step(patches))
    inputs = {name: loaded(name, values) for name, values in case.inputs.items()}
    values = case.model.forward(case, run, inputs, wanted | {upstream[0]} if upstream else wanted, dtype, oracle=oracle)
    if upstream is not None:
        for key in wanted - values.keys() - leaves.keys():  # weights that the output does not depend on
            lookup(key.removeprefix(GRADIENT))
        total = (values[upstream[0]] * to_tensor(upstream[1], dtype)).sum()
        found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True) if total.requires_grad else ()
        for (key, leaf), gradient in zip(leaves.items(), found or [None] * len(leaves), strict=True):
            values[key] = torch.zeros_like(leaf) if gradient is None else gradient
    return {
        output.name: output.select({key: values[key].detach().numpy() for key in output.keys})
        for output in case.outputs
    }
