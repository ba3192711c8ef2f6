"""Gives each array of a case its canonical name, by `[names]` and the schemes."""

import fnmatch
import os
import re
from typing import NamedTuple

from ..errors import CaseError, nearest
from ..formats.stored import Origin
from .schemes import Name, recount, similar_names, translate, without_owners

GRADIENT = "grad."
_WEIGHT_WORDS = re.compile(
    r"weight|bias|kernel|gamma|beta|scale|norm|embed|proj|sink|slope|mask|(^|[._])[wb]([._0-9]|$)"
)
_DUMP_WORDS = re.compile(r"(norm|embed|proj)(?!.*(weight|bias|kernel|gamma|beta|scale))")
DUMP_ADVICE = 'If your code computed it along the way, name it "trace.{}" to have it matched, or add it to `ignore`.'

Renames = tuple[tuple[str, str], ...]  # (canonical, exported)


class KnownArray(NamedTuple):
    at: int  # the array's place in the case's list
    origin: Origin
    name: Name
    gradient: bool
    spelling: str  # the known name that the user wrote

    @property
    def is_output(self) -> bool:
        """`grad.y` is an input."""
        family = self.name.part.partition(".")[0]
        return self.gradient != (family in ("y", "logits", "lse", "attn_weights", "hidden_states", "attentions"))


class UnknownArray(NamedTuple):
    at: int
    origin: Origin
    spelling: str


def _normal(name: str) -> str:
    return name.lower().replace("/", ".")


def _as_written(origin: Origin) -> list[str]:
    """The file's stem with the key, then the key alone."""
    stem = os.path.splitext(os.path.basename(origin.file))[0]
    if not origin.key or (stem and origin.key == "arr_0"):  # what numpy.savez calls an array without a name
        return [stem]
    return [f"{stem}.{origin.key}", origin.key] if stem else [origin.key]


def _spellings(origin: Origin) -> list[str]:
    return [_normal(name) for name in _as_written(origin)]


def as_written(origin: Origin, renames: Renames) -> list[str]:
    """An array's names for a module, whose own names may have capitals."""
    names = [name.replace("/", ".") for name in _as_written(origin)]
    rules = [(ours.rstrip("."), _rule(ours, theirs)[1]) for ours, theirs in renames]
    return _rename(names, rules)[:1] or names


def _rename(spellings: list[str], rules: list[tuple[str, re.Pattern[str]]]) -> list[str]:
    """What `[names]` makes of an array. The rule that leaves the least of the name wins; a tie gives several names."""
    matches: list[tuple[int, str]] = []
    for spelling in spellings:
        for marker in ("", GRADIENT) if spelling.startswith(GRADIENT) else ("",):
            for canonical, pattern in rules:
                if match := pattern.fullmatch(spelling, len(marker)):
                    renamed = canonical.replace("{n}", match.groupdict().get("n", "")) + match["rest"]
                    matches.append((len(match["rest"]), marker + renamed.lstrip(".")))
        if matches:
            break
    return list(dict.fromkeys(name for left, name in matches if left == min(matches)[0]))


def _rule(canonical: str, exported: str) -> tuple[str, re.Pattern[str]]:
    pattern = re.escape(_normal(exported).rstrip(".")).replace(r"\{n\}", "(?P<n>[0-9]+)")
    return _normal(canonical).rstrip("."), re.compile(pattern + r"(?P<rest>\..*|)", re.IGNORECASE)


def is_ignored(origin: Origin, patterns: tuple[str, ...]) -> bool:
    """Patterns may name the array or its file."""
    if not patterns:
        return False
    forms = [*_spellings(origin), _normal(os.path.basename(origin.file))]
    return any(fnmatch.fnmatchcase(form, _normal(pattern)) for pattern in patterns for form in forms if form)


def place(origins: tuple[Origin, ...], renames: Renames) -> tuple[list[KnownArray], list[UnknownArray]]:
    rules = [_rule(*pair) for pair in renames]
    spellings = {at: _spellings(origin) for at, origin in enumerate(origins)}
    recounted = recount([name for names in spellings.values() for name in names])

    placed, unknown = [], []
    for at, names in spellings.items():
        for choices in [[name] for name in _rename(names, rules)] or [names]:
            for spelling in choices:
                bare = recounted.get(spelling, spelling).removeprefix(GRADIENT)
                if name := translate(bare) or ("/" in origins[at].key and translate(without_owners(bare))):
                    placed.append(KnownArray(at, origins[at], name, spelling.startswith(GRADIENT), spelling))
                    break
            else:
                unknown.append(UnknownArray(at, origins[at], choices[0]))
    schemes = {item.name.scheme for item in placed if not item.name.buffer}
    strays = [item for item in placed if item.name.buffer and item.name.scheme not in schemes]
    unknown += [UnknownArray(item.at, item.origin, item.spelling) for item in strays]
    return [item for item in placed if not item.name.buffer], unknown


def suggest(item: UnknownArray) -> str | None:
    """The known name that is nearest to an unknown one."""
    marker = GRADIENT if item.spelling.startswith(GRADIENT) else ""
    for spelling in dict.fromkeys([item.spelling, _spellings(item.origin)[-1]]):
        bare = spelling.removeprefix(GRADIENT)
        if match := nearest(bare, similar_names(bare), cutoff=0.75):
            return marker + match
    return None


def unknown_error(unknown: list[UnknownArray], placed: list[KnownArray]) -> CaseError:
    first = unknown[0]
    renamed = first.spelling not in _spellings(first.origin)
    said = f'[names] calls {first.origin} "{first.spelling}"' if renamed else f'{first.origin} is "{first.spelling}"'
    suggestion = f' Did you mean "{known}"?' if (known := suggest(first)) else ""
    if not known and not any(item.is_output for item in placed):
        suggestion = ' The case also has no output, "y".'
    others = f" {len(unknown) - 1} more arrays are unknown too; `parity init` lists them." if len(unknown) > 1 else ""
    return CaseError(
        f"{said}, which nothing uses.{suggestion} "
        f"Rename it, or map it under [names] in parity.toml. {skipping_advice(first.spelling)}{others}"
    )


def skipping_advice(spelling: str) -> str:
    """A weight that is ignored is left out of the reference, which then passes code that leaves it out too."""
    if _WEIGHT_WORDS.search(spelling):
        return "If it is a weight for which this kind has no place, the model is not supported." + (
            f" {DUMP_ADVICE.format(spelling)}" if _DUMP_WORDS.search(spelling) else ""
        )
    return DUMP_ADVICE.format(spelling)
