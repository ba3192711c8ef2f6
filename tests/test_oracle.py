"""Ways in which torch.nn gives silently wrong results, and options that only its attention module has."""

import numpy as np
import pytest
import torch
from torch import nn

import torch_parity
from helpers import case, causes, drawn, random


def by_hand(made, bias=0.0):
    """Batched attention in NumPy, in float64: the output and the probabilities."""
    a, heads = {name: array.astype(np.float64) for name, array in made.arrays.items()}, made.settings["num_heads"]
    q, k, v = (
        (a[p] @ a[f"w_{p}.weight"].T + a[f"w_{p}.bias"]).reshape(*a[p].shape[:2], heads, -1).swapaxes(1, 2)
        for p in "qkv"
    )
    scores = q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5 + bias
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
    p = powers / powers.sum(-1, keepdims=True)
    return (p @ v).swapaxes(1, 2).reshape(a["q"].shape) @ a["w_o.weight"].T + a["w_o.bias"], p


def with_mask(made, mask, bias):
    return made.having({"attn_mask": mask, "y": by_hand(made, bias)[0].astype(np.float32)}).stating(attn_mask=None)


def test_a_float32_mask_on_a_long_sequence():
    mask = random(17, 33)
    made = drawn(query_len=17, key_len=33)
    found = torch_parity.reference_outputs(made.arrays | {"attn_mask": mask}, num_heads=2)["y"]
    np.testing.assert_allclose(found, by_hand(made, mask)[0], atol=1e-12)


@pytest.mark.parametrize("features", [{"attn_mask": "additive"}, {"activation": "gelu_tanh"}, {"is_causal": True}])
def test_what_the_fast_path_would_get_wrong(features):
    """An even head count, batch first, with biases and no gradient: all that the fast path asks for."""
    made = case("encoder_layer", query_len=17, **features)
    with torch.no_grad():
        assert made.check()


def test_a_stack_of_decoders_keeps_its_activation():
    made = case("decoder", activation="gelu_tanh")
    assert made.check()
    assert causes(made.computed(activation="relu").check()) == [("activation",)]


def test_a_causal_case_keeps_its_mask_too():
    mask = random(5, 7)
    causal = np.triu(np.full((5, 7), -np.inf), 1)
    assert with_mask(drawn(is_causal=True), mask, mask + causal).check()
    assert not with_mask(drawn(is_causal=True), mask, causal).check()
    assert not with_mask(drawn(is_causal=True), mask, mask).check()


def test_both_alignments_of_the_causal_mask():
    made = with_mask(drawn(is_causal=True), None, np.triu(np.full((5, 7), -np.inf), 3))
    assert made.check(causal_align="bottom_right")
    assert causes(made.check()) == [("causal-offset",)]


@pytest.mark.parametrize(
    "shape", [(5, 7), (3, 5, 7), (6, 5, 7), (1, 2, 5, 7), (3, 1, 5, 7), (3, 2, 5, 7), (3, 1, 1, 7)]
)
def test_every_shape_of_mask(shape):
    mask = random(*shape)
    bias = mask.reshape(3, -1, 5, 7) if len(shape) == 3 else mask
    assert with_mask(drawn(), mask, bias).check()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("meaning", ["ignore", "attend"])
def test_every_type_of_boolean_mask(dtype, meaning):
    hidden = np.eye(5, 7, 1, dtype=bool)
    mask = (hidden if meaning == "ignore" else ~hidden).astype(dtype)
    assert with_mask(drawn(), mask, np.where(hidden, -np.inf, 0)).check(mask_true=meaning)


@pytest.mark.parametrize("fill", [-np.inf, -1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("row_value", [0, 123])
def test_a_row_that_sees_no_key_is_left_out_and_counted(fill, row_value):
    mask = np.zeros((5, 7), np.float32)
    mask[2] = fill
    made = with_mask(drawn(), mask, 0)
    made.arrays["y"][:, 2] = row_value
    assert (result := made.check())
    assert result.rows_left_out == 3
    reference = torch_parity.reference_outputs(made.arrays, **made.settings)["y"]
    assert np.isnan(reference).all((0, 2)).tolist() == [False, False, True, False, False]
    made.arrays["y"][1, 3, 0] += 1e-3
    assert made.check().status == "fail"


def test_padded_queries_are_left_out_only_in_self_attention():
    own, cross = case("encoder", key_padding_mask="bool"), case(key_len=5, key_padding_mask="bool")
    for made in own, cross:
        made.arrays["y"][made.arrays["key_padding_mask"]] = 0
    assert own.check()
    assert own.check().rows_left_out == own.arrays["key_padding_mask"].sum()
    assert cross.check().status == "fail"


@pytest.mark.parametrize("absent", ["w_q.bias", "w_v.bias", "w_o.bias"])
def test_one_absent_bias_is_zero(absent):
    made = drawn().having({absent: np.zeros(8, np.float32)}).computed()
    assert made.having({absent: None}).check()
    assert not case().having({absent: None}).check()


def test_a_bias_of_one_element_is_not_broadcast():
    assert "w_o.bias" in case().having({"w_o.bias": np.ones(1, np.float32)}).check().error


def test_weights_of_an_earlier_case_are_not_reused():
    assert case("encoder_layer").check()
    assert "linear1.weight" in case("encoder_layer").having({"linear1.weight": None}).check().error


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}, {"add_zero_attn": True}, {"kdim": 3, "vdim": 6}])
def test_attention_weights_and_extra_keys(batch_first, average, batch, options):
    torch.manual_seed(0)
    module = nn.MultiheadAttention(8, 2, batch_first=batch_first, **options)
    nn.init.normal_(module.in_proj_bias)
    lengths = {"q": (5, 8), "k": (7, module.kdim), "v": (7, module.vdim)}
    inputs = {
        name: torch.randn(*batch, n, width) if batch_first else torch.randn(n, *batch, width)
        for name, (n, width) in lengths.items()
    }
    y, weights = module(*inputs.values(), attn_mask=torch.ones(5, 7).triu(1) > 0, average_attn_weights=average)
    settings = {"num_heads": 2, "batch_first": batch_first, "is_causal": True, "add_zero_attn": module.add_zero_attn}
    arrays = module.state_dict() | inputs | {"y": y, "attn_weights": weights}
    torch_parity.assert_parity(arrays, **settings)
    wrong = torch_parity.check(arrays | {"attn_weights": weights * 1.001}, diagnose=False, **settings)
    assert [output.status for output in wrong.outputs] == ["pass", "fail"]


@pytest.mark.parametrize("targets", [1, 5])
def test_rotary_positions_in_a_whole_transformer(targets):
    made = drawn("transformer", query_len=targets, rope_base=100)

    def half(side, **inputs):
        own = {name.removeprefix(side): array for name, array in made.arrays.items() if name.startswith(side)}
        return torch_parity.reference_outputs(own | inputs, num_heads=2, rope_base=100)["y"]

    y = half("decoder.", tgt=made.arrays["tgt"], mem=half("encoder.", x=made.arrays["src"]))
    assert made.having({"y": y}).check()
    assert made.computed().check(diagnose=False).status == "fail"


def test_grouped_heads_and_another_inner_width_use_the_equations():
    made = drawn(num_heads=4, num_kv_heads=2)
    repeated = {
        name: np.repeat(array.reshape(2, 4, -1), 2, 0).reshape(16, *array.shape[1:])
        for name, array in made.arrays.items()
        if name.startswith(("w_k", "w_v"))
    }
    result = made.having({"y": by_hand(made.having(repeated))[0].astype(np.float32)}).check()
    assert (result.status, result.oracle) == ("pass", "equations")
    assert case().check().oracle == "torch.nn"

    narrow = {"q": made.arrays["q"][..., :6], "w_q.weight": made.arrays["w_q.weight"][:, :6]}
    padded = made.having(repeated | {"q": np.pad(narrow["q"], [(0, 0), (0, 0), (0, 10)])})
    assert made.having(narrow | {"y": by_hand(padded)[0].astype(np.float32)}).check(embed_dim=6)
