"""A folder's arrays and settings, with a GGUF's weights in place of those of any source model."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..formats.gguf.model import GgufModel
from ..formats.stored import Stored
from ..naming.names import as_written
from ..settings.keys import BY_MATRIX
from ..settings.stated import Stated, Statement, override, state, stated_value
from .config_json import CONFIG, config_statements
from .conversion import check_conversion

SOURCE = "source model"  # the key of the `Source` among the statements
_NO_WEIGHTS = ("inv_freq",)  # in older checkpoints


class Source(NamedTuple):
    check: Callable[[], None]  # raises `BadConversion`
    arrays: list[Stored]  # the case's, with the source's weights; empty if it has only its config
    stated: Stated


def with_gguf(model: GgufModel, arrays: list[Stored], source: Stated, users: Stated) -> tuple[list[Stored], Stated]:
    """`source` is what a config.json states, and `users` what parity.toml does."""
    weights, rest = {}, []
    for stored in arrays:
        name = as_written(stored.origin, ())[-1]
        if name.startswith(("model.", "lm_head.", "layers.", "embed_tokens.", "norm.")):
            if not name.endswith(_NO_WEIGHTS):
                weights[name if name.startswith(("model.", "lm_head.")) else f"model.{name}"] = stored
        else:
            rest.append(stored)
    stated = own = config_statements(model.label, model.config)
    if source:  # it may tie a table that the file stores twice, in two types
        config = source[CONFIG].value
        stated = config_statements(
            config.path, config.values | {"tie_word_embeddings": model.config["tie_word_embeddings"]}
        )
    stated = override({**stated, **state(_arithmetic(model, users), model.label)}, users)
    if source or weights:
        check = functools.partial(check_conversion, model, own, source, weights)
        found = Source(check, [*weights.values(), *rest] if weights else [], override(source or own, users))
        stated = {**stated, SOURCE: Statement(found, model.label)}
    return [*(weight.stored for weight in model.weights.values()), *rest], stated


def _arithmetic(model: GgufModel, users: Stated) -> dict[str, str]:
    """llama.cpp's. Code that is stated to keep more digits keeps them in its sums too."""
    settings = {"precision": "float16"}
    if "accumulator" not in users and stated_value(users, "precision", "float16") == "float16":
        settings["value_accumulator"] = "float16"
    if any(weight.stored.int8_block for weight in model.weights.values()):
        settings["int8_inputs"] = BY_MATRIX
    return settings
