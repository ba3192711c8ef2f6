"""`torch.finfo(x.dtype)` in a reference means the type of the user's code, not the float64 that it is run in."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .survey import Survey


class _Limits:
    def __init__(self, limits: torch.finfo, survey: Survey) -> None:
        self._limits, self._survey = limits, survey

    def __getattr__(self, name: str) -> Any:
        if name not in ("min", "max"):  # those only hide scores, in any type alike
            self._survey.reads_small_limits = True
        return getattr(self._limits, name)


@contextlib.contextmanager
def limits_of(dtype: torch.dtype, survey: Survey) -> Iterator[None]:
    """Within this, the calling thread gets the limits of `dtype` when it asks for those of float64."""
    original, thread = torch.finfo, threading.get_ident()

    def finfo(asked: torch.dtype | None = None) -> Any:
        asked = asked or torch.get_default_dtype()
        if asked is torch.float64 and threading.get_ident() == thread:
            return _Limits(original(dtype), survey)
        return original(asked)

    torch.finfo = finfo  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        torch.finfo = original  # type: ignore[misc]
