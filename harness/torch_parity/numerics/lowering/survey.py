"""What the first run of a module shows about it. The causes and the bounds on work come from this."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..masks import Mask
from ..run import Step

# Rough costs, in nanoseconds.
PER_CALL, PER_ELEMENT, PER_PRODUCT = 30e3, 1.5, 1 / 50


def site_of(path: str) -> str:
    """With both ends marked, so that one module's site is no part of another's."""
    return f"/{path}/"


@dataclass(eq=False)
class Survey:
    paths: dict[Step, list[str]] = field(default_factory=dict)  # the modules in which each step runs
    settings: dict[str, Counter[Any]] = field(default_factory=dict)  # the values that its operators have
    matrices: list[str] = field(default_factory=list)  # the parameters of its linear layers
    masks: list[Mask] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)  # the outermost members of module lists, as they are called
    activations: dict[str, str] = field(default_factory=dict)  # the modules that write one out, with its name
    shape_keepers: set[str] = field(default_factory=set)  # modules whose result has the shape of their input
    casts_to_float32: bool = False
    reads_small_limits: bool = False  # such as torch.finfo(x.dtype).eps
    work: float = 0

    def note(self, step: Step, path: str, **settings: Any) -> None:
        if path not in (paths := self.paths.setdefault(step, [])):
            paths.append(path)
        for key, value in settings.items():
            self.settings.setdefault(key, Counter())[value] += 1

    def usual(self, key: str, default: Any) -> Any:
        return self.settings[key].most_common(1)[0][0] if key in self.settings else default
