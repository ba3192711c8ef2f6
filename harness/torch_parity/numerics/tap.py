"""Reads and replaces the named values of one run, such as "layers.1.self_attn.w_v"."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from torch import Tensor

INSIDE_ATTENTION = "attention "  # begins the names of the values that a fused operator does not show

Watcher = Callable[[str, Tensor], None]


class Finished(BaseException):
    """Every wanted value is known. It is no `Exception`, so that a user's module cannot catch it by accident."""


class Tap:
    def __init__(
        self,
        wanted: Collection[str],
        feeds: Mapping[str, Callable[[], Tensor]],
        watch: Watcher | None,
        *,
        ends_run: bool,
    ) -> None:
        """The run goes on with `feeds` in place of its own values. It may end once all of `wanted` have come by."""
        self._ends_run = ends_run
        self.kept: dict[str, Tensor] = {}
        self._wanted, self._feeds, self._watch = wanted, feeds, watch
        self.looks_inside_attention = watch is not None or any(INSIDE_ATTENTION in name for name in [*wanted, *feeds])
        self._counts: Counter[str] = Counter()

    def wants(self, name: str) -> bool:
        return self._watch is not None or name in self._wanted

    def __call__(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        self._counts[name] += 1
        if self._counts[name] > 1:
            name = f"{name} #{self._counts[name]}"
        if name in self._feeds and name not in self._wanted:
            return self._feeds[name]()
        value = compute()
        if self._watch:
            self._watch(name, value)
        if name in self._wanted:
            self.kept[name] = value.clone()  # a user's module may write to it later
            if self._ends_run and len(self.kept) == len(self._wanted):
                raise Finished
        return self._feeds[name]() if name in self._feeds else value
