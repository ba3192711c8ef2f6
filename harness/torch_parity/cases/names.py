"""Gives each array of a case its canonical name, by `ignore`, `[names]` and the schemes."""

import fnmatch
import os
import re
from typing import NamedTuple

from ..errors import CaseError, nearest
from .schemes import Name, recount, similar_names, translate
from .stored import Origin

GRADIENT = "grad."
Renames = tuple[tuple[str, str], ...]  # (canonical, exported)


class Placed(NamedTuple):
    at: int  # the array's place in the case's list
    origin: Origin
    name: Name
    gradient: bool
    spelling: str  # the known name that the user wrote

    @property
    def is_output(self) -> bool:
        """`grad.y` is an input."""
        family = self.name.part.partition(".")[0]
        return self.gradient != (family in ("y", "logits", "attn_weights", "hidden_states", "attentions"))


class Unknown(NamedTuple):
    at: int
    origin: Origin
    spelling: str


def _normal(name: str) -> str:
    return name.lower().replace("/", ".")


def _spellings(origin: Origin) -> list[str]:
    """The file's stem with the key, then the key alone."""
    stem = os.path.basename(origin.file).rpartition(".")[0]
    if not origin.key or (stem and origin.key == "arr_0"):  # what numpy.savez calls an array without a name
        return [_normal(stem)]
    return [_normal(f"{stem}.{origin.key}"), _normal(origin.key)] if stem else [_normal(origin.key)]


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
    return _normal(canonical).rstrip("."), re.compile(pattern + r"(?P<rest>\..*|)")


def place(origins: tuple[Origin, ...], renames: Renames, ignore: tuple[str, ...]) -> tuple[list[Placed], list[Unknown]]:
    rules = [_rule(*pair) for pair in renames]
    spellings = {at: _spellings(origin) for at, origin in enumerate(origins)}
    for at, names in list(spellings.items()):
        forms = [*names, _normal(os.path.basename(origins[at].file))]
        if any(fnmatch.fnmatchcase(form, _normal(pattern)) for pattern in ignore for form in forms if form):
            del spellings[at]
    recounted = recount([name for names in spellings.values() for name in names])

    placed, unknown = [], []
    for at, names in spellings.items():
        for choices in [[name] for name in _rename(names, rules)] or [names]:
            for spelling in choices:
                if name := translate(recounted.get(spelling, spelling).removeprefix(GRADIENT)):
                    placed.append(Placed(at, origins[at], name, spelling.startswith(GRADIENT), spelling))
                    break
            else:
                unknown.append(Unknown(at, origins[at], choices[0]))
    schemes = {item.name.scheme for item in placed if not item.name.buffer}
    strays = [item for item in placed if item.name.buffer and item.name.scheme not in schemes]
    unknown += [Unknown(item.at, item.origin, item.spelling) for item in strays]
    return [item for item in placed if not item.name.buffer], unknown


def suggest(item: Unknown) -> str | None:
    """The known name that is nearest to an unknown one."""
    marker = GRADIENT if item.spelling.startswith(GRADIENT) else ""
    for spelling in dict.fromkeys([item.spelling, _spellings(item.origin)[-1]]):
        bare = spelling.removeprefix(GRADIENT)
        if match := nearest(bare, similar_names(bare), cutoff=0.75):
            return marker + match
    return None


def unknown_error(unknown: list[Unknown], placed: list[Placed]) -> CaseError:
    first = unknown[0]
    renamed = first.spelling not in _spellings(first.origin)
    said = f'[names] calls {first.origin} "{first.spelling}"' if renamed else f'{first.origin} is "{first.spelling}"'
    suggestion = f' Did you mean "{known}"?' if (known := suggest(first)) else ""
    if not known and not any(item.is_output for item in placed):
        suggestion = ' The case also has no output, "y".'
    others = f" {len(unknown) - 1} more arrays are unknown too; `parity init` lists them." if len(unknown) > 1 else ""
    return CaseError(
        f"{said}, which nothing uses.{suggestion} "
        f"Rename it, map it under [names] in parity.toml or, to skip it, add it to `ignore`.{others}"
    )
