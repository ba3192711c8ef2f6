"""`torch_parity.sweep`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..results.sweeps import SweepResult
from .kind_space import make_space
from .reference_space import make_reference_space
from .space import Space
from .subjects import Function, make_subject
from .sweep import run_sweep

Path = str | os.PathLike[str]


def space_for(fixed: Mapping[str, Any], vary: Mapping[str, Any] | Sequence[str], inputs: Any, source: str) -> Space:
    if "reference" in fixed or inputs is not None:
        return make_reference_space(fixed, vary, inputs, source)
    return make_space(fixed, vary, source)


def sweep(
    subject: Sequence[Path] | Path | Function,
    *,
    kind: str = "mha",
    examples: int = 100,
    seed: int | None = None,
    vary: Mapping[str, Any] | Sequence[str] = (),
    inputs: Any = None,
    gradients: bool = False,
    self_export: bool = False,
    persistent: bool = False,
    jobs: int = 1,
    timeout: float = 60,
    save: Path = "parity-failures",
    diagnose: bool = True,
    **fixed: Any,
) -> SweepResult:
    """Sweep shapes against a command, or a function of (arrays, settings), and raise `AssertionError` unless it passes.

    Further keywords fix a dimension, a feature or a setting. `vary` names features that should vary, or maps keys to
    the values that they may take: a list, a `range`, or None for all.

    With `reference=`, `inputs` gives each array's dimensions by name, or is a Hypothesis strategy for all the arrays.
    """
    __tracebackhide__ = True

    space = space_for({"kind": kind, "gradients": gradients, **fixed}, vary, inputs, "argument")
    result = run_sweep(
        make_subject(subject, timeout, self_export, persistent=persistent),
        space,
        examples=examples,
        seed=seed,
        save=os.fspath(save),
        diagnose=diagnose,
        jobs=jobs,
        rerun=lambda seed: f"sweep(..., seed={seed})",
    )
    if not result:
        raise AssertionError(f"\n{result}")
    return result
