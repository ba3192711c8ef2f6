"""`torch_parity.sweep`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..results.sweeps import SweepResult
from .space import make_space
from .subjects import Function, make_subject
from .sweep import run_sweep

Path = str | os.PathLike[str]


def sweep(
    subject: Sequence[Path] | Path | Function,
    *,
    kind: str = "mha",
    examples: int = 100,
    seed: int | None = None,
    vary: Mapping[str, Any] | Sequence[str] = (),
    gradients: bool = False,
    self_export: bool = False,
    timeout: float = 60,
    save: Path = "parity-failures",
    diagnose: bool = True,
    **fixed: Any,
) -> SweepResult:
    """Sweep shapes against a command, or a function of (arrays, settings), and raise `AssertionError` unless it passes.

    Further keywords fix a dimension, a feature or a setting. `vary` names features that should vary, or maps keys to
    the values that they may take: a list, a `range`, or None for all.
    """
    __tracebackhide__ = True

    space = make_space({"kind": kind, "gradients": gradients, **fixed}, vary, "argument")
    result = run_sweep(
        make_subject(subject, timeout, self_export),
        space,
        examples=examples,
        seed=seed,
        save=os.fspath(save),
        diagnose=diagnose,
        rerun=lambda seed: f"sweep(..., seed={seed})",
    )
    if not result:
        raise AssertionError(f"\n{result}")
    return result
