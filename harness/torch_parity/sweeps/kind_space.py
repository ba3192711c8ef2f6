"""Which shapes and features a sweep of one of our kinds may draw, and how often."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import CaseError, did_you_mean
from ..formats.precision import Array
from ..models.kinds import MODELS
from ..models.model import DIMENSIONS, Kind
from ..settings.keys import KEYS
from ..settings.stated import state
from .example import make_arrays
from .rare_shapes import LONGEST, WIDE_HEADS, rare_sizes
from .space import LARGEST_DIMENSION, Choice, Pick, Space, as_mapping, from_range, must_be_tested

SHAPE = ("batch", "query_len", "key_len", "num_heads", "head_dim")
# An example stays below these, with each size that the user chose counted as at most its usual value. Then 100 of them
# take a plain C++ program about a second.
MOST_OPERATIONS, MOST_WIDTH = 3e7, 200
RARE_OPERATIONS = 2e8  # a few long ones may take this many
_USUAL = {"query_len": 16, "key_len": 16, "num_heads": 2, "head_dim": 8, "dim_feedforward": 32}
_USUAL |= {"batch": 2, "num_layers": 2}
# Once the user's real sizes make an example this heavy, the other sizes stay small.
HEAVY_OPERATIONS, SMALL_SIZE = 1e9, 4
_NOT_FOR_SWEEPS = {
    "embed_dim": "It is num_heads times head_dim: set those.",
    "seed": "Use --seed.",
    "known_failure": "State it in the saved case.",
    "include": "A sweep makes its own arrays.",
    "raw": "Have the program write .npy files, or add [raw] to the parity.toml that it is given.",
    "names": "Have the program write canonical names, or add [names] to the parity.toml that it is given.",
}


@dataclass(frozen=True)
class KindSpace(Space):
    model: Kind

    @property
    def shape_keys(self) -> tuple[str, ...]:
        return SHAPE

    def is_size(self, key: str) -> bool:
        return key in DIMENSIONS

    def value_styles(self) -> list[str]:
        return (
            super().value_styles()
            if "values" in self.chosen
            else list(dict.fromkeys(["peaked", *super().value_styles()]))
        )

    def with_rare_sizes(self, number: int, choice: Choice, rng: np.random.Generator) -> Choice:
        """The sizes that the user gave stay among their values."""
        drawn = self.model.settings(self.settings(choice))
        sees_first_keys_only = (drawn.is_causal or drawn.has_window) and drawn.causal_align == "top_left"
        for sizes in rare_sizes(number, choice, rng, sees_first_keys_only=sees_first_keys_only):
            change = {key: size for key, size in sizes.items() if key in choice}
            change = {key: size for key, size in change.items() if key not in self.chosen or size in self.options[key]}
            rare = choice | change
            if self.allows(rare) and self._operations(rare) <= max(RARE_OPERATIONS, self._operations(choice)):
                return rare
        return choice

    def arrays(self, choice: Choice, settings: Mapping[str, Any]) -> dict[str, Array]:
        return make_arrays(settings)

    def settings(self, choice: Choice) -> dict[str, Any]:
        return {"kind": self.model.kind} | self.model.complete({**self.fixed, **choice})

    def allows(self, choice: Choice) -> bool:
        def possible(key: str) -> Iterable[Any]:
            return [choice[key]] if key in choice else self.options[key]

        if choice.get("head_dim", 0) % 2 and {**self.fixed, **choice}.get("rope_base"):
            return False
        if "num_kv_heads" in self.options and all(
            heads % count for heads in possible("num_heads") for count in possible("num_kv_heads")
        ):
            return False
        if "key_len" in self.options and self.model.needs_a_key_for_each_query({**self.fixed, **choice}):
            return bool(min(possible("query_len")) <= max(possible("key_len")))
        return True

    def draw(self, pick: Pick) -> Choice:
        choice: Choice = {}
        for key, options in self.options.items():
            if len(options) > 1:
                valid = {value for value in set(options) if self.allows(choice | {key: value})}
                if key in DIMENSIONS and key not in self.chosen:
                    valid = {value for value in valid if self._is_light(choice, key, value)} or {min(valid)}
                options = [value for value in options if value in valid]
            choice[key] = pick(options)
        return choice

    def _is_light(self, choice: Choice, key: str, value: int) -> bool:
        size = {name: options[0] for name, options in self.options.items()} | choice | {key: value}
        usual = size | {name: min(size[name], _USUAL[name]) for name in self.chosen & _USUAL.keys() & size.keys()}
        if usual["num_heads"] * usual["head_dim"] > MOST_WIDTH or self._operations(usual) > MOST_OPERATIONS:
            return False
        return value <= SMALL_SIZE or self._operations(size) <= HEAVY_OPERATIONS

    def _operations(self, size: Choice) -> int:
        queries, keys = size["query_len"], size["key_len" if "key_len" in size else "query_len"]
        width = size["num_heads"] * size["head_dim"]
        scores = size["num_heads"] * queries * keys * (size["head_dim"] + 30)
        linears = max(queries, keys) * width * (4 * width + 2 * size.get("dim_feedforward", 0))
        attentions = size.get("num_layers", 1) * self.model.attentions_per_layer
        return int(max(1, size["batch"]) * attentions * (scores + (linears if self.model.has_projections else 0)))


def make_space(fixed: Mapping[str, Any], vary: Mapping[str, Any] | Sequence[str], source: str) -> KindSpace:
    def valid(key: str, value: Any) -> Any:
        if key in DIMENSIONS and re.search(r",|\.\.", str(value)):
            raise CaseError(f"{source}: {key} can be fixed to one value only. For several, use --vary {key}={value}.")
        value = state({key: value}, source)[key].value
        if key in _NOT_FOR_SWEEPS:
            raise CaseError(f"{source}: a sweep cannot take {key}. {_NOT_FOR_SWEEPS[key]}")
        lowest = 0 if key == "batch" else 1
        if key in (*DIMENSIONS, "kdim", "vdim") and not lowest <= value <= LARGEST_DIMENSION:
            raise CaseError(f"{source}: {key} must be from {lowest} to {LARGEST_DIMENSION}, not {value}.")
        return value

    given = {key: valid(key, value) for key, value in fixed.items()}
    model = MODELS[given.pop("kind")]
    stated = model.sweep_defaults() | {"precision": "float32", "attn_mask": "none"}
    usual = model.sweep_options()
    options = dict(usual)

    wanted = as_mapping(vary)
    for key, values in wanted.items():
        if key in given or key in ("kind", "gradients", "ignore"):
            raise CaseError(f"{source}: {key} is fixed, so it cannot vary.")
        if values is None:
            values = usual.get(key) or (KEYS[key].sweep if key in KEYS else None) or None
        if values is None:
            advice = f" List them, as in {key}=A,B." if key in KEYS else did_you_mean(key, KEYS)
            raise CaseError(f"{source}: {key} has no values of its own to vary over.{advice}")
        if isinstance(values, str) or not isinstance(values, Iterable) or not values:
            raise CaseError(f"{source}: {key} needs a list or a range with at least one value, not {values!r}.")
        if isinstance(values, range):
            valid(key, values[-1])
            values = from_range(KEYS[key].sweep, values)
        found = [valid(key, value) for value in values]
        simplest = stated.get(key, "none")
        options[key] = sorted(found, key=lambda value: value if type(value) is int else value != simplest)
    options |= {key: [given.pop(key)] for key in (*DIMENSIONS, "kdim", "vdim", "values") if key in given}

    if (stated | given).get("rope_base") or "rope_base" in options:
        options["head_dim"] = [size for size in options["head_dim"] if size % 2 == 0]
        if not options["head_dim"]:
            raise CaseError(f"{source}: rotary positions need an even head_dim.")
    if given.get("self_attention") and "self_attention" in model.keys:
        if "key_len" in fixed or "key_len" in wanted:
            raise CaseError(f"{source}: in self-attention key_len equals query_len. Set or vary that.")
        del options["key_len"]
    chosen = frozenset([*fixed, *(key for key, values in wanted.items() if values is not None)])
    sizes = sorted((key for key in DIMENSIONS if key in options), key=lambda key: key not in chosen)
    order = [*(key for key in options if key not in DIMENSIONS), *sizes]
    ranges = {key: span for key, span in wanted.items() if isinstance(span, range) and key != "head_dim"}
    for key, longest in ("query_len", LONGEST), ("key_len", LONGEST), ("head_dim", max(WIDE_HEADS)):
        if key not in chosen:  # where rare examples go, and shrinking comes back from
            ranges[key] = range(1, longest + 1)
    varied = {key: must_be_tested(values, options[key]) for key, values in wanted.items() if key in model.keys}
    ordered = {key: options[key] for key in order if key in model.keys}
    space = KindSpace(model.kind, stated | given, ordered, ranges, chosen, varied, model)
    if not all(any(space.allows({key: value}) for value in values) for key, values in space.options.items()):
        raise CaseError(
            f"{source}: no shape fits. num_kv_heads must divide num_heads, "
            'and a window or causal_align = "bottom_right" needs at least as many keys as queries.'
        )
    return space
