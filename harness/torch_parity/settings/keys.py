"""The settings of a case: their names, their valid values and their defaults."""

import math
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import CaseError, did_you_mean
from ..formats.precision import FORMATS
from ..formats.raw import parse_table

KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder", "decoder", "transformer", "gpt2", "llama")
LANGUAGE_MODELS = ("gpt2", "llama")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "gelu_quick", "silu")
MASK_STYLES = ("none", "bool", "additive")
VALUE_STYLES = ("normal", "small", "large")


class Settings(NamedTuple):
    """What describes the model and the verdict."""

    kind: str = ""
    num_heads: int = 0
    batch_first: bool = True
    norm_first: bool = False
    norm_type: str = "layer"
    layer_norm_eps: float = 1e-5
    activation: str = "relu"
    is_causal: bool = False
    causal_align: str = "top_left"
    sliding_window: int = 0
    scale: float | None = None
    scale_by_layer: bool = False
    add_zero_attn: bool = False
    position_offset: int = 0
    rope_base: float = 0.0
    rope_pairing: str = "halves"
    rope_scaling: str = "none"
    rope_factor: float = 1.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_length: int = 8192
    tie_word_embeddings: bool | None = None
    weight_layout: str | None = None
    mask_true: str | None = None
    precision: str = ""
    accumulator: str = "float32"
    function_error: float = 0.0  # 0 stands for a few roundings
    partial_outputs: bool = False
    rtol: float | None = None
    atol: float | None = None


KIND_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"norm_first": True, "is_causal": True, "activation": "gelu_tanh"},
    "llama": {
        "norm_first": True,
        "is_causal": True,
        "activation": "silu",
        "norm_type": "rms",
        "layer_norm_eps": 1e-6,
        "rope_base": 10000.0,
    },
}


class Statement(NamedTuple):
    value: Any
    source: str


Stated = Mapping[str, Statement]


def _flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def _number(kind: type, lowest: float, wanted: str, highest: float = math.inf) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (math.isfinite(number) and lowest <= number <= highest and kind(number) == number):
            raise ValueError(wanted)
        return kind(number)

    return parse


def _choice(*options: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in options:
            raise ValueError("one of " + ", ".join(f'"{option}"' for option in options))
        return word

    return parse


def _texts(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("a list of strings")
    return tuple(map(os.fspath, items))


def _names(table: Any, prefix: str = "") -> tuple[tuple[str, str], ...]:
    """(canonical, exported) pairs. Dotted keys without quotes arrive as nested tables."""
    if not isinstance(table, Mapping):
        raise ValueError('a table of canonical = "exported" lines')
    pairs: list[tuple[str, str]] = []
    for key, value in table.items():
        if not prefix and key in PARSERS and key not in ("attn_mask", "key_padding_mask"):
            raise CaseError(
                f'the setting "{key}" stands below [names], so it is read as a name. Move it above [names].'
            )
        if isinstance(value, Mapping):
            pairs += _names(value, f"{prefix}{key}.")
        elif not isinstance(value, str) or not value:
            raise CaseError(f'"{prefix}{key}" under [names] must be the name of an array in quotes, not {value!r}.')
        elif value.count("{n}") > 1 or ("{n}" in f"{prefix}{key}" and "{n}" not in value):
            raise CaseError(f'"{prefix}{key}" under [names] needs {{n}} once in its exported name, "{value}".')
        else:
            pairs.append((f"{prefix}{key}", value))
    return tuple(pairs)


_COUNT = _number(int, 0, "a whole number, 0 or more")
_SIZE = _number(int, 1, "a whole number, 1 or more")
_AMOUNT = _number(float, 0, "a number, 0 or more")
_FACTOR = _number(float, 1e-30, "a number above 0")

PARSERS: dict[str, Callable[[Any], Any]] = {
    "kind": _choice(*KINDS),
    "num_heads": _SIZE,
    "batch_first": _flag,
    "norm_first": _flag,
    "norm_type": _choice("layer", "rms"),
    "layer_norm_eps": _AMOUNT,
    "activation": _choice(*ACTIVATIONS),
    "is_causal": _flag,
    "causal_align": _choice("top_left", "bottom_right"),
    "sliding_window": _COUNT,
    "scale": _number(float, -math.inf, "a number"),
    "scale_by_layer": _flag,
    "add_zero_attn": _flag,
    "position_offset": _COUNT,
    "rope_base": _AMOUNT,
    "rope_pairing": _choice("halves", "neighbours"),
    "rope_scaling": _choice("none", "linear", "llama3"),
    "rope_factor": _FACTOR,
    "rope_low_freq_factor": _FACTOR,
    "rope_high_freq_factor": _FACTOR,
    "rope_original_length": _SIZE,
    "tie_word_embeddings": _flag,
    "weight_layout": _choice("out_in", "in_out"),
    "mask_true": _choice("ignore", "attend"),
    "precision": _choice(*FORMATS),
    "accumulator": _choice("float32", "float16", "bfloat16"),
    "function_error": _number(float, 0, "a relative error from 0 to 0.1", highest=0.1),
    "partial_outputs": _flag,
    "rtol": _AMOUNT,
    "atol": _AMOUNT,
    # Which arrays make up the case.
    "include": _texts,
    "ignore": _texts,
    "names": _names,
    "raw": parse_table,
    # Checked against the arrays.
    "embed_dim": _COUNT,
    "dim_feedforward": _COUNT,
    "num_layers": _COUNT,
    "batch": _COUNT,
    "query_len": _SIZE,
    "key_len": _SIZE,
    "head_dim": _SIZE,
    "num_kv_heads": _SIZE,
    "vocab_size": _SIZE,
    "kdim": _SIZE,
    "vdim": _SIZE,
    "bias": _flag,
    "self_attention": _flag,
    "attn_mask": _choice(*MASK_STYLES),
    "key_padding_mask": _choice(*MASK_STYLES),
    "gradients": _flag,
    # Stated by a sweep; no verdict depends on them.
    "values": _choice(*VALUE_STYLES),
    "seed": _COUNT,
}


def state(values: Mapping[str, Any], source: str) -> dict[str, Statement]:
    """Validate settings from one source. Numbers and flags may come as text, as they do from `--set`."""
    stated = {}
    for key, value in values.items():
        if key not in PARSERS:
            raise CaseError(f'{source}: "{key}" is not a setting.{did_you_mean(key.lower(), PARSERS)}')
        try:
            stated[key] = Statement(PARSERS[key](value), source)
        except ValueError as wanted:
            raise CaseError(f"{source}: {key} must be {wanted}, not {value!r}.") from None
        except CaseError as error:
            raise CaseError(f"{source}: {error}") from None
    return stated


def override(weaker: Stated, stronger: Stated) -> Stated:
    """Key by key, the stronger statement; entries of [names] and [raw] count as keys."""
    if not stronger:
        return weaker
    merged = {**weaker, **stronger}
    for table in {"names", "raw"} & weaker.keys() & stronger.keys():
        pairs = dict(weaker[table].value + stronger[table].value)
        merged[table] = Statement(tuple(pairs.items()), stronger[table].source)
    return merged


def stated_value(stated: Stated, key: str, default: Any = None) -> Any:
    return stated[key].value if key in stated else default


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` from a command line. A value is TOML if it can be, and otherwise text, so words need no quotes."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise CaseError(f'"{assignment}" states no value. Write KEY=VALUE, as in num_heads=8.')
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        table, dot, entry = key.partition(".")
        if not dot or table not in ("names", "raw"):
            values[key] = value
        elif isinstance(values.setdefault(table, {}), dict):  # if it is not, `state` says so
            values[table][entry.strip('"')] = value
    return values
