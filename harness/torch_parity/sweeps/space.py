"""What a sweep may draw."""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from ..errors import CaseError
from ..formats.precision import Array

Choice = dict[str, Any]  # one value for each key of `Space.options`
Pick = Callable[[Sequence[Any]], Any]

LARGEST_DIMENSION = 2**16


class Draw(NamedTuple):
    """All that is needed to make an example again."""

    choice: Choice
    seed: int  # of its values


@dataclass(frozen=True)
class Space(abc.ABC):
    name: str  # a kind, or a reference
    fixed: Mapping[str, Any]
    options: Mapping[str, Sequence[Any]]  # the simplest first; in the order of drawing
    ranges: Mapping[str, range]  # of keys whose options are only a selection
    chosen: frozenset[str]  # the keys whose values the user gave: none of those is held back
    varied: Mapping[str, Sequence[Any]]  # what the user asked to vary: the values that must each be tested, if any

    @property
    @abc.abstractmethod
    def shape_keys(self) -> tuple[str, ...]:
        """The sizes that describe an example."""

    @abc.abstractmethod
    def settings(self, choice: Choice) -> dict[str, Any]:
        """Everything that the example's `parity.toml` states, but its seed."""

    @abc.abstractmethod
    def arrays(self, choice: Choice, settings: Mapping[str, Any]) -> dict[str, Array]:
        """Its weights and inputs."""

    @abc.abstractmethod
    def draw(self, pick: Pick) -> Choice: ...

    def described_keys(self, *, self_export: bool) -> list[str]:
        """The sizes, the features that vary, and last the sort of values, unless the subject makes its own."""
        features = [key for key in self.options if key != "values"]
        values = ["values"] if "values" in self.options and not self_export else []
        return list(dict.fromkeys([*self.shape_keys, *features, *values]))

    def is_size(self, key: str) -> bool:
        return key in self.shape_keys

    def value_styles(self) -> list[str]:
        """The sorts of values that a shape is tried with, the most telling first."""
        return list(dict.fromkeys(self.options.get("values", ())))

    def with_rare_sizes(self, number: int, choice: Choice, rng: np.random.Generator) -> Choice:
        """The example with this number, as it is run."""
        return choice

    def allows(self, choice: Choice) -> bool:
        """Whether the keys that are not chosen yet can still make it a valid model."""
        return True

    def choices(self) -> st.SearchStrategy[Choice]:
        @st.composite
        def strategy(draw: st.DrawFn) -> Choice:
            # By halving, since Hypothesis favours the lowest integers, and mixes in constants from whichever modules
            # are loaded, after which a seed would not repeat a run. It still shrinks towards the first option.
            def pick(options: Sequence[Any]) -> Any:
                while options[0] != options[-1]:
                    half = len(options) // 2
                    options = options[half:] if draw(st.booleans()) else options[:half]
                return options[0]

            return self.draw(pick)

        return strategy()


def parse_vary(argument: str) -> tuple[str, Sequence[Any] | None]:
    """KEY, KEY=A,B,C or KEY=A..B."""
    key, equals, text = (part.strip() for part in argument.partition("="))
    low, dots, high = re.sub(r"^(\d+)-(\d+)$", r"\1..\2", text).partition("..")
    if not dots:
        return key, [item.strip().strip("\"'") for item in text.split(",")] if equals else None
    if not (low.strip().isdecimal() and high.strip().isdecimal()):
        raise CaseError(f'"{argument}" is no range. Write two whole numbers, as in key_len=1..64.')
    return key, range(int(low), int(high) + 1)


def from_range(usual: Sequence[int], span: range) -> list[int]:
    """The usual values that lie in it, its ends, powers of two and their neighbours, and an even spread."""
    if not span:
        raise CaseError(f"The range {span.start}..{span.stop - 1} is empty. Write its smaller end first.")
    edges = [2**power + step for power in range(7, 17) for step in (-1, 0, 1)]
    spread = span[:: max(1, len(span) // 64) | 1]
    return [value for value in (*usual, *edges * 4, *spread, span[0], span[-1]) if value in span]


def must_be_tested(values: Any, options: Sequence[Any]) -> list[Any]:
    """Of a key that is asked to vary over `values`. Of a range of numbers, no single one is."""
    is_span = isinstance(values, range) or (values is None and type(options[0]) is int)
    return [] if is_span else list(dict.fromkeys(options))


def as_mapping(vary: Mapping[str, Any] | Sequence[str]) -> Mapping[str, Any]:
    return vary if isinstance(vary, Mapping) else dict.fromkeys([vary] if isinstance(vary, str) else vary)
