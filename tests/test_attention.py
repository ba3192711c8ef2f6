"""`kind = "attention"`: what it computes, what it reads, and what it refuses."""

import tomllib

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

import by_hand
import torch_parity
from helpers import built, causes, drawn, random
from kernel_variants import FEATURES
from torch_parity import strategies
from torch_parity.formats.precision import round_to
from torch_parity.models import evaluate
from torch_parity.models.tensors import Tensors
from torch_parity.numerics import masks
from torch_parity.sweeps.example import Example

SMALL = {"query_len": range(1, 20), "key_len": range(1, 20), "head_dim": range(1, 6), "num_heads": [1, 2, 4]}


def kernel_case(seed=0, **fixed):
    return with_outputs(drawn("attention", seed, **fixed))


def with_outputs(made, **fault):
    outputs = by_hand.attention(
        {n: a for n, a in made.arrays.items() if n == "grad.y" or "grad" not in n}, made.settings | fault
    )
    return made.having({name: array.astype(np.float32) for name, array in outputs.items()})


def unstated(made, **settings):
    """With only the settings that a user would write."""
    return torch_parity.check(made.arrays, **settings)


@pytest.mark.parametrize("gradients", [False, True])
@hypothesis.settings(max_examples=60, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(data=st.data())
def test_torch_and_the_equations_agree_with_loops(gradients, data, monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_ELEMENTS", data.draw(st.sampled_from([2**22, 1])))
    vary = dict.fromkeys(data.draw(st.sets(st.sampled_from(FEATURES)))) | SMALL
    example = data.draw(
        strategies.examples("attention", vary=dict(sorted(vary.items())), gradients=gradients, values="normal")
    )
    expected = by_hand.attention(example.arrays, example.settings)
    case = built(Example(example.settings, example.arrays | expected))
    assert {output.name for output in case.outputs} == set(expected)
    for compute in evaluate.exact, evaluate.by_equations:
        found = compute(case, Tensors(case.weights))
        for output in case.outputs:
            compared = np.broadcast_to(True if output.compared is None else output.compared, output.values.shape)
            np.testing.assert_allclose(found[output.name][compared], output.values[compared], rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_need_no_setting(dtype):
    q, k, v = (torch.tensor(random(2, length, 3, 8, seed=length)).to(dtype).transpose(1, 2) for length in (5, 9, 9))
    q.requires_grad_()
    y = functional.scaled_dot_product_attention(q, k, v)
    y.backward(upstream := torch.tensor(random(2, 3, 5, 8)).to(dtype))
    result = torch_parity.check({"q": q, "k": k, "v": v, "y": y, "grad.y": upstream, "grad.q": q.grad})
    assert (result.status, result.kind, result.oracle) == ("pass", "attention", "scaled_dot_product_attention")
    assert result.shape == {"B": 2, "H": 3, "L": 5, "S": 9, "D": 8}


def test_a_tensor_on_another_device_is_copied():
    class Elsewhere:
        def __init__(self, array):
            self.tensor = torch.tensor(array)

        def detach(self):
            return self

        def cpu(self):
            return self.tensor

    assert torch_parity.check({name: Elsewhere(array) for name, array in kernel_case().arrays.items()})


@pytest.mark.parametrize("shape", [(7,), (5, 1), (5, 7), (2, 5, 7), (3, 1, 1, 7), (3, 2, 5, 7)])
@pytest.mark.parametrize("boolean", [True, False])
def test_a_mask_broadcasts_as_in_torch(shape, boolean):
    arrays = {name: torch.tensor(array) for name, array in drawn("attention").arrays.items()}
    mask = torch.tensor(random(*shape) > -0.5 if boolean else random(*shape))
    y = functional.scaled_dot_product_attention(*(arrays[name] for name in "qkv"), mask.expand(3, 2, 5, 7))
    assert torch_parity.check(arrays | {"attn_mask": mask, "y": y})
    if boolean:
        assert torch_parity.check(arrays | {"attn_mask": ~mask, "y": y}, mask_true="ignore")
        assert torch_parity.check(arrays | {"attn_mask": ~mask, "y": y}).status == "fail"


def test_a_query_that_sees_no_key_must_give_zeros_but_any_lse():
    made = kernel_case(is_causal=True, causal_align="bottom_right", query_len=9, lse=True)
    for lse in -np.inf, np.inf, 0:
        made.arrays["lse"][:, :, :2] = lse
        assert (result := made.check())
    assert (result.rows_left_out, result.notes) == (0, ())
    made.arrays["y"][0, 0, 0, 0] = 1e-6
    assert made.check().status == "fail"


def test_a_row_that_only_finite_values_hide_is_left_out():
    made = kernel_case().stating(attn_mask=None)
    made = made.having({"attn_mask": np.where(np.arange(5)[:, None] == 2, -1e9, np.zeros(7)).astype(np.float32)})
    made.arrays["y"][:, :, 2] = 7
    assert (made.check().status, made.check().rows_left_out) == ("pass", 3)
    made.arrays["y"][:, :, 2] = np.nan
    assert made.check().status == "fail"


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e30])
def test_slots_past_the_key_lengths_may_hold_anything(garbage):
    made = kernel_case(key_lengths=True, gradients=True)
    past = np.arange(7) >= made.arrays["key_lengths"][:, None]
    for name in "k", "v", "grad.k":
        made.arrays[name].swapaxes(1, 2)[past] = garbage
    assert made.check()
    made.arrays["k"][0, 1, 2, 3] = np.nan
    assert "must be finite" in made.check().error


def test_pages_past_a_sequence_s_end_may_be_anything():
    made = kernel_case(seed=1, block_table=True, key_len=40)
    size = made.arrays["k"].shape[2]
    past = np.arange(made.arrays["block_table"].shape[1]) * size >= made.arrays["key_lengths"][:, None]
    assert past.any()
    made.arrays["k"][made.arrays["block_table"][past]] = np.nan
    made.arrays["block_table"][past] = -1
    assert made.check()


def test_packed_self_attention_needs_one_list_of_boundaries():
    made = drawn("attention", cu_seqlens_q=True, is_causal=True)
    same = {"k": made.arrays["q"][::-1].copy(), "v": made.arrays["q"], "cu_seqlens_k": made.arrays["cu_seqlens_q"]}
    assert unstated(with_outputs(made.having(same)).having({"cu_seqlens_k": None}), head_layout="lhd", is_causal=True)


def test_attention_weights_and_a_float32_lse_beside_a_16_bit_output():
    made = kernel_case(lse=True, precision="float16")
    scores = torch.tensor(made.arrays["q"]) @ torch.tensor(made.arrays["k"]).mT / 2
    made = made.having({"y": made.arrays["y"].astype(np.float16), "attn_weights": scores.softmax(-1).numpy()})
    assert (unstated(made).status, unstated(made).precision) == ("pass", "float16")
    assert unstated(made.having({"lse": made.arrays["lse"][..., None]}))
    assert unstated(made.having({"lse": made.arrays["lse"].swapaxes(1, 2)})).status == "fail"
    assert unstated(made.having({"y": None})).status == "inconclusive"


def test_rows_that_a_sink_all_but_empties():
    made = drawn("attention", sinks=True)
    made = with_outputs(made.having({"sinks": np.float32([92, 1])}))
    y = made.arrays["y"]
    assert 0 < np.median(abs(y[:, 0])) < np.finfo(np.float32).tiny
    assert made.having({"y": y * (abs(y) >= np.finfo(np.float32).tiny)}).check()
    without = with_outputs(made.having({"sinks": None})).arrays["y"]
    assert causes(made.having({"y": without}).check()) == [("sink-ignored",)]


def test_one_large_head_hides_no_other():
    made = drawn("attention", precision="bfloat16")
    made.arrays["v"][:, 0] *= 1024
    made = with_outputs(made)
    made.arrays["y"][:, 1] *= 1.25
    assert "only in head 1" in made.check().message


@pytest.mark.parametrize("lost", [np.s_[:, 1], np.s_[0, 1, 7]], ids=["head", "row"])
def test_wide_noise_in_one_head_does_not_pass_its_zeros(lost):
    made = drawn("attention", precision="bfloat16", num_heads=8, head_dim=16, query_len=40, key_len=40)
    made.arrays["q"][:, 1, :, 0] = made.arrays["k"][:, 1, :, 0] = 64
    made = with_outputs(made)
    assert made.check()
    made.arrays["y"][lost] = 0
    assert made.check().status in ("fail", "inconclusive")


@pytest.mark.parametrize("kind", ["attention", "mha"])
def test_rows_of_a_long_alibi_bias_are_compared(kind):
    made = drawn(kind, attn_mask="additive", is_causal=True, key_len=5)
    made = made.having({"attn_mask": np.tile(np.arange(5, dtype=np.float32) / 2 - 2000, (5, 1))})
    made = with_outputs(made) if kind == "attention" else made.computed()
    assert (made.check().status, made.check().rows_left_out) == ("pass", 0)
    made.arrays["y"][..., 1, :] = 0
    assert made.check().status == "fail"


def test_a_float32_lse_is_not_given_a_16_bit_rounding():
    made = kernel_case(lse=True, precision="bfloat16", key_len=500, values="normal", scale=0.3)
    made = with_outputs(made.having({"q": made.arrays["q"] / 4}))
    assert made.check()
    assert made.having({"lse": round_to(made.arrays["lse"], "bfloat16")}).check()
    assert made.having({"lse": made.arrays["lse"] - 0.04}).check().status == "fail"


def test_exact_zeros_in_float64():
    made = drawn("attention", precision="float64", attn_mask="bool", query_len=20, values="large")
    y = by_hand.attention(made.arrays, made.settings)["y"]
    assert not y.any(-1).all()
    assert made.having({"y": y}).check()


def test_packed_sequences_that_see_each_other():
    made = drawn("attention", cu_seqlens_q=True)
    whole = {name: made.arrays[name][[0, -1]] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    assert causes(made.having({"y": with_outputs(made.having(whole), batch=1).arrays["y"]}).check()) == [
        ("mask-ignored",)
    ]


def test_init_says_what_is_wrong_with_the_arrays(parity):
    (drawn("attention").write("case") / "parity.toml").unlink()
    assert "no output" in parity("init", "case").err


INTS = np.int32
PACKED, PAGED = {"cu_seqlens_q": True}, {"block_table": True}
REFUSED = {
    "three axes": ({"batch": 0}, {}, {}, 'Set head_layout to "hld" or "lhd" or "ble"'),
    "another rank": ({}, {}, {"head_layout": "ble"}, 'the 3 axes "ble"'),
    "merged heads": ({"head_layout": "ble"}, {}, {"head_layout": "ble"}, "num_heads = N"),
    "other head count": ({}, {}, {"num_heads": 5}, "has 2"),
    "other layout": ({"head_layout": "blhd"}, {}, {}, "do not go together"),
    "fewer values": ({}, {"v": random(3, 2, 6, 4)}, {}, "do not go together"),
    "no values": ({}, {"v": None}, {}, "no weights"),
    "a weight": ({}, {"w_o.weight": random(8, 8)}, {"kind": "attention"}, "nothing uses"),
    "a layer's mask": ({}, {"key_padding_mask": np.zeros((3, 7), bool)}, {}, "nothing uses"),
    "turned mask": ({}, {"attn_mask": random(7, 5)}, {}, "does not broadcast"),
    "ambiguous mask": ({}, {"attn_mask": np.eye(5, 7, dtype=np.float32)}, {}, "mask_true"),
    "nothing seen": ({}, {"attn_mask": np.zeros((5, 7), bool)}, {}, "No query sees a key"),
    "long key lengths": ({}, {"key_lengths": INTS([7, 8, 1])}, {}, "sequence 1 the length 8"),
    "few key lengths": ({}, {"key_lengths": INTS([7])}, {}, "must be [3]"),
    "few sinks": ({}, {"sinks": random(3)}, {}, "need [2]"),
    "unbatched output": ({}, {}, {"output_layout": "lhd"}, "lacks an axis"),
    "packed with a batch": ({}, {"cu_seqlens_q": INTS([0, 5])}, {}, '"lhd"'),
    "lengths for boundaries": (PACKED, {"cu_seqlens_q": INTS([5, 1, 3])}, {"head_layout": "lhd"}, "must rise from 0"),
    "no key boundaries": (
        PACKED | {"key_len": 30},
        {"cu_seqlens_k": None},
        {"head_layout": "lhd"},
        'no "cu_seqlens_k"',
    ),
    "pages without lengths": (PAGED, {"key_lengths": None}, {}, "needs key_lengths"),
    "a page too far": (PAGED, {"block_table": np.full((3, 7), 99)}, {}, "names pages from"),
    "no lse": ({}, {}, {"lse": True}, "lse = false"),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_bad_input(problem):
    features, arrays, settings, words = REFUSED[problem]
    assert words in unstated(kernel_case(**features).having(arrays), **settings).error


@pytest.mark.parametrize(
    ("features", "fault", "cause"),
    [
        ({"is_causal": True}, {"causal_align": "bottom_right"}, "causal-offset"),
        ({"window_left": 2, "window_right": 1}, {"window_right": 2}, "window"),
        ({"window_left": 2, "is_causal": True}, {"window_left": -1}, "window"),
        ({"cu_seqlens_q": True, "is_causal": True}, {"is_causal": False}, "causal"),
        ({"block_table": True}, {"scale": 1.0}, "score-scale"),
        ({"softcap": 2.0, "lse": True}, {"softcap": 0}, "softcap"),
    ],
)
def test_a_wrong_convention_is_named_with_a_setting_that_passes(features, fault, cause):
    made = with_outputs(drawn("attention", **features), **fault)
    (explanation, *_) = made.check().explanations
    assert explanation.causes == (cause,)
    assert made.check(**explanation.settings)


def test_key_lengths_that_are_ignored():
    made = drawn("attention", key_lengths=True)
    y = with_outputs(made.having({"key_lengths": None})).arrays["y"]
    assert causes(made.having({"y": y}).check()) == [("mask-ignored",)]


@pytest.mark.parametrize(("fault", "cause"), [("scale", "score-scale"), ("strides", "head-layout")])
def test_a_long_case_is_explained(fault, cause):
    q, k, v = (torch.tensor(random(1, 4, 900, 16, seed=seed)) for seed in range(3))
    if fault == "scale":
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1 / 16)
    else:
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(q.shape)
    assert causes(torch_parity.check({"q": q, "k": k, "v": v, "y": y}, is_causal=True)) == [(cause,)]


@pytest.mark.parametrize(
    "settings",
    [
        {"head_layout": "blhd", "is_causal": True},
        {"head_layout": "ble", "num_heads": 3},
        {"head_layout": "lhd"},
        {"head_layout": "bhld", "output_layout": "blhd"},
    ],
)
def test_init_finds_the_layout(parity, settings):
    folder = kernel_case(**settings).write("case")
    (folder / "parity.toml").unlink()
    parity("init", folder)
    assert tomllib.loads((folder / "parity.toml").read_text()) == settings


def test_reference_gives_the_output_and_lse_in_the_case_s_layout():
    made = drawn("attention", head_layout="blhd", attn_mask="bool", sinks=True, lse=True)
    found = torch_parity.reference_outputs(made.arrays, **made.settings)
    expected = by_hand.attention(made.arrays, made.settings)
    np.testing.assert_allclose(found["y"], expected["y"], atol=1e-12)
    np.testing.assert_allclose(found["lse"], np.where(np.isinf(expected["lse"]), np.nan, expected["lse"]), atol=1e-12)


def test_an_audit_asks_for_the_cases_that_a_kernel_needs(parity):
    def blind():
        found = parity("audit", "suite", "--json").json["causes"]
        assert not {"activation", "weight-transposed", "bias-dropped"} & {one["cause"] for one in found}
        return {one["cause"] for one in found if not one["caught"]}

    kernel_case().write("suite/plain")
    wanted = {"tile-rescale", "empty-row", "softmax-finite-start"}
    assert wanted <= blind()
    kernel_case(key_len=200, query_len=20, attn_mask="bool", values="offset").write("suite/hard")
    assert not wanted & blind()


@pytest.mark.parametrize("per_layer", [False, True])
def test_a_layer_has_the_same_features(per_layer):
    features = {"softcap": 2.0, "window_left": 2, "window_right": 1, "sinks": True, "alibi_slopes": True}
    made = drawn("encoder_layer", norm_first=True, **features)
    a = {name: torch.tensor(array).double() for name, array in made.arrays.items()}

    def module(function, name, x, *more):
        return function(x, *more, a[f"{name}.weight"], a[f"{name}.bias"])

    normed = module(functional.layer_norm, "norm1", a["x"], [8])
    inner = {part: module(functional.linear, f"self_attn.w_{part}", normed).numpy() for part in "qkv"}
    inner |= {name: made.arrays[name] for name in ("sinks", "alibi_slopes")}
    mixed = by_hand.attention(inner, drawn("attention", head_layout="ble", key_len=5, **features).settings)["y"]
    x = a["x"] + module(functional.linear, "self_attn.w_o", torch.tensor(mixed))
    hidden = module(functional.linear, "linear1", module(functional.layer_norm, "norm2", x, [8])).relu()
    made = made.having({"y": (x + module(functional.linear, "linear2", hidden)).float().numpy()})
    if per_layer:
        made = made.having({"sinks": None, "self_attn.sinks": made.arrays["sinks"]})
    assert (made.check().status, made.check().oracle) == ("pass", "equations")
    assert made.check(softcap=0, diagnose=False).status == "fail"
    assert made.having({"alibi_slopes": -made.arrays["alibi_slopes"]}).check().explanations[0].causes == ("alibi",)
