"""`parity generate`: cases with their expected outputs and noise, for tests that run without Python."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import atomic
from ..errors import CaseError
from ..folders.contents import EXPECTED
from ..folders.find import Folder
from ..formats.precision import FORMATS, Array
from ..formats.stored import Stored, from_memory
from ..models.build import build_case, read_folder
from ..models.config_json import CONFIG
from ..models.model import Case
from ..naming.names import as_written, place
from ..naming.traces import split_traces
from ..numerics.host import named_failures
from ..progress import track
from ..settings.keys import KEYS
from ..settings.stated import TABLES, Stated, stated_value
from ..settings.toml_file import FILE_NAME, toml_text
from ..verdict.expectation import Expectation
from ..verdict.judge import INCONCLUSIVE_SHARE, LOST_ROW_SHARE, RMS_Z, uses_allclose
from ..verdict.scale import token_rms

_WHERE_ARRAYS_WERE = ("include", "ignore", "names", "raw")


class Source(NamedTuple):
    name: str
    arrays: list[Stored]
    stated: Stated


class Generated(NamedTuple):
    names: list[str]
    too_noisy: list[str]


def from_arrays(name: str, arrays: Mapping[str, Array], stated: Stated) -> Source:
    return Source(name, list(from_memory(arrays)), stated)


def from_folders(folders: list[Folder]) -> Iterator[Source]:
    root = os.path.commonpath([os.path.dirname(os.path.abspath(folder.path)) for folder in folders])
    for folder in folders:
        try:
            arrays, stated = read_folder(folder)
        except CaseError as error:
            raise CaseError(f"{folder.path}: {error}") from None
        if any(stored.origin.alias for stored in arrays):
            raise CaseError(f"{folder.path} has a GGUF, which cannot be written as plain arrays.")
        yield Source(os.path.relpath(os.path.abspath(folder.path), root), arrays, stated)


def generate(sources: Iterable[Source], out: str, count: int | None = None) -> Generated:
    """Up to `count` cases, in a new folder that appears whole or not at all."""
    if os.path.lexists(out) and not (os.path.isdir(out) and not os.listdir(out)):
        raise CaseError(f"{out} exists, and is never overwritten. Name a new folder, or delete it.")
    draft, generated = atomic.draft_path(os.path.realpath(out)), Generated([], [])
    try:
        os.makedirs(draft)
        written = (source for source in sources if _write(source, draft, generated))
        for _ in track(itertools.islice(written, count), "generating", count):
            pass
        if not generated.names:
            raise CaseError("Every case is too noisy to tell right from wrong. Use smaller values or a wider type.")
        os.rename(draft, os.path.realpath(out))
    except OSError as error:
        raise CaseError(f"{out} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return generated


def _write(source: Source, out: str, generated: Generated) -> bool:
    try:
        with named_failures():
            case = build_case(source.arrays, source.stated, every_output=True)
            if uses_allclose(case) or case.doubt:
                raise CaseError(case.doubt or "rtol and atol replace the noise, so there is none to write.")
            with case.isolated():
                expected = expected_arrays(case)
    except CaseError as error:
        raise CaseError(f"{source.name}: {error}") from None
    if expected is None:
        generated.too_noisy.append(source.name)
        return False
    folder = os.path.join(out, source.name)
    os.makedirs(folder, exist_ok=True)
    for name, array in (_given_arrays(source, case) | expected).items():
        if os.path.basename(name) != name:
            raise CaseError(f'{source.name}: "{name}" cannot be the name of a file.')
        np.save(os.path.join(folder, f"{name}.npy"), np.asarray(array, order="C"))
    texts = {FILE_NAME: toml_text(_settings(source.stated) | {"precision": case.settings.precision})}
    if CONFIG in source.stated:
        texts["config.json"] = json.dumps(source.stated[CONFIG].value.values, indent=2)
    for name, text in texts.items():
        with open(os.path.join(folder, name), "x", encoding="utf-8") as file:
            file.write(text)
    generated.names.append(source.name)
    return True


def _settings(stated: Stated) -> dict[str, Any]:
    settings = {key: one.value for key, one in stated.items() if key in KEYS and key not in _WHERE_ARRAYS_WERE}
    if CONFIG in stated:
        settings = {key: value for key, value in settings.items() if stated[key].source != stated[CONFIG].source}
    return {key: dict(value) if key in (*TABLES, "dimensions") else value for key, value in settings.items()}


def _given_arrays(source: Source, case: Case) -> dict[str, Array]:
    """The weights and inputs, each under a name that needs no [names]."""
    renames = stated_value(source.stated, "names", ())
    outputs = {output.stored.origin for output in case.outputs if output.stored}
    arrays = [stored for stored in split_traces(source.arrays, renames)[0] if stored.origin not in outputs]
    if case.model.survey:
        names = [as_written(stored.origin, renames) for stored in arrays]
        return {
            own[0 if own[0].startswith("grad.") else -1]: one.read() for own, one in zip(names, arrays, strict=True)
        }
    return {item.spelling: arrays[item.at].read() for item in place(tuple(one.origin for one in arrays), renames)[0]}


def expected_arrays(case: Case) -> dict[str, Array] | None:
    """None if the noise is so wide that a native test, which knows no "inconclusive", could pass anything.

    An infinite sigma marks an element that must only be finite, and an expected NaN one that may be anything.
    """
    expectation = Expectation(case)
    first, *_, last = expectation.levels()
    arrays = {}
    for output in case.outputs:
        exact = expectation.exact[output.name]
        sigma = np.maximum(first.sigma[output.name], last.sigma[output.name])  # a check passes by either
        compared = output.compared_in(exact.shape)
        if not np.isfinite(exact + sigma).all() or not compared.any():
            return None
        if output.holds_lowest:
            raise CaseError(
                f"{output.name} holds -inf or its type's lowest number, which a native test cannot compare."
            )
        sizes, noise = (output.unmasked(np.abs(values)) * compared for values in (exact, sigma))
        if not output.is_gradient and _is_too_noisy(case, sizes, noise):
            return None
        if output.rows:
            exact, sigma = np.where(output.rows.may_be_nan, np.nan, exact), np.where(compared, sigma, np.inf)
        arrays[f"{EXPECTED}{output.name}"] = output.as_exported(exact)
        arrays[f"{EXPECTED}{output.name}.sigma"] = output.as_exported(sigma)
    return arrays


def _is_too_noisy(case: Case, exact: Array, sigma: Array) -> bool:
    """Whether an error that passes could be one that a check calls inconclusive."""
    sizes, allowed = token_rms(exact), RMS_Z * token_rms(sigma)
    usual = max(float(np.sqrt(np.square(sizes).mean())), FORMATS[case.settings.precision].smallest_normal)
    overall = float(np.sqrt(np.square(allowed).mean()))
    return overall > INCONCLUSIVE_SHARE * usual or bool((allowed > LOST_ROW_SHARE * np.maximum(sizes, usual / 2)).any())
