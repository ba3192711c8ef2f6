"""The parameters of a user's function."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Its annotations are not evaluated: they may use names that only a type checker imports."""
    return list(inspect.signature(function, annotation_format=Format.STRING).parameters.values())
