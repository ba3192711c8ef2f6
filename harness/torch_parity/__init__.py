"""Prove that attention and Transformer code matches PyTorch, with no tolerance to tune."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import assert_parity, check, check_all, reference_outputs, sweep
    from .errors import CaseError, Unsupported
    from .results.cases import Result, SweepResult

__all__ = [
    "CaseError",
    "Result",
    "SweepResult",
    "Unsupported",
    "assert_parity",
    "check",
    "check_all",
    "include_dir",
    "reference_outputs",
    "sweep",
]


def include_dir() -> str:
    """The folder that holds `parity.h`."""
    return os.path.join(os.path.dirname(__file__), "include")


def __getattr__(name: str) -> Any:
    # pytest imports this package in every run, so nothing is imported before it is used.
    if name in __all__:
        return getattr(importlib.import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
