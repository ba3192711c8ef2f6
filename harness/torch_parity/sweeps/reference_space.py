"""What a sweep against a module or a function may draw: arrays with named dimensions, or a strategy's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from ..errors import CaseError, did_you_mean
from ..formats.precision import Array
from ..formats.stored import from_memory
from ..models.build import build_case
from ..models.module.references import find_reference
from ..naming.names import GRADIENT
from ..settings.keys import KEYS
from ..settings.parsers import SIZE
from ..settings.stated import state, with_references
from ..tools.reference import exact_outputs
from .drawing import DRAWN_ARRAYS
from .example import Example, as_given
from .space import LARGEST_DIMENSION, Choice, Pick, Space, as_mapping, from_range, must_be_tested

MOST_ELEMENTS = 2**16  # of one array, unless the user's own sizes need more
# Of the first array. Small values show a wrong eps, and large ones an overflow.
SCALES = {"normal": 1.0, "small": 0.003, "large": 30.0}
_VALUES = ["normal"] * 5 + ["small"] * 2 + ["large"] * 2

Shapes = Mapping[str, tuple[str | int, ...]]


@dataclass(frozen=True)
class ReferenceSpace(Space):
    inputs: Shapes | st.SearchStrategy[Mapping[str, Any]]

    @property
    def shape_keys(self) -> tuple[str, ...]:
        return tuple(key for key in self.options if key != "values")

    def choices(self) -> st.SearchStrategy[Choice]:
        if isinstance(self.inputs, Mapping):
            return super().choices()
        return self.inputs.map(lambda arrays: {DRAWN_ARRAYS: arrays})

    def draw(self, pick: Pick) -> Choice:
        choice: Choice = {}
        for key, options in self.options.items():
            if key in self.shape_keys and key not in self.chosen:
                options = [size for size in options if self._is_light(choice | {key: size})] or options[:1]
            choice[key] = pick(options)
        return choice

    def _shapes(self, sizes: Choice) -> dict[str, tuple[int, ...]]:
        assert isinstance(self.inputs, Mapping)
        return {
            name: tuple(axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in axes)
            for name, axes in self.inputs.items()
        }

    def _is_light(self, sizes: Choice) -> bool:
        return max(map(math.prod, self._shapes(sizes).values())) <= MOST_ELEMENTS

    def settings(self, choice: Choice) -> dict[str, Any]:
        sizes = {key: choice[key] for key in self.shape_keys}

        def filled(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [filled(item) for item in value]
            return sizes.get(value, value) if isinstance(value, str) else value

        arguments = {key: filled(value) for key, value in self.fixed.get("arguments", {}).items()}
        values = {"values": choice["values"]} if "values" in choice else {}
        return {**self.fixed, **sizes, **values, "arguments": arguments, "dimensions": sizes}

    def arrays(self, choice: Choice, settings: Mapping[str, Any]) -> dict[str, Array]:
        rng = np.random.default_rng(settings["seed"])
        if DRAWN_ARRAYS in choice:
            if not isinstance(choice[DRAWN_ARRAYS], Mapping):
                raise CaseError("The strategy for `inputs` must give a dict of arrays by their names.")
            arrays = {stored.origin.key: stored.read() for stored in from_memory(choice[DRAWN_ARRAYS])}
        else:
            arrays = {name: _random(rng, name, shape) for name, shape in self._shapes(choice).items()}
            arrays[next(iter(arrays))] *= SCALES[choice["values"]]
        arrays = as_given(arrays, settings["precision"])
        if settings["gradients"]:
            stated = state(Example(dict(settings), {}).stated, "the sweep")
            outputs = exact_outputs(lambda: build_case(list(from_memory(arrays)), stated, every_output=True))
            name, values = next(iter(outputs.items()))
            arrays |= as_given({GRADIENT + name: rng.standard_normal(values.shape)}, settings["precision"])
        return arrays


def _random(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> Array:
    """Weights keep their input's size."""
    values = np.asarray(rng.standard_normal(shape))
    if not name.endswith("weight"):
        return values
    scaled: Array = values / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 1 + 0.3 * values
    return scaled


def parse_input(argument: str) -> tuple[str, tuple[str | int, ...]]:
    name, equals, axes = argument.partition("=")
    if not equals:
        raise CaseError(f'"{argument}" gives no dimensions. Write NAME=A,B, as in x=rows,width.')
    return name.strip(), _axes(axes)


def _axes(axes: Any) -> tuple[str | int, ...]:
    words = axes.replace(",", " ").split() if isinstance(axes, str) else list(axes)
    found = tuple(int(word) if str(word).isdecimal() else str(word) for word in words)
    if wrong := [axis for axis in found if axis == 0 or (isinstance(axis, str) and not axis.isidentifier())]:
        raise CaseError(f'"{wrong[0]}" is no dimension. Give a name, such as rows, or a whole number from 1.')
    return found


def make_reference_space(
    fixed: Mapping[str, Any], vary: Mapping[str, Any] | Sequence[str], inputs: Any, source: str
) -> ReferenceSpace:
    if "reference" not in fixed or not isinstance(inputs, Mapping | st.SearchStrategy) or inputs == {}:
        raise CaseError(
            f"{source}: a sweep against a module or a function needs both its name and its arrays' dimensions, as in "
            "--set reference=torch.nn.GELU --input x=rows,width. In Python, these are reference= and inputs=."
        )
    if isinstance(inputs, Mapping):
        inputs = {name: _axes(axes) for name, axes in inputs.items()}
    all_axes = [axis for axes in inputs.values() for axis in axes] if isinstance(inputs, Mapping) else []
    options: dict[str, Sequence[Any]] = {axis: KEYS["query_len"].sweep for axis in all_axes if isinstance(axis, str)}
    if taken := options.keys() & {"reference", "arguments", "dimensions", "precision", "seed", "values", "gradients"}:
        raise CaseError(f'{source}: "{min(taken)}" is a setting, so no dimension can have that name.')
    given = {key: value for key, value in fixed.items() if key not in (*options, "kind", "references")}
    stated = with_references(state(given, source), fixed.get("references"))
    name, reference, is_users = find_reference(stated)
    given = {key: given[key] if key == "arguments" else stated[key].value for key in given}
    wanted = {**as_mapping(vary), **{key: [value] for key, value in fixed.items() if key in options}}
    for key, values in wanted.items():
        if key not in options:
            raise CaseError(
                f"{source}: {key} is no dimension of the inputs, so it cannot vary.{did_you_mean(key, options)}"
            )
        if values is not None:
            options[key] = _sizes(
                key, from_range(options[key], values) if isinstance(values, range) else values, source
            )
    chosen = frozenset(key for key, values in wanted.items() if values is not None)
    options = {key: sorted(options[key]) for key in sorted(options, key=lambda key: key not in chosen)}
    if isinstance(inputs, Mapping):
        options["values"] = [given.pop("values")] if "values" in given else _VALUES
        if options["values"][0] not in SCALES:
            raise CaseError(f"{source}: for a reference, values must be one of {', '.join(SCALES)}.")
    ranges = {key: span for key, span in wanted.items() if isinstance(span, range)}
    varied = {key: must_be_tested(values, options[key]) for key, values in wanted.items()}
    settings = {"precision": "float32", **given, "reference": reference if is_users else name}
    return ReferenceSpace(name.rpartition(".")[2].strip("<>"), settings, options, ranges, chosen, varied, inputs)


def _sizes(key: str, values: Any, source: str) -> list[int]:
    try:
        sizes = [SIZE(value) for value in values]
    except ValueError, TypeError:
        sizes = []
    if not sizes or max(sizes) > LARGEST_DIMENSION:
        raise CaseError(f"{source}: {key} needs whole numbers from 1 to {LARGEST_DIMENSION}, not {values!r}.")
    return sizes
