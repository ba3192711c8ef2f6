"""Every key of parity.toml, declared once: its valid values, its default, and the values that a sweep gives it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from ..errors import CaseError
from ..formats.precision import FORMATS
from ..formats.raw import parse_table
from ..naming.schemes import translate
from ..naming.structure import KINDS
from .parsers import AMOUNT, COUNT, FACTOR, SIZE, Parser, choice, flag, number, texts


class Key(NamedTuple):
    parse: Parser
    sweep: Sequence[Any] = ()  # the simplest first; a value is drawn as often as it is listed


def _varying(*options: str) -> Key:
    return Key(choice(*options), options)


def _int8_blocks(*others: str) -> Parser:
    """0 stands for no rounding."""
    words = ("token", "tensor", *others)

    def parse(value: Any) -> Any:
        if (word := str(value).strip().lower()) in ("none", "false", *words):
            return word if word in words else 0
        try:
            return COUNT(value)
        except ValueError:
            raise ValueError(
                "a block size such as 32, or one of " + ", ".join(f'"{word}"' for word in ("none", *words))
            ) from None

    return parse


BY_MATRIX = "gguf"  # each matrix of a GGUF has the blocks of its own type, or none
HEAD_LAYOUTS = ("bhld", "blhd", "lbhd", "hld", "lhd", "ld", "ble", "le")
_WINDOW_SIDE = Key(number(int, "a whole number, or -1 for no limit", -1), (-1, 0, 1, 2, 3, 5, 8, 16))
_OFF_OR_ON, _ON_OR_OFF = Key(flag, (False, True)), Key(flag, (True, False))
_TILE_EDGES = [edge + step for edge in (8, 16, 32, 64) for step in (-1, 0, 1)]
_LENGTHS = Key(SIZE, [*range(1, 71), *[1, 2, 3, 4, 5, 6] * 9, *_TILE_EDGES * 8, *[33, 65] * 4])


class Settings(NamedTuple):
    """What describes the model and the verdict. A `Model` says which of these it has, and may change their defaults."""

    kind: Annotated[str, Key(choice(*KINDS))] = ""
    num_heads: Annotated[int, Key(SIZE, [*[1, 2, 3] * 4, *[4, 5] * 2, 6, 7, 8, 8, 9, 9, 10, 11, 12, 12, 16])] = 0
    batch_first: Annotated[bool, _ON_OR_OFF] = True
    head_layout: Annotated[str, _varying(*HEAD_LAYOUTS)] = ""
    output_layout: Annotated[str, Key(choice(*HEAD_LAYOUTS), ("bhld", "blhd", "ble"))] = ""
    norm_first: Annotated[bool, _OFF_OR_ON] = False
    norm_type: Annotated[str, Key(choice("layer", "rms"))] = "layer"
    layer_norm_eps: Annotated[float, Key(AMOUNT)] = 1e-5
    activation: Annotated[str, _varying("relu", "gelu", "gelu_tanh", "gelu_quick", "silu")] = "relu"
    is_causal: Annotated[bool, _OFF_OR_ON] = False
    causal_align: Annotated[str, _varying("top_left", "bottom_right")] = "top_left"
    sliding_window: Annotated[int, Key(COUNT, (0, 1, 2, 3, 5, 8, 16))] = 0
    window_left: Annotated[int, _WINDOW_SIDE] = -1
    window_right: Annotated[int, _WINDOW_SIDE] = -1
    scale: Annotated[float | None, Key(number(float, "a number"), (1.0, 0.3, 0.05))] = None
    softcap: Annotated[float, Key(AMOUNT, (0.0, 2.0, 30.0, 50.0))] = 0.0
    scale_by_layer: Annotated[bool, Key(flag)] = False
    add_zero_attn: Annotated[bool, _OFF_OR_ON] = False
    position_offset: Annotated[int, Key(COUNT, (0, 1, 2, 7, 100))] = 0
    rope_base: Annotated[float, Key(AMOUNT)] = 0.0
    rope_pairing: Annotated[str, _varying("halves", "neighbours")] = "halves"
    rope_scaling: Annotated[str, Key(choice("none", "linear", "llama3"))] = "none"
    rope_factor: Annotated[float, Key(FACTOR)] = 1.0
    rope_low_freq_factor: Annotated[float, Key(FACTOR)] = 1.0
    rope_high_freq_factor: Annotated[float, Key(FACTOR)] = 4.0
    rope_original_length: Annotated[int, Key(SIZE)] = 8192
    tie_word_embeddings: Annotated[bool | None, Key(flag)] = None
    weight_layout: Annotated[str | None, Key(choice("out_in", "in_out"))] = None
    mask_true: Annotated[str, Key(choice("ignore", "attend"))] = "ignore"
    precision: Annotated[str, Key(choice(*FORMATS))] = ""
    accumulator: Annotated[str, Key(choice("float32", "float16", "bfloat16"))] = "float32"
    value_accumulator: Annotated[str, Key(choice("float32", "float16", "bfloat16"))] = "float32"
    int8_inputs: Annotated[int | str, Key(_int8_blocks(BY_MATRIX))] = 0
    int8_cache: Annotated[int | str, Key(_int8_blocks())] = 0
    # 0 stands for a few roundings.
    function_error: Annotated[float, Key(number(float, "a relative error from 0 to 0.1", 0, 0.1))] = 0.0
    partial_outputs: Annotated[bool, Key(flag)] = False
    rtol: Annotated[float | None, Key(AMOUNT)] = None
    atol: Annotated[float | None, Key(AMOUNT)] = None

    @property
    def has_window(self) -> bool:
        return self.sliding_window > 0 or max(self.window_left, self.window_right) >= 0


def _names(table: Any, prefix: str = "") -> tuple[tuple[str, str], ...]:
    """(canonical, exported) pairs. Dotted keys without quotes arrive as nested tables."""
    if not isinstance(table, Mapping):
        raise ValueError('a table of canonical = "exported" lines')
    pairs: list[tuple[str, str]] = []
    for key, value in table.items():
        if not prefix and key in KEYS and not translate(key):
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


def _reason(value: Any) -> str:
    if value is not False and not isinstance(value, str):
        raise ValueError("the reason, in quotes")
    return str(value or "").strip()


def _reference(value: Any) -> Any:
    if not callable(value) and not (isinstance(value, str) and value.strip()):
        raise ValueError('a name in quotes, such as "torch.nn.LayerNorm"')
    return value.strip() if isinstance(value, str) else value


def _arguments(table: Any) -> tuple[tuple[str, Any], ...]:
    if not isinstance(table, Mapping):
        raise ValueError("a table of name = value lines")
    for key in "reference", "precision", "include", "ignore":
        if key in table:
            raise CaseError(f'the setting "{key}" stands below [arguments], so it is read as one. Move it above.')
    return tuple(table.items())


# Sizes and features that the arrays show. A sweep states them, and a check holds them against the arrays.
SHOWN_BY_ARRAYS = {
    "batch": Key(COUNT, [0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 5]),  # 0 is unbatched
    "query_len": _LENGTHS,
    "key_len": _LENGTHS,
    "num_kv_heads": Key(SIZE, [*range(1, 17), 2, 2, 3]),
    "head_dim": Key(SIZE, [*range(1, 21), *[*range(1, 10)] * 3, 16, 17, 24, 31, 32, 33, 33, 63, 64, 65]),
    "embed_dim": Key(COUNT),
    "dim_feedforward": Key(COUNT, [*range(1, 71), *[1, 2, 3, 5, 6, 10, 12] * 2, *_TILE_EDGES * 2, 127, 128, 129]),
    "num_layers": Key(COUNT, [1, 2, 2, 3, 3, 4]),
    "vocab_size": Key(SIZE, [*range(2, 71), *_TILE_EDGES]),
    "kdim": Key(SIZE, range(1, 34)),
    "vdim": Key(SIZE, range(1, 34)),
    "bias": _ON_OR_OFF,
    "self_attention": _OFF_OR_ON,
    "attn_mask": _varying("none", "bool", "additive"),
    "key_padding_mask": _varying("none", "bool", "additive"),
    "gradients": Key(flag),
    "value_head_dim": Key(SIZE, range(1, 34)),
    # Whether the case has the array of this name.
    **dict.fromkeys(
        ["key_lengths", "cu_seqlens_q", "block_table", "alibi_slopes", "sinks", "lse", "w_qkv"], _OFF_OR_ON
    ),
}
KEYS: dict[str, Key] = {
    **{name: annotation.__metadata__[0] for name, annotation in Settings.__annotations__.items()},
    **SHOWN_BY_ARRAYS,
    # What to compare with, in place of a kind.
    "reference": Key(_reference),
    "arguments": Key(_arguments),
    "known_failure": Key(_reason),
    # Which arrays make up the case.
    "include": Key(texts),
    "ignore": Key(texts),
    "names": Key(_names),
    "raw": Key(parse_table),
    # How a sweep drew the arrays. No verdict depends on them.
    "values": Key(choice("normal", "small", "large", "peaked", "offset")),
    "seed": Key(COUNT),
    "dimensions": Key(_arguments),
}
