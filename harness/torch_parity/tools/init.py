"""`parity init`: writes a commented `parity.toml` with what a case's arrays reveal."""

import json
import os
import re
from collections.abc import Collection

from .. import atomic
from ..errors import CaseError
from ..folders.find import Folder
from ..models.build import needs_transformers, read_folder
from ..naming.names import UnknownArray, place, suggest
from ..naming.traces import split_traces
from ..numerics.host import named_failures
from ..settings.stated import stated_value
from ..settings.toml_file import FILE_NAME, toml_line
from .conventions import Conventions

CONFIRM = """\
# Proposed by `parity init`. These values were inferred from your output, so they describe what your code does,
# which need not be what you intended. Confirm each one: a bug that is written down here will pass."""
# More often a bug than a convention, or a wider tolerance: the user must switch these on.
_DOUBTFUL = {"scale", "scale_by_layer", "add_zero_attn", "position_offset", "sliding_window"}
_DOUBTFUL |= {"precision", "accumulator", "function_error", "int8_inputs", "int8_cache"}
_LEAVES = ("weight", "bias", "kernel", "gamma", "beta", "scale")
_SHORT_LEAVES = {"w": "weight", "b": "bias"}  # as in qkvw and qkvb
_ATTENTION_WORDS = {
    "w_qkv": r"qkv|in_?proj",
    "w_q": r"(^|[._])w?_?q(uery|_lin)?([._]|$)",
    "w_k": r"(^|[._])w?_?k(ey|_lin)?([._]|$)",
    "w_v": r"(^|[._])w?_?v(alue|_lin)?([._]|$)",
}
_LAYER_WORDS = {
    "norm3": r"(norm|ln)_?3",
    "norm2": r"(norm|ln)_?2|(ffn?|mlp|post|final_layer).*(norm|ln)",
    "norm1": r"norm|(^|[._])ln",
    "linear1": r"(fc|lin|linear|w|ff|dense)_?1|(^|[._])(up|wi)([._]|$)",
    "linear2": r"(fc|lin|linear|w|ff|dense)_?2|(^|[._])down([._]|$)|(ffn?|mlp).*(wo|out|proj)",
}
_MERGE_WORDS = r"(^|[._])w?_?o(ut|utput)?([._]|$)|proj"


def write_proposal(folder: Folder) -> str:
    """Returns what to tell the user."""
    path = os.path.join(folder.path, FILE_NAME)
    if os.path.lexists(path):
        raise CaseError(f"{path} exists, and is never overwritten. Move it away first, or run `parity check -v`.")
    with named_failures():
        arrays, stated = read_folder(folder)
        arrays, _ = split_traces(arrays, stated_value(stated, "names", ()))
        if "reference" in stated or needs_transformers(arrays, stated):
            raise CaseError(
                f"{folder.path} is run by its own module, so it has no settings to find. Run `parity check`."
            )
        origins = tuple(stored.origin for stored in arrays)
        _, unknown = place(origins, stated_value(stated, "names", ()))
        given = {key: one.value for key, one in stated.items() if one.source == "--set"}
        names, dumps = given.pop("names", ()), given.pop("raw", ())
        lines = [toml_line(key, value) for key, value in given.items()]
        if unknown:
            lines += ["# num_heads = ?", "", *_names_table(unknown)]
        else:
            lines += _settings(Conventions(arrays, stated), given)
        if names:
            if not unknown:  # or the table has begun already
                lines.append("[names]")
            lines += [toml_line(json.dumps(ours), theirs) for ours, theirs in names]
        if dumps:
            lines.append("[raw]")
            lines += [
                f'{json.dumps(name)} = {{ shape = {list(shape)}, type = "{type_}" }}' for name, (shape, type_) in dumps
            ]
    text = "\n".join([CONFIRM, "", *lines, ""])
    with atomic.writing(path) as file:
        file.write(text.encode())
    return f"{text}\nWrote {path}. Confirm that it says what you intended, then run `parity check`."


def _settings(conventions: Conventions, given: Collection[str]) -> list[str]:
    starts = conventions.starts()
    guess = next((found for start in starts if (found := conventions.improve(start)) is not None), None)
    kind = conventions.case(starts[0]).settings.kind
    lines = [f'# kind = "{kind}" is inferred from the names.']
    if guess is None:
        lines.append("# No settings were found under which your output matches torch.")
        lines.append(
            "# State those that you intend, such as num_heads and is_causal. `parity check` then seeks the bug."
        )
        return lines + [f"# {toml_line(key, value)}  # a guess: it comes nearest" for key, value in starts[0].items()]
    lines.append(
        "# Your output matches torch with these settings:" if guess else "# Your output matches torch as it is."
    )
    for key, value in guess.items():
        if key in given:
            lines.append(f"# {toml_line(key, value)}  # but you have stated otherwise, so look for a bug")
        elif key == "num_heads" and len(counts := conventions.matching_head_counts(guess)) > 1:
            lines.append(f"# num_heads = ?  # this case cannot tell: each of {counts} matches")
        elif key in _DOUBTFUL:
            lines.append(
                f"# {toml_line(key, value)}  # needed too, but this is often a bug: uncomment it only if intended"
            )
        else:
            lines.append(toml_line(key, value))
    return lines


def _names_table(unknown: list[UnknownArray]) -> list[str]:
    """One line for each module, with {n} for its layer."""
    in_layer = any(re.search(words, item.spelling) for item in unknown for words in _LAYER_WORDS.values())
    entries: dict[str, str | None] = {}
    for item in unknown:
        exported = re.sub(r"(?<![^.])[0-9]+(?=\.)", "{n}", item.spelling.removeprefix("grad."), count=1)
        module, _, leaf = exported.rpartition(".")
        if leaf in _LEAVES and (ours := _guess_module(module, in_layer)):
            entries[module] = ours
        elif not module and leaf[-1:] in _SHORT_LEAVES and (ours := _guess_module(leaf[:-1], in_layer)):
            entries[leaf] = f"{ours}.{_SHORT_LEAVES[leaf[-1]]}"
        else:
            entries.setdefault(exported, None if "{n}" in exported else suggest(item))
    lines = [
        "# These arrays could not be placed. Correct and uncomment each suggestion. Every weight needs a place;",
        "# only a debug dump may go under `ignore`, above [names].",
        "# To have the other settings inferred, move this file to the folder above and run init again.",
        "[names]",
    ]
    return lines + [f"# {toml_line(json.dumps(ours or '?'), exported)}" for exported, ours in entries.items()]


def _guess_module(module: str, in_layer: bool) -> str | None:
    layer = "layers.{n}." if "{n}" in module else ""
    owner = ""
    if in_layer:
        owner = "cross_attn." if "cross" in module else "self_attn."
    candidates = [(owner + ours, words) for ours, words in _ATTENTION_WORDS.items()]
    candidates += [*_LAYER_WORDS.items(), (owner + "w_o", _MERGE_WORDS)]
    return next((layer + ours for ours, words in candidates if re.search(words, module)), None)
