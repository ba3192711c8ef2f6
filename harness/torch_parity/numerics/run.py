"""One run of the equations, with some of their steps wrapped."""

import functools
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..settings.keys import Settings
from . import steps
from .tap import Tap

Step = Callable[..., Any]


class Patch(NamedTuple):
    """`wrap(step, *arguments)` is called in place of `step(*arguments)`, at sites that contain all of `sites`."""

    step: Step
    wrap: Step
    sites: tuple[str, ...] = ()


class Run(NamedTuple):
    case_settings: Settings
    names: Container[str]  # of the parameters
    lookup: Callable[[str], Tensor | None]
    patches: dict[Step, list[Patch]]  # later ones wrap earlier ones
    site: str = ""  # such as "layers.3.self_attn."
    tap: Tap | None = None

    def __call__[*Arguments, T](self, step: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        wrapped: Callable[..., T] = step
        for patch in self.patches.get(step, ()):
            if not patch.sites or all(site in self.site for site in patch.sites):
                wrapped = functools.partial(patch.wrap, wrapped)
        return wrapped(*arguments)

    def at(self, name: str) -> Run:
        return Run(self.case_settings, self.names, self.lookup, self.patches, self.site + name, self.tap)

    def at_root(self) -> Run:
        return self._replace(site="")

    def named(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A value that a user might have dumped. The tap may record it, or give another in its place."""
        return compute() if self.tap is None else self.tap(self.site + name, compute)

    def offer(self, name: str, compute: Callable[[], Tensor]) -> None:
        """Another form of some named values, which only a user's code may have."""
        if self.tap is not None and self.tap.wants(self.site + name):
            self.tap(self.site + name, compute)

    @property
    def is_watched(self) -> bool:
        return self.tap is not None and self.tap.looks_inside_attention

    @property
    def settings(self) -> Settings:
        return self(steps.configure, self.case_settings)

    def weight(self, name: str) -> Tensor | None:
        return self(steps.parameter, self.lookup, self.site + name)

    def has(self, name: str) -> bool:
        return self.site + name in self.names

    def required(self, name: str) -> Tensor:
        weight = self.weight(name)
        assert weight is not None, "a case is not built without its weights"
        return weight


def by_step(patches: Iterable[Patch]) -> dict[Step, list[Patch]]:
    grouped: dict[Step, list[Patch]] = {}
    for patch in patches:
        grouped.setdefault(patch.step, []).append(patch)
    return grouped
