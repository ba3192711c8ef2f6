"""Finds what `reference` names. A case folder can name only torch's layers, and what the user's own file offers."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

from ...errors import CaseError, did_you_mean
from ...settings.stated import REFERENCES, Stated

Reference = Callable[..., Any]  # a module's class, a module, or a function
_FUNCTIONAL_HOMES = ("torch.nn.functional", "torch._C._nn", "torch")


def find_reference(stated: Stated) -> tuple[str, Reference, bool]:
    """Its name, itself, and whether it is the user's own code."""
    given, source = stated["reference"]
    if not isinstance(given, str):
        return getattr(given, "__name__", type(given).__name__), given, True
    if given.startswith("torch."):
        known = _in_torch()
        if given not in known:
            raise CaseError(
                f'{source}: "{given}" is no class in torch.nn and no function in torch.nn.functional.'
                f"{did_you_mean(given, known)} Any other goes into a Python file; name that with --references."
            )
        return given, known[given], False
    if REFERENCES not in stated:
        raise CaseError(
            f'{source} names the reference "{given}", but no Python file offers it. Give the file with --references '
            f"FILE, or --parity-references FILE in pytest.{did_you_mean(f'torch.nn.{given}', _in_torch())}"
        )
    path = stated[REFERENCES].value
    known = _in_file(path, os.stat(path).st_mtime_ns)
    if given not in known:
        raise CaseError(f'{source}: {path} defines no module or function "{given}".{did_you_mean(given, known)}')
    return given, known[given], True


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


@functools.cache
def _in_torch() -> dict[str, Reference]:
    known: dict[str, Reference] = {
        f"torch.nn.{name}": value for name, value in vars(nn).items() if is_module_class(value)
    }
    for name, value in vars(functional).items():
        is_operator = callable(value) and getattr(value, "__module__", "") in _FUNCTIONAL_HOMES
        if is_operator and name[0].islower() and not name.startswith("has_") and not isinstance(value, type):
            known[f"torch.nn.functional.{name}"] = value
    return known


@functools.lru_cache(maxsize=8)
def _in_file(path: str, modified: int) -> dict[str, Reference]:
    """`modified` makes a file that has changed run again."""
    spec = importlib.util.spec_from_loader(
        "parity_references", importlib.machinery.SourceFileLoader("parity_references", path)
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = os.path.dirname(os.path.abspath(path))
    sys.path.insert(0, folder)  # as for a script, so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise CaseError(f"{path} cannot be loaded: it raised {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    return {name: value for name, value in vars(module).items() if not name.startswith("_") and _is_offered(value)}


def _is_offered(value: Any) -> bool:
    """Not what the file merely imports from Python, torch or NumPy, such as `os.system` or `torch.load`."""
    if is_module_class(value) or isinstance(value, nn.Module | functools.partial):
        return True
    if not callable(value) or isinstance(value, type):
        return False
    package = str(getattr(value, "__module__", None) or "builtins").partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "transformers")
    return not is_foreign or any(value is operator for operator in _in_torch().values())
