import numpy as np
import pytest
import torch

import accuracy
import helpers
import variants
from helpers import case, causes, drawn, random
from torch_parity.diagnosis import search
from torch_parity.diagnosis.causes import CAUSES
from torch_parity.diagnosis.probe import Probe, try_changes
from torch_parity.models.tensors import Tensors
from torch_parity.sweeps.example import Example


def from_cpp(command, kind="mha", **fixed):
    made = drawn(kind, **fixed)
    return made.having({"y": accuracy.computed(command, Example(*made))})


@pytest.mark.parametrize("name", [name for name, fault in variants.FAULTS.items() if fault.cause])
def test_a_fault_in_cpp_is_named(cpp, name):
    fault = variants.FAULTS[name]
    values = {"softmax-unstable": "large", "norm-eps": "small"}.get(fault.cause, "normal")
    result = from_cpp(cpp(name), fault.kind, values=values, **dict(fault.options)).check()
    assert result.status == "fail"
    assert causes(result)[0] == (fault.cause,)


def test_a_pair_of_faults(cpp):
    result = from_cpp(cpp("scale-by-width", "interleaved-merge")).check()
    assert causes(result) == [("heads-interleaved", "score-scale")]
    assert "divided by sqrt(E)" in result.message


def test_a_pair_of_faults_that_leaves_a_token_right():
    made = drawn(key_padding_mask="bool", is_causal=True, key_len=5)
    made.arrays["key_padding_mask"][:] = np.arange(5) >= np.array([[5], [3], [1]])
    y = made.having({"key_padding_mask": None}).computed(is_causal=False).arrays["y"]
    np.testing.assert_allclose(y[0, -1], made.computed().arrays["y"][0, -1], atol=1e-6)
    assert ("causal", "mask-ignored") in causes(made.having({"y": y}).check())


def test_no_pairs_are_made_of_faults_that_would_spoil_what_is_right():
    made = case("decoder_layer")
    made.arrays["y"][1, 0, 3] = 1e6
    assert made.check().diagnosis.not_tried == ""


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("vector-tail", {"head_dim": 7}, "wrong in every sample, position, channel and head"),
        ("tile-edge", {"query_len": 40, "key_len": 40, "is_causal": True}, "only in positions 32 to 39"),
        ("batch-stride", {}, "only in samples 1, 2"),
        ("ninth-head", {"num_heads": 10}, "only in head 8"),
        ("one-element", {}, "one element of y is wrong, at sample 2, position 4, channel 0"),
        ("unwritten-row", {"query_len": 17}, "only in position 16"),
        ("feed-forward-tail", {"kind": "encoder_layer", "activation": "gelu"}, "wrong in every"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_an_unknown_fault_gets_its_place_and_no_cause(cpp, name, shape, words, seed):
    result = from_cpp(cpp(name), seed=seed, **shape).check()
    assert (result.status, causes(result)) == ("fail", [])
    assert words in result.message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * 1.001, "1.001 times the right ones"),
        (lambda y: y + 0.25, "off by a constant 0.25"),
        (lambda y: y + random(8) / 1000, "as with a wrong bias"),
        (lambda y: y[:, ::-1], "another order"),
        (lambda y: y[[0, 0, 0]], "those of sample 0"),
        (lambda y: np.where(np.arange(8) == 7, np.nan, y), "only in channel 7"),
        (lambda y: y * (np.arange(8) < 4), "never be written"),
    ],
)
def test_what_the_wrong_values_look_like(change, words):
    made = case("encoder_layer")
    result = made.having({"y": change(made.arrays["y"]).astype(np.float32)}).check()
    assert causes(result) == []
    assert words in result.message


def test_numbers_are_fitted():
    made = drawn("encoder_layer").computed(layer_norm_eps=3.7e-3)
    assert made.check().explanations[0].settings == {"layer_norm_eps": pytest.approx(3.7e-3, rel=1e-3)}
    assert case().check(scale=0.123).explanations[0].settings == {"scale": 0.5}
    made = drawn()
    y = made.having({name: made.arrays[name] * 0.74 for name in ("w_q.weight", "w_q.bias")}).computed().arrays["y"]
    assert made.having({"y": y}).check().explanations[0].settings == {"scale": pytest.approx(0.37, rel=1e-5)}


def test_causes_that_the_data_cannot_tell_apart_are_all_listed():
    made = drawn(query_len=1, key_len=6).computed(is_causal=True)
    assert set(causes(made.check())) == {("causal",), ("keys-truncated",)}


def test_a_lost_attention_on_one_token_is_not_blamed_on_the_mask():
    made = drawn(query_len=1, key_len=1, batch=0, is_causal=True)
    assert causes(made.having({"y": made.arrays["w_o.bias"][None]}).check()) == []


@pytest.mark.parametrize("garbage", [1e6, 1e12, -1e30, np.nan, np.inf])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"kind": "decoder_layer", "key_padding_mask": "bool"}])
def test_memory_that_was_never_set_gets_no_cause(garbage, options):
    made = case(**options)
    made.arrays["y"][1, 0, 3] = garbage
    result = made.check()
    assert causes(result) == []
    assert "Only one element" in result.message


def test_a_match_with_nothing_but_nan_is_doubted():
    made = case(is_causal=True)
    assert "other faults can give the same" in made.having({"y": made.arrays["y"] * np.nan}).check().message
    assert "other faults" not in made.computed(is_causal=False).check().message


def test_a_narrower_type_is_named_last():
    made = drawn("encoder_layer", precision="bfloat16", query_len=12, head_dim=8).computed()
    assert causes(made.having({"y": made.arrays["y"].astype(np.float32)}).check(precision="float32")) == [
        ("precision",)
    ]


def test_the_work_is_bounded_and_what_was_not_tried_is_said(short_search):
    result = drawn("encoder_layer").computed(is_causal=True).check()
    assert causes(result) == []
    assert "causal" in result.diagnosis.not_tried
    assert "Not tried" in result.message


def test_a_long_causal_case_is_searched_on_its_first_tokens(monkeypatch):
    lengths, residual = [], Probe.residual

    def watched(probe, patches):
        lengths.append(probe.case.dims.queries)
        return residual(probe, patches)

    monkeypatch.setattr(Probe, "residual", watched)
    made = drawn("encoder_layer", batch=2, query_len=1100, is_causal=True, activation="gelu")
    assert causes(made.computed(activation="silu").check()) == [("activation",)]
    assert set(lengths) == {12}


def test_a_cause_that_fits_only_the_first_tokens_is_not_claimed():
    made = drawn("encoder_layer", batch=2, query_len=1100, is_causal=True, activation="gelu")
    made = made.computed(activation="silu")
    made.arrays["y"][:, 1000] += 0.5
    assert causes(made.check()) == []


def test_a_failure_is_not_diagnosed_on_request():
    result = drawn().computed(is_causal=True).check(diagnose=False)
    assert (result.status, causes(result)) == ("fail", [])


MASKED = {"attn_mask": "additive", "key_padding_mask": "bool"}
WITNESSES = [
    {"kind": "mha", **MASKED},
    {"kind": "mha", "values": "large"},
    {"kind": "encoder_layer"},
    {"kind": "gpt2", "vocab_size": 9, "gradients": True},
    {"kind": "llama", "vocab_size": 9, "num_heads": 4, "num_kv_heads": 2, "sliding_window": 3},
    {"kind": "attention", "softcap": 2.0, "alibi_slopes": True, "sinks": True, "lse": True},
    {"kind": "attention", "attn_mask": "bool", "values": "offset", "query_len": 20},
]


@pytest.mark.parametrize("cause", CAUSES, ids=lambda cause: cause.id)
def test_every_cause_fails_some_case_and_is_found_again(cause):
    """This holds the search to the entries. The tests above hold entries to faults that were written apart."""
    for options in WITNESSES:
        made = drawn(**options)
        built = helpers.built(made, every_output=True)
        for variant in list(cause.variants(built))[:1] if cause.applies(built) else ():
            if (found := try_changes(built, Tensors(built.weights), variant.patches, torch.float64)) is None:
                continue
            outputs = {out.name: out.as_exported(found[out.name]).astype(np.float32) for out in built.outputs}
            if not (result := made.having(outputs).check()):
                assert (cause.id,) in causes(result)
                return
    pytest.fail("it changes no case")


EVERY_FEATURE = {"is_causal": True, "attn_mask": "additive", "softcap": 2.0, "sinks": True, "alibi_slopes": True}


@pytest.mark.parametrize(
    "options",
    [
        *WITNESSES,
        {"kind": "attention", "key_lengths": True, "window_left": 2, "head_layout": "ble", **EVERY_FEATURE},
        {"kind": "attention", "cu_seqlens_q": True, "block_table": True, "num_kv_heads": 1, "lse": True},
        {"kind": "mha", "add_zero_attn": True, "kdim": 3, "key_padding_mask": "bool", **EVERY_FEATURE},
        {"kind": "transformer", "num_layers": 1, "gradients": True, **EVERY_FEATURE},
    ],
    ids=lambda options: options["kind"],
)
def test_only_a_cause_that_changes_shapes_may_not_fit_a_case(options):
    """A search passes over a variant that raises, so a bug in one would only lose its explanation in silence."""
    built = helpers.built(drawn(**options), every_output=True)
    faults = search.faults_of(built, [cause for cause in CAUSES if not cause.changes_shapes])
    tensors = Tensors(built.weights)
    raising = [one.what for _, one in faults if try_changes(built, tensors, one.patches, torch.float64) is None]
    assert len(faults) > 20
    assert raising == []
