"""Calls a module under a `Lowering`, tells that which submodule is running, and leaves the module as it was found."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import steps
from . import rules
from .constants import default_type
from .marks import mark_of, marked, tensors_in
from .mode import Lowering
from .survey import Survey

# A module counts as an activation if it is this near to one: constants such as sqrt(2 / pi) are often cut to 8 digits.
ACTIVATION_TOLERANCE = 2e-8
VALUES_COMPARED = 4096


def layer_input_name(path: str) -> str:
    return f"{path} (input)"


@contextlib.contextmanager
def lowered(root: nn.Module | None, lowering: Lowering, survey: Survey) -> Iterator[dict[int, str]]:
    """Within this, `root` runs in eval mode through the lowering. Gives the layers' paths by their inputs' ids."""
    modules = dict(root.named_modules()) if root is not None else {}
    tracker = _Tracker(lowering, survey, _layers(modules))
    with _restored(list(modules.values())), torch.random.fork_rng(devices=[]), default_type(lowering.dtype):
        for path, module in modules.items():
            vars(module).update(training=False, forward=functools.partial(tracker.call, path, module, module.forward))
            if torch.is_grad_enabled():  # a custom autograd function takes its parameters past the mode
                for name, parameter in module._parameters.items():
                    module._parameters[name] = parameter if parameter is None else lowering.resolved(parameter)
        with lowering:
            yield tracker.layers_by_input


@contextlib.contextmanager
def _restored(modules: list[nn.Module]) -> Iterator[None]:
    """What a forward pass stores in a module, such as a cache or a hook, goes into copies of its tables."""
    before = [dict(vars(module)) for module in modules]
    try:
        for module, state in zip(modules, before, strict=True):
            vars(module).update({key: copy.copy(table) for key, table in state.items() if _is_table(key, table)})
        yield
    finally:
        for module, state in zip(modules, before, strict=True):
            vars(module).clear()
            vars(module).update(state)


def _is_table(key: str, value: Any) -> bool:
    # torch has a dozen tables for backward passes and for saving in each module, which no forward pass changes.
    return isinstance(value, dict | list | set) and "state_dict" not in key and "backward" not in key


def _layers(modules: dict[str, nn.Module]) -> set[str]:
    """The members of the outermost module lists."""
    layers: set[str] = set()
    for path, module in modules.items():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{layer}.") for layer in layers):
            layers.update(f"{path}.{name}".lstrip(".") for name, _ in module.named_children())
    return layers


class _Tracker:
    def __init__(self, lowering: Lowering, survey: Survey, layers: set[str]) -> None:
        self._lowering, self._survey, self._layers = lowering, survey, layers
        self.layers_by_input: dict[int, str] = {}
        self._inputs: list[Tensor] = []  # so that their ids stay theirs

    def call(self, path: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lowering = self._lowering
        x = next(tensors_in([*args[:1], kwargs]), None)
        lowering.paths.append(path)
        try:
            if path in self._layers and x is not None:
                fed = self._enter_layer(path, x)
                args = tuple(fed if value is x else value for value in args)
                kwargs = {key: fed if value is x else value for key, value in kwargs.items()}
            if path in self._survey.activations and x is not None and lowering.run.patches:
                with lowering.paused():
                    return self._written_activation(path, lowering.resolved(x))
            return self._leave(path, module, x, forward(*args, **kwargs))
        finally:
            lowering.paths.pop()
            if module._parameters or module._buffers:
                lowering.release_weights()

    def _enter_layer(self, path: str, x: Tensor) -> Tensor:
        lowering = self._lowering
        if lowering.survey and path not in lowering.survey.layers:
            lowering.survey.layers.append(path)
            self.layers_by_input.setdefault(id(x), path)
            self._inputs.append(x)
        with lowering.paused():
            if lowering.run.tap is None or not mark_of(x).is_data:
                return x
            return marked(lowering.run.named(layer_input_name(path), lambda: x), mark_of(x))

    def _written_activation(self, path: str, x: Tensor) -> Tensor:
        call, name = self._lowering.call(torch.clone, (x,), {}), self._survey.activations[path]
        return marked(self._lowering.run.named(f"{path} ({name})", lambda: rules.activate(call, x, name)), mark_of(x))

    def _leave(self, path: str, module: nn.Module, x: Tensor | None, y: Any) -> Any:
        lowering = self._lowering
        if not (mark_of(x).is_data and mark_of(y).is_data) or not (
            lowering.survey or steps.leave in lowering.run.patches
        ):
            return y
        assert x is not None
        with lowering.paused():
            if y.shape != x.shape:
                return y
            if lowering.survey:
                lowering.survey.shape_keepers.add(path)
                is_bare = not (module._parameters or module._buffers or module._modules)
                if is_bare and path not in lowering.survey.paths.get(steps.activate, ()):
                    self._recognise_activation(path, x, y)
            return marked(lowering.call(torch.clone, (), {}).run(steps.leave, y, x), mark_of(y))

    def _recognise_activation(self, path: str, x: Tensor, y: Tensor) -> None:
        if x is y or self._lowering.run.case_settings.precision == "float64":
            return
        x, y = (values.detach().flatten()[:VALUES_COMPARED] for values in (x, y))
        errors = {name: float((function(x) - y).norm()) for name, function in steps.ACTIVATIONS.items()}
        name = min(errors, key=lambda name: errors[name])
        if errors[name] < ACTIVATION_TOLERANCE * float((x - y).norm()):  # not an identity, as on positive values
            self._survey.activations[path] = name
            self._survey.note(steps.activate, path, activation=name)
