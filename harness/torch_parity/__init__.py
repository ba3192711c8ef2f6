"""Prove that attention and Transformer code matches PyTorch, with no tolerance to tune."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import assert_parity, check, check_all, reference_outputs
    from .errors import CaseError, Unsupported
    from .results.cases import Result
    from .results.sweeps import SweepResult
    from .sweeps.api import sweep

_MODULES = {
    **dict.fromkeys(["assert_parity", "check", "check_all", "reference_outputs"], ".api"),
    **dict.fromkeys(["CaseError", "Unsupported"], ".errors"),
    "Result": ".results.cases",
    "SweepResult": ".results.sweeps",
    "sweep": ".sweeps.api",
}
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
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
