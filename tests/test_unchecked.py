"""Work that was not checked must not look checked."""

import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

from helpers import case, drawn


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["encoder_layer", "decoder"])
def test_padded_rows_must_be_finite(kind, value, short_search):
    made = case(kind, key_padding_mask="bool")
    padded = made.arrays["key_padding_mask" if kind == "encoder_layer" else "tgt_key_padding_mask"]
    made.arrays["y"][padded] = 7
    assert made.check()
    made.arrays["y"][padded] = value
    result = made.check()
    assert result.status == "fail"
    assert "not finite in rows that are padded" in result.message


@pytest.mark.parametrize(
    ("kind", "fill", "precision", "status"),
    [
        ("mha", -np.inf, "float32", "pass"),
        ("mha", -1e9, "float32", "fail"),  # torch is finite on every path
        ("mha", -1e9, "float16", "pass"),  # it overflows to -inf
        ("encoder_layer", -1e9, "float32", "pass"),  # the fast path gives NaN
    ],
)
def test_nan_for_a_query_that_sees_no_key(kind, fill, precision, status):
    made = case(kind, key_len=5, precision=precision).stating(attn_mask=None)
    made.arrays["y"][:, 2] = np.nan
    mask = np.zeros((5, 5), np.float32)
    mask[2] = fill
    assert made.having({"attn_mask": mask}).check().status == status


@pytest.mark.parametrize("batch", [1, 3])
def test_a_query_without_a_key_that_spoils_its_sample(batch):
    mask = np.zeros((batch, 5, 5), bool)
    mask[-1, 3] = True
    result = case("encoder", batch=batch).stating(attn_mask="bool").having({"attn_mask": mask}).check()
    assert result.status == "inconclusive"
    assert f"Nothing of sample {batch - 1} can be compared" in result.message


def test_a_sample_that_is_all_padding_is_only_left_out():
    padding = np.arange(3)[:, None] + np.zeros(5) == 1
    result = case("encoder").stating(key_padding_mask="bool").having({"key_padding_mask": padding}).check()
    assert (result.status, result.rows_left_out) == ("pass", 5)


def test_outputs_that_stop_short():
    made, first = drawn("encoder"), drawn("encoder", num_layers=1)
    state = first.having({name: made.arrays[name] for name in first.arrays}).computed().arrays["y"]
    short = made.having({"hidden_states.1": state})
    assert short.check().status == "inconclusive"
    assert "partial_outputs = true" in short.check().message
    assert short.check(partial_outputs=True)
    assert short.having({"hidden_states.2": made.computed().arrays["y"]}).check()
    assert short.having({"hidden_states.1": -state}).check(diagnose=False).status == "fail"
    assert drawn(key_len=1).having({"attn_weights": np.ones((3, 5, 1), np.float32)}).check().status == "inconclusive"


@pytest.mark.parametrize(
    "stated",
    [
        *({key: 6} for key in ("batch", "query_len", "key_len", "head_dim", "num_kv_heads", "kdim", "vdim")),
        {"bias": False},
        {"gradients": True},
        {"self_attention": True},
        {"attn_mask": "bool"},
        {"key_padding_mask": "none"},
        {"key_padding_mask": "additive"},
    ],
    ids=str,
)
def test_a_stated_feature_that_the_arrays_contradict(stated):
    result = case(key_padding_mask="bool").check(**stated)
    assert result.status == "error"
    assert f"but the arrays have {next(iter(stated))} = " in result.message


@pytest.fixture
def suite(pytester):
    for name in "ab":
        case("encoder_layer", key_padding_mask="bool").write(f"suite/padded_{name}")
    case(precision="float16").stating(precision=None).write("suite/half")
    last = case("encoder_layer", is_causal=True, causal_align="bottom_right")
    last.having({"y": last.arrays["y"][:, -1:]}).write("suite/step")
    case().write("suite/whole")


def test_the_command_says_what_was_left_out_or_inferred(parity, suite):
    assert parity("check", "suite").out.splitlines() == [
        "note: in suite/half, the precision, float16, was inferred from the arrays' types",
        "note: in suite/padded_a and 1 more case, some rows were left out, because they are padded or see no key",
        "note: in suite/step, only the last token was compared",
        "5 passed, 0 failed",
    ]
    assert "relative RMS error" in parity("check", "suite/whole", "-v").out
    assert 1e-8 < parity("check", "suite/whole", "--json").json["cases"][0]["outputs"][0]["relative_rms_error"] < 1e-6


def test_pytest_says_so_too(suite, pytester):
    result = pytester.runpytest("--parity=suite", "--junitxml=j.xml")
    result.stdout.fnmatch_lines(["parity note: in suite::step, only the last token was compared"])
    found = ElementTree.parse("j.xml").find(".//*[@name='half']//*[@name='parity_relative_rms_error.y']")
    assert 1e-4 < float(found.get("value")) < 1e-2


def test_an_upstream_gradient_of_zeros_checks_nothing():
    made = drawn(gradients=True)
    assert made.having({"grad.y": made.arrays["grad.y"] * 0}).computed().check().status == "inconclusive"
