"""A case's arrays, sorted by their canonical names, while a model takes them one by one."""

import math
from collections.abc import Callable, Iterable, Mapping

from ..errors import CaseError, MissingArray
from ..formats.precision import Array
from ..formats.stored import Shape, Stored, as_floats, check_finite
from ..naming.names import GRADIENT
from ..naming.structure import Structure, missing_error, unused_error
from ..settings.keys import Settings
from ..settings.stated import Stated
from .outputs import Output
from .weights import arrange, unpacked_names

# The output of this name, if the model has it. The exported shape chooses between the forms that it may take.
FindOutput = Callable[[str, Shape], Output | None]
Upstream = tuple[str, Array]  # "y" or "logits", and its gradient


class Contents:
    def __init__(
        self, structure: Structure, arrays: list[Stored], settings: Settings, stated: Stated, *, every_output: bool
    ) -> None:
        """With `every_output`, the case also asks for the outputs that it does not hold, and need hold none."""
        for group in structure.parameters, structure.data, structure.gradients:
            for item in group.values():
                if 0 in (shape := arrays[item.at].shape):
                    raise CaseError(
                        f"{item.origin} is empty: its shape is {list(shape)}, so there is nothing to check."
                    )
        self.structure, self.settings, self.stated = structure, settings, stated
        self.parameters = arrange(structure, arrays, settings)
        self.data = {name: arrays[item.at] for name, item in structure.data.items()}  # what has not been taken yet
        self._gradients = {name: arrays[item.at] for name, item in structure.gradients.items()}
        self._every_output = every_output

    @property
    def has_gradients(self) -> bool:
        return bool(self.structure.gradients)

    def take(self, name: str) -> Stored:
        if name not in self.data:
            raise missing_error(name, self.structure.kind)
        return self.data.pop(name)

    def floats(self, stored: Stored) -> Array:
        """The values of an input, which must be finite."""
        values = as_floats(stored, self.settings.precision).read()
        check_finite(stored.origin, values)
        return values

    def weight_gradients(self) -> dict[str, Output]:
        """Those that the case could hold, by the canonical name of their parameter."""
        found = {}
        for name, parameter in self.parameters.items():
            found[name] = Output(
                name=GRADIENT + self.structure.parameters[name].spelling,
                role="weight gradient",
                keys=tuple(GRADIENT + part for part in unpacked_names(name)),
                shape=parameter.stored.shape,
                view=parameter.view,
                axes=("output feature", "input feature") if len(parameter.shape) == 2 else ("entry",),
            )
        return found

    def take_outputs(
        self, find: FindOutput, usual: Iterable[str], gradients: Mapping[str, Output]
    ) -> tuple[list[Output], Upstream | None]:
        """Takes all that is left. `usual` names the outputs that `every_output` adds, besides the gradients."""
        outputs = [output for name, stored in self.data.items() if (output := find(name, stored.shape))]
        precision = self.settings.precision
        outputs = [
            filled(output, self.data.pop(output.name), precision) for output in sorted(outputs, key=forward_order)
        ]
        upstream = self._take_upstream(find)
        for name, output in gradients.items():
            if stored := self._gradients.pop(name, None):
                outputs.append(filled(output._replace(name=self.structure.gradients[name].spelling), stored, precision))
        for left, group in (self.data, self.structure.data), (self._gradients, self.structure.gradients):
            if left:
                raise unused_error(group[next(iter(left))], self.structure.kind)
        if self._every_output:
            wanted = [*(find(name, ()) for name in usual), *gradients.values()]
            held = {output.keys for output in outputs}
            outputs += [output for output in wanted if output and output.keys not in held]
        check_complete(outputs, upstream is not None)
        return outputs, upstream

    def _take_upstream(self, find: FindOutput) -> Upstream | None:
        for name in "logits", "y":
            if name in self._gradients and (output := find(name, ())):
                stored = self._gradients.pop(name)
                if stored.shape != output.shape:
                    raise CaseError(
                        f"{stored.origin} has the shape {list(stored.shape)}, but {name} has {list(output.shape)}."
                    )
                return name, output.view(self.floats(stored))
        return None


def filled(output: Output, stored: Stored, precision: str) -> Output:
    """With the user's values, if they have the right shape."""
    stored = as_floats(stored, precision)
    fits = stored.shape == output.shape
    if output.role == "weight gradient" and _is_vector(output.shape) and _is_vector(stored.shape):
        fits = math.prod(stored.shape) == math.prod(output.shape)  # as [E], [E,1] or [1,E]
    return output._replace(stored=stored, values=output.view(stored.read().reshape(output.shape)) if fits else None)


def check_upstream(upstream: Upstream | None, undefined: Array) -> None:
    if upstream is not None and undefined.any() and (upstream[1] * undefined).any():
        raise CaseError(
            f"grad.{upstream[0]} is not zero for queries that see no key, so the gradients have no single right "
            "answer. Set it to zero in those rows."
        )


def _is_vector(shape: Shape) -> bool:
    return math.prod(shape) == max(shape, default=1)


def forward_order(output: Output) -> tuple[int, bool, bool]:
    """The final outputs first, and then a stack's by their depth, each layer's attention before its result."""
    if output.depth is not None:
        return 1 + output.depth, output.role == "tokens", False
    return 0, output.role != "tokens", output.name != "y"


def check_complete(outputs: list[Output], has_upstream: bool) -> None:
    if all(output.depth == 0 for output in outputs):
        raise MissingArray('The case has no output to check. Export what your code computed as "y".')
    has_gradients = any(output.is_gradient for output in outputs)
    if has_upstream and not has_gradients:
        raise CaseError(
            "The case has an upstream gradient, but no gradient to check. Export grad.NAME for an input or a weight."
        )
    if has_gradients and not has_upstream:
        raise CaseError(
            "The case has gradients, but not the upstream gradient that they came from. Export it as grad.y."
        )
