"""A `Model` is what one kind of case is compared with. A `Case` is a model with its arrays, in canonical form."""

import abc
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.precision import Array
from ..naming.structure import Stack
from ..naming.traces import Traces
from ..numerics.host import shielded
from ..numerics.lowering.survey import Survey
from ..numerics.masks import Mask
from ..numerics.run import Patch, Run
from ..settings.keys import KEYS, Settings
from ..settings.stated import Stated
from .contents import Contents, Upstream
from .outputs import Output, Rows
from .weights import Weights

# Up to about 5 ms a run, one thread is faster than waking the others.
SMALL_WORK = 5e6
# Every model has these.
ARITHMETIC_KEYS = frozenset({"precision", "accumulator", "function_error", "partial_outputs", "rtol", "atol"})
ARITHMETIC_KEYS |= {"value_accumulator", "int8_inputs", "int8_cache"}
# Every kind has these.
COMMON_KEYS = ARITHMETIC_KEYS | {"kind", "gradients", "values"}
# And every model that attends has these.
ATTENTION_KEYS = frozenset(
    {"batch", "query_len", "num_heads", "num_kv_heads", "head_dim", "scale"}
    | {"attn_mask", "mask_true", "is_causal", "causal_align", "sliding_window", "window_left", "window_right"}
    | {"softcap", "alibi_slopes", "sinks"}
)
# The sizes that a sweep varies unasked, in the order in which it draws them.
DIMENSIONS = (
    *("query_len", "key_len", "num_heads", "num_kv_heads", "head_dim", "batch"),
    *("num_layers", "dim_feedforward", "vocab_size"),
)
MOST_HEADS = 128  # that `parity init` tries
Guess = dict[str, Any]  # settings to try


class Dimensions(NamedTuple):
    batch: int  # 1 if unbatched
    queries: int
    keys: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    batched: bool


class Part(NamedTuple):
    """Where a piece of a stack, which is judged on its own, lies in the whole."""

    words: str = ""  # such as "layer 7"
    layer: int | None = None
    paths: tuple[str, ...] = ()  # the modules that it consists of, if it is a piece of a module


@dataclass(frozen=True)
class Case:
    model: Model
    settings: Settings
    stated: Stated  # where the settings that are not defaults come from
    dims: Dimensions
    weights: Weights
    inputs: Mapping[str, Array]  # the queries' side first
    masks: Mapping[str, Mask]  # "self_attn" and, as the model has them, "cross_attn" and "encoder"
    rows: Rows
    outputs: tuple[Output, ...]
    upstream: Upstream | None
    torch_oracle: str  # the part of torch that computes the exact outputs; empty if torch has no such thing
    # For sizes and features that the arrays show, and that are not in `dims`: the values that describe them.
    shown: Mapping[str, Collection[Any]] = field(default_factory=dict)
    stack: Stack = field(default_factory=Stack)  # its layers; a transformer's decoder
    encoder: Stack = field(default_factory=Stack)  # a transformer's
    positions: Array | None = None  # [B or 1, S]
    adds_positions: bool = False  # learned ones, to the input
    lost_samples: tuple[int, ...] = ()  # left out as a whole, only because one undefined row spread through them
    mask_true_applies: bool = True  # False with transformers' attention_mask, in which 1 always attends
    either_dense_order: bool = False  # neither names nor shapes say which layer of the feed-forward network is first
    part: Part = field(default_factory=Part)
    feeds: Mapping[str, Array] = field(default_factory=dict)  # the user's own values, in place of these named ones
    patches: tuple[Patch, ...] = ()  # in every run: choices that rounding leaves open, made as the user's code did
    share_of_work: float = 1  # of a whole run, if it ends early
    traces: Traces = field(default_factory=Traces)
    notes: tuple[str, ...] = ()
    doubt: str = ""  # why the reference cannot judge anything

    @property
    def layers(self) -> int:
        return len(self.stack.layers) + len(self.encoder.layers)

    @property
    def work(self) -> float:
        """A rough cost of one run, in nanoseconds. It bounds searches without a clock, so results can be repeated."""
        forward = self.model.survey.work if self.model.survey else self._work_of_equations()
        return forward * self.share_of_work * (3 if self.wants_gradients else 1)

    def _work_of_equations(self) -> float:
        dims = self.dims
        rows, keys = dims.batch * dims.queries, max(dims.queries, dims.keys) if self.layers else dims.keys
        calls, scores, copies = 150e3, rows * keys * dims.heads * (3 + dims.head_dim / 20), rows * dims.width * 10
        attentions = max(1, self.layers + (len(self.stack.layers) if "cross_attn" in self.masks else 0))
        parameters = self.weights.size * max(self.layers, 1) / self.weights.layers
        return attentions * (calls + scores + copies) + parameters * (0.2 + rows / 60)

    @property
    def is_small(self) -> bool:
        return self.work < SMALL_WORK

    @property
    def wants_gradients(self) -> bool:
        return any(output.is_gradient for output in self.outputs)

    def isolated(self) -> AbstractContextManager[None]:
        """From the host's settings. A small case runs on one thread, which is faster than waking the others."""
        return shielded(gradients=self.wants_gradients, one_thread=self.is_small)

    def with_outputs(self, outputs: Iterable[Output]) -> Case:
        return replace(self, outputs=tuple(outputs))


class Model(abc.ABC):
    """Code outside this package asks a model for a feature, and never for its kind."""

    kind: str
    title = ""  # what reports call it, if not by its kind
    survey: Survey | None = None  # of a module that is run as it is; the other models are written out as equations
    runs_together = True  # several noisy runs at once, along a new first axis
    keys: frozenset[str]  # those of parity.toml that apply to it; the others are ignored
    preset: Mapping[str, Any]  # its own defaults

    has_projections = False  # linear layers before and after attention
    has_layers = False  # norms, feed-forward networks and skip connections
    gated = False  # its feed-forward network multiplies two branches
    has_biases = False  # usually, so that an audit asks for them
    groups_heads = False  # usually, so that sweeps and audits ask for fewer key/value heads
    attentions_per_layer = 1

    def settings(self, values: Mapping[str, Any]) -> Settings:
        own = {key: value for key, value in values.items() if key in self.keys and key in Settings._field_defaults}
        return Settings(**{**self.preset, **own, "kind": self.kind})

    # Checking

    def gets_noise(self, name: str, values: Array) -> bool:
        """Of an input."""
        return values.dtype.kind != "i"

    @abc.abstractmethod
    def forward(
        self, case: Case, run: Run, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype, *, oracle: bool
    ) -> dict[str, Tensor]:
        """At least the `wanted` values: by `case.torch_oracle` if `oracle` is set, and otherwise by the equations."""

    def parts(self, case: Case) -> list[Case]:
        """The pieces of a case that can be judged one by one, in order."""
        return [case]

    def sizes(self, case: Case) -> dict[str, int]:
        """By the letters that reports use."""
        dims = case.dims
        sizes = {"B": dims.batch, "L": dims.queries, "S": dims.keys, "E": dims.width, "H": dims.heads}
        if not dims.batched:
            del sizes["B"]
        if len(case.inputs) == 1:
            del sizes["S"]
        if not self.has_projections:
            del sizes["E"]
            sizes["D"] = dims.head_dim
        return sizes | {"layers": case.layers} if case.layers > 1 else sizes

    # Explaining

    def narrowed(self, case: Case, output: Output) -> Case:
        """The piece of one of `parts` that computes this output."""
        return case

    def shortened(self, case: Case, first_wrong_query: int, count: int) -> Case | None:
        """A cheaper case whose outputs are a part of this one's, with `count` queries from that one on."""
        return None

    def sketch(self, case: Case, count: int) -> Case | None:
        """Its first tokens as a sequence of their own, for a case that cannot be shortened. Its outputs differ."""
        return None

    def map_name(self, case: Case) -> str:
        """The name under which a case may export its attention maps, if it may."""
        return ""


class Kind(Model):
    """A model that is written out as equations. It has canonical names for its arrays, and sweeps can draw them."""

    @abc.abstractmethod
    def read(self, contents: Contents) -> Case:
        """Takes every array, or says what is wrong with one."""

    @abc.abstractmethod
    def readings(self, stated: Stated) -> Iterator[list[Guess]]:
        """Settings without which the arrays may not be readable at all: sets of rivals, the likeliest set first."""

    # Sweeping

    @abc.abstractmethod
    def sweep_defaults(self) -> dict[str, Any]:
        """What every example states, unless the user sets or varies it."""

    def sweep_options(self) -> dict[str, Sequence[Any]]:
        """What varies unless the user fixes it, with its values."""
        options: dict[str, Sequence[Any]] = {key: sorted(KEYS[key].sweep) for key in DIMENSIONS if key in self.keys}
        if not self.groups_heads:
            del options["num_kv_heads"]
        return options

    @abc.abstractmethod
    def complete(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """An example's settings, with the sizes that follow from the others."""

    @abc.abstractmethod
    def needs_a_key_for_each_query(self, drawn: Mapping[str, Any]) -> bool:
        """Whether an example with these features would have no right answer if it had fewer keys than queries."""

    @abc.abstractmethod
    def draw(self, settings: Mapping[str, Any]) -> dict[str, Array]:
        """An example's arrays, with values that make bugs show and never make correct code fail."""
