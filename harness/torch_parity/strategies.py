"""The sweep's shapes and values as Hypothesis strategies, for your own `@given` tests."""

from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from .sweeps.drawing import SEEDS
from .sweeps.example import Example, make_arrays
from .sweeps.kind_space import make_space

__all__ = ["Example", "examples", "shapes"]


def shapes(
    kind: str = "mha", *, vary: Mapping[str, Any] | Sequence[str] = (), **fixed: Any
) -> st.SearchStrategy[dict[str, Any]]:
    """Dimensions, features and a seed, as a sweep's `parity.toml` states them. The options are those of `sweep`."""
    space = make_space({"kind": kind, "gradients": False, **fixed}, vary, "argument")
    return st.builds(
        lambda choice, seed: space.settings(choice) | {"seed": seed}, space.choices(), st.integers(0, SEEDS - 1)
    )


def examples(
    kind: str = "mha", *, vary: Mapping[str, Any] | Sequence[str] = (), **fixed: Any
) -> st.SearchStrategy[Example]:
    """`shapes`, each with its weights, inputs and masks."""
    return shapes(kind, vary=vary, **fixed).map(lambda settings: Example(settings, make_arrays(settings)))
