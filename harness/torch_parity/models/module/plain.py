"""Makes a program of a torch module or function, and of the arrays that are its weights and inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import CaseError, MissingArray, blaming, did_you_mean
from ...formats.stored import Stored, from_memory
from ...naming.names import GRADIENT
from ...numerics.lowering.marks import Mark
from ...settings.stated import Stated, stated_value
from ..skip_init import SkipInit
from .building import in_float64
from .naming import by_name
from .program import Program, flattened
from .references import Reference, find_reference, is_module_class
from .signatures import parameters_of


def plain_program(arrays: list[Stored], stated: Stated) -> Program:
    name, reference, is_users = find_reference(stated)
    keywords = {key: _frozen(value) for key, value in stated_value(stated, "arguments", ())}
    is_built_here = is_module_class(reference)
    if is_built_here:
        reference, keywords = _built(name, reference, keywords, is_users), {}
    module = reference if isinstance(reference, nn.Module) else _owner(reference)
    if module is not None and any(isinstance(one, torch.jit.ScriptModule) for one in module.modules()):
        raise CaseError(
            f"{name} is TorchScript, whose operators cannot be followed. Give the module that it was made of."
        )
    state = {} if module is None else module.state_dict(keep_vars=True)
    state = {key: tensor for key, tensor in state.items() if isinstance(tensor, Tensor)}
    parameters = _parameters(reference.forward if reference is module else reference)
    left = by_name(arrays, stated, {*state, *(parameters or ()), "x", "y"})
    weights, marks, names, notes = _take_weights(name, state, left, must_be_exported=is_built_here)
    inputs = _take_inputs(name, parameters, keywords, left)
    first = "x" if parameters is None or "x" not in parameters else ""

    def call(tensors: dict[str, Tensor]) -> dict[str, Any]:
        named = dict(tensors)
        positional = [named.pop(first)] if first in named else []
        return flattened("", reference(*positional, **named, **keywords))

    return Program(name, "reference", module, call, weights, marks, inputs, left, names, is_users, notes=notes)


def _frozen(value: Any) -> Any:
    """TOML has lists where torch wants tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _built(name: str, kind: Reference, keywords: dict[str, Any], is_users: bool) -> Reference:
    # torch's own layers have no tables but their weights, so they need no memory.
    device = "cpu" if is_users else "meta"
    with (
        blaming(f"{name} cannot be built", "Its constructor's arguments go under [arguments]."),
        in_float64(device),
        SkipInit(),
    ):
        module: Reference = kind(**keywords)
    return module


def _owner(reference: Reference) -> nn.Module | None:
    """Of a method, such as `model.encode`."""
    owner = getattr(reference, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _parameters(function: Reference) -> dict[str, bool] | None:
    """Whether each is required. None for torch's built-in functions, which do not say."""
    try:
        found = parameters_of(function)
    except TypeError, ValueError:
        return None
    return {
        one.name: one.default is one.empty for one in found if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def _take_weights(
    name: str, state: dict[str, Tensor], left: dict[str, Stored], *, must_be_exported: bool
) -> tuple[dict[str, Stored], dict[int, Mark], dict[str, str], tuple[str, ...]]:
    """A module that the user has built brings its own weights, unless the case has them."""
    exported = {key: left.pop(key) for key in state if key in left}
    has_own = not must_be_exported and not any(isinstance(state[key], nn.Parameter) for key in exported)
    weights: dict[str, Stored] = {}
    marks: dict[int, Mark] = {}
    for key, stored in exported.items():
        tensor = state[key]
        if stored.shape != tuple(tensor.shape):
            raise CaseError(
                f"{stored.origin} has the shape {list(stored.shape)}, but {key} of {name} has {list(tensor.shape)}. "
                "Export it in torch's layout, and check [arguments]."
            )
        first = marks.setdefault(id(tensor), Mark(isinstance(tensor, nn.Parameter), key)).weight
        if first == key:
            weights[key] = stored
        elif not np.array_equal(stored.read(), weights[first].read()):
            raise CaseError(f"{key} and {first} are one tied weight in {name}, but the exported arrays differ.")
    notes = []
    for key, tensor in state.items():
        is_parameter = isinstance(tensor, nn.Parameter)
        if id(tensor) in marks or key.endswith("num_batches_tracked"):
            continue
        if has_own and is_parameter:
            (weights[key],) = from_memory({key: tensor})
            marks[id(tensor)] = Mark(True, key)
        elif is_parameter or tensor.is_meta or (must_be_exported and "running_" in key):
            raise MissingArray(f'The case has no "{key}", which {name} needs.{_found_instead(key, left)} Export it.')
        elif must_be_exported:
            notes.append(f"the buffer {key} was not exported, so it is as the constructor made it")
    names = {key: marks[id(tensor)].weight for key, tensor in state.items() if id(tensor) in marks}
    return weights, marks, names, tuple(notes)


def _found_instead(key: str, names: Collection[str]) -> str:
    return did_you_mean(key, names, "Is it")


def _take_inputs(
    name: str, parameters: dict[str, bool] | None, keywords: dict[str, Any], left: dict[str, Stored]
) -> dict[str, Stored]:
    if parameters is None:
        names = [key for key in left if key.partition(".")[0] != "y" and not key.startswith(GRADIENT)]
        return {key: left.pop(key) for key in sorted(names, key=lambda key: key not in ("x", "input"))}
    inputs = {}
    for place, (key, is_required) in enumerate(parameters.items()):
        if key in left and key in keywords:
            raise CaseError(f"{key} is both an array and one of [arguments]. Delete one.")
        if place == 0 and key not in left and "x" in left and "x" not in parameters:
            key = "x"
        if key in left:
            inputs[key] = left.pop(key)
        elif is_required and key not in keywords:
            raise MissingArray(
                f'The case has no "{key}", which {name} takes.{_found_instead(key, left)} Export it or, if it is no '
                "array, put it under [arguments]."
            )
    if not parameters and "x" in left:  # forward(*inputs)
        inputs["x"] = left.pop("x")
    return inputs
