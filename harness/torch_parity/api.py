"""The functions that Python programs call."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .checking import Options, check_arrays, check_folder, load_case, named_failures
from .errors import CaseError, Unsupported
from .folders.find import Folder, find_cases
from .formats.precision import Array
from .formats.stored import Stored, from_memory
from .models.build import build_case
from .naming.names import is_ignored
from .results.cases import Result, SweepResult
from .settings.keys import Stated, state, stated_value

if TYPE_CHECKING:
    from .sweeps.subjects import Function

__all__ = ["CaseError", "Result", "SweepResult", "Unsupported"]

Path = str | os.PathLike[str]
Source = Path | Mapping[str, Any]


def _stated(settings: Mapping[str, Any]) -> Stated:
    return state(settings, "argument")


def _in_memory(arrays: Mapping[str, Any], stated: Stated) -> list[Stored]:
    ignore = stated_value(stated, "ignore", ())
    return list(from_memory(arrays, lambda origin: not is_ignored(origin, ignore)))


def only_case(path: Path, stated: Stated) -> Folder:
    first, *others = find_cases([os.fspath(path)], stated)
    if others and not (first.path == os.fspath(path) and first.files):
        raise CaseError(f"{path} holds {len(others) + 1} cases. Name one of them, such as {first.path}.")
    return first


def check(source: Source, *, diagnose: bool = True, **settings: Any) -> Result:
    """Judge one case: a folder, or arrays by name. Settings are those of `parity.toml`, and override it.

    A case that cannot be judged gives a result with the status "error". A mistake in the call raises `CaseError`.
    """
    if isinstance(source, Mapping):
        stated = _stated(settings)
        return check_arrays(lambda: _in_memory(source, stated), stated, Options(diagnose))
    first, *others = find_cases([os.fspath(source)], _stated(settings))
    if others:
        raise CaseError(f"{source} holds {len(others) + 1} cases. Name one of them, or use check_all or assert_parity.")
    return check_folder(first, Options(diagnose))


def check_all(path: Path, *, diagnose: bool = True, **settings: Any) -> list[Result]:
    """Judge every case at or below a folder. The list is never empty: a folder without cases gives an error result."""
    return [check_folder(folder, Options(diagnose)) for folder in find_cases([os.fspath(path)], _stated(settings))]


def assert_parity(source: Source, *, diagnose: bool = True, **settings: Any) -> None:
    """Raise `AssertionError` unless the arrays, or every case at or below the folder, pass."""
    __tracebackhide__ = True
    if isinstance(source, Mapping):
        results = [check(source, diagnose=diagnose, **settings)]
    else:
        results = check_all(source, diagnose=diagnose, **settings)
    if wrong := [str(result) for result in results if not result]:
        raise AssertionError("\n".join(["", *wrong]))


def reference_outputs(source: Source, **settings: Any) -> dict[str, Array]:
    """torch's outputs for a case, in float64 and in the case's own layout. The case need hold no output.

    A query that sees no key has no single right answer, and gets NaN.
    """
    return compute_reference(source, _stated(settings))


def compute_reference(source: Source, stated: Stated) -> dict[str, Array]:
    with named_failures():
        if isinstance(source, Mapping):
            case = build_case(_in_memory(source, stated), stated, every_output=True)
        else:
            case = load_case(only_case(source, stated), every_output=True)
        from .models import evaluate as forward
        from .models import tensors
        from .verdict import host

        with host.isolated(case):
            exact = forward.exact(case, tensors.Tensors(case.weights))
    for output in case.outputs:
        if not output.is_gradient:
            exact[output.name] = np.where(output.spread(case.rows.undefined), np.nan, exact[output.name])
    return {output.name: output.as_exported(exact[output.name]) for output in case.outputs}


def sweep(
    subject: "Sequence[Path] | Path | Function",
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
    from .sweeps.space import make_space
    from .sweeps.subjects import make_subject
    from .sweeps.sweep import run_sweep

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
