"""What an entry in the list of causes is made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ...models.model import Case
from ...numerics import steps
from ...numerics.run import Patch, Step


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to have a fault."""

    what: str  # completes "Your output matches torch if ..."
    patches: tuple[Patch, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)  # under which it would be no fault
    audited_as: str | None = ""  # a name that does not depend on the shape; "" for `what`, None to leave it out
    fix: str = ""  # what to do, if that can be said more exactly than its cause does
    narrower: Callable[[], list[Variant]] | None = None  # the same fault in single modules of a reference

    def only_in(self, site: str, words: str) -> Variant:
        patches = tuple(patch._replace(sites=(*patch.sites, site)) for patch in self.patches)
        return Variant(f"{self.what}, in {words} only", patches, audited_as=None, fix=self.fix)

    def fixed_by(self, fix: str) -> Variant:
        return replace(self, fix=fix)

    def audited(self, name: str | None) -> Variant:
        return replace(self, audited_as=name)


class Fit(NamedTuple):
    """A fault with a number to find, between `low` and `high`, which are positive."""

    variant: Callable[[float], Variant]
    low: float
    high: float


class Need(NamedTuple):
    """Something that a case must have for a fault to show."""

    met: Callable[[Case], bool]
    reason: str  # when no case has it
    remedy: str


@dataclass(frozen=True, eq=False)
class Cause:
    id: str
    description: str  # completes "The implementation ..."
    fix: str
    variants: Callable[[Case], Iterable[Variant]]
    applies: Callable[[Case], bool] = lambda case: True  # to this kind of case, whatever its data
    needs: tuple[Need, ...] = ()
    part: Literal["attention", "norm", "layer"] = "attention"  # it may be in only one of these
    fits: Callable[[Case], Iterable[Fit]] = lambda case: ()
    empties_rows: bool = False  # it can leave a query without a key, which implementations treat in several ways
    subtle: bool = False  # its effect is often as small as rounding, so the test for subtle faults tries it first
    audited: Callable[[Case], bool] = lambda case: True  # whether an audit asks such cases to catch it
    changes_shapes: bool = False  # so that it may not fit a case at all. Any other cause that raises has a bug
    shares_places: bool = False  # each of its variants is `narrower` in the same modules, in the same order
    often_local: bool = False  # it is tried in single modules even if its effect in all of them points elsewhere
    mixes_queries: bool = False  # it does something else on a part of the queries, so it is tried on the whole case


def replacing(what: str, step: Step, function: Step) -> Variant:
    return wrapping(what, step, lambda _, *arguments: function(*arguments))


def wrapping(what: str, step: Step, wrap: Step) -> Variant:
    return Variant(what, (Patch(step, wrap),))


def setting(what: str, **settings: Any) -> Variant:
    return Variant(what, (Patch(steps.configure, lambda step, stated: step(stated)._replace(**settings)),), settings)


def both(what: str, *variants: Variant) -> Variant:
    return Variant(what, tuple(patch for variant in variants for patch in variant.patches))


def renaming(what: str, modules: Mapping[str, str]) -> Variant:
    """Each module takes the parameters of another."""

    def wrap(step: Step, lookup: Step, name: str) -> Any:
        return step(lookup, ".".join(modules.get(word, word) for word in name.split(".")))

    return wrapping(what, steps.parameter, wrap)


def dropping(what: str, endings: tuple[str, ...]) -> Variant:
    def wrap(step: Step, lookup: Step, name: str) -> Any:
        return None if name.endswith(endings) else step(lookup, name)

    return wrapping(what, steps.parameter, wrap)


def has_layers(case: Case) -> bool:
    return case.model.has_layers


def has_projections(case: Case) -> bool:
    return case.model.has_projections


def is_bare(case: Case) -> bool:
    """The attention operator alone."""
    return not case.model.has_projections


def splits_heads(case: Case) -> bool:
    return case.model.has_projections or "e" in case.settings.head_layout


def sublayers(case: Case) -> dict[str, str]:
    """{site: words}, in the order of the norms."""
    cross = {"cross_attn.": "cross-attention"} if "cross_attn" in case.masks else {}
    return {"self_attn.": "self-attention", **cross, "feed_forward.": "the feed-forward network"}


def by_sublayer(case: Case, variant: Variant) -> Iterator[Variant]:
    for site, words in sublayers(case).items():
        yield variant.only_in(site, words).audited("")
    yield variant


def norm_names(case: Case) -> list[str]:
    return [f"norm{number}" for number in range(1, len(sublayers(case)) + 1)]
