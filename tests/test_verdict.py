import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import accuracy
import careless
import gradients
import regimes
import variants
from helpers import Made, built, case, causes, drawn, random
from torch_parity.formats.precision import round_to
from torch_parity.verdict import rounding
from torch_parity.verdict.expectation import Expectation
from torch_parity.verdict.judge import MAX_Z, PASS_AT, judge


def assert_no_alarm(results):
    """Some drawn cases amplify 16-bit rounding beyond judging, but a verdict that hid behind that would be useless."""
    statuses = [result.status for result in results]
    assert [str(result) for result in results if result.status not in ("pass", "inconclusive")] == []
    assert statuses.count("inconclusive") <= (1 if "16" in results[0].precision else 0)


@pytest.mark.parametrize("precision", regimes.PRECISIONS)
@pytest.mark.parametrize("way", variants.CORRECT)
def test_correct_cpp_raises_no_alarm(cpp, way, precision):
    drawn = (regimes.examples(5, seed=len(way), kind=kind, precision=precision) for kind in ("mha", "decoder_layer"))
    examples = itertools.chain(*drawn)
    assert_no_alarm([Made(*one).having({"y": accuracy.computed(cpp(way), one)}).check() for one in examples])


@pytest.mark.parametrize("precision", ["float64", *regimes.PRECISIONS])
def test_correct_gradients_raise_no_alarm(precision):
    options = {"seed": 3, "precision": precision, "gradients": True}
    examples = itertools.chain(*(regimes.examples(5, kind=kind, **options) for kind in ("mha", "decoder_layer")))
    assert_no_alarm([Made(*example).computed().check() for example in examples])


def with_error(made, in_sigmas):
    """The exact output, moved by so many standard deviations of the final estimate of the noise."""
    expectation = Expectation(built(made))
    *_, level = expectation.levels()
    return made.having({"y": expectation.exact["y"] + in_sigmas * level.sigma["y"]})


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("sigmas", "status"), [(1.9, "pass"), (2.1, "fail")])
def test_the_limit_for_the_rms_error(precision, sigmas, status):
    made = case("encoder_layer", precision=precision, head_dim=16)
    result = with_error(made, np.sign(random(3, 5, 32)) * sigmas).check(diagnose=False)
    assert (result.status, result.score) == (status, pytest.approx(sigmas / 2, abs=0.2 if status == "pass" else 0.01))


@pytest.mark.parametrize(("sigmas", "status"), [(5.8, "pass"), (6.2, "fail")])
def test_the_limit_for_one_element(sigmas, status, monkeypatch):
    for runs in 1, 4, 16:  # whose estimate for one element is rough
        monkeypatch.setitem(PASS_AT, runs, 0)
    error = np.zeros((3, 5, 32))
    error[1, 2, 3] = sigmas
    assert with_error(case("encoder_layer", head_dim=16), error).check(diagnose=False).status == status


def test_one_lucky_run_does_not_excuse_an_element():
    made = case("encoder_layer", head_dim=16, query_len=64)
    expectation = Expectation(built(made))
    _, one_run, *_, last = expectation.levels()
    luck = one_run.sigma["y"] / last.sigma["y"]
    error = np.where(luck == luck.max(), 1.8 * MAX_Z, 0)
    assert error.max() / luck.max() < PASS_AT[1] * MAX_Z  # so by that run's estimate, it would pass
    assert with_error(made, error).check(diagnose=False).status == "fail"


def test_noise_that_is_cut_from_the_pool_is_as_large_and_as_independent(monkeypatch):
    def sigma():
        *_, level = Expectation(built(case(query_len=40, key_len=50))).levels()
        return level.sigma["y"]

    fresh = sigma()
    monkeypatch.setattr(rounding, "POOLED", 2**11)
    assert 0 < abs(sigma() / fresh - 1).mean() < 0.1


def test_the_relative_rms_error_is_plain_arithmetic():
    made = case(precision="float64")
    (output,) = made.having({"y": made.arrays["y"] * 1.25}).check(diagnose=False).outputs
    assert output.relative_rms_error == pytest.approx(0.25)


@pytest.mark.parametrize("seed", range(6))
def test_a_fused_backward_pass_on_large_scores(seed):
    made = drawn("encoder_layer", seed, gradients=True, batch=0, query_len=68, num_heads=1, head_dim=24)
    assert made.having({"x": made.arrays["x"] + 10}).computed().check(diagnose=False)


@pytest.mark.parametrize("cause", gradients.FAULTS)
def test_a_faulty_backward_pass_is_caught_and_named(cause):
    with gradients.planted(cause):
        made = case("encoder_layer", gradients=True)
    result = made.check()
    assert (result.status, result.outputs[0].name, result.outputs[0].status) == ("fail", "y", "pass")
    assert causes(result) == [(cause,)]


def test_a_gradient_that_is_exactly_zero_passes_with_noise_but_not_with_an_error():
    made = case(gradients=True)
    assert 0 < abs(made.arrays["grad.w_k.bias"]).max() < 1e-5
    assert made.check()
    assert not made.having({"grad.w_k.bias": np.full(8, 1e-3, np.float32)}).check()


@pytest.mark.parametrize(("precision", "step"), [("float64", 1e-11), ("float32", 1e-4), ("float16", 0.2)])
def test_one_wrong_element_fails_and_is_located(precision, step):
    made = case("encoder_layer", precision=precision, batch_first=False)
    assert made.check()
    made.arrays["y"][4, 1, 6] += step
    result = made.check()
    assert result.status == "fail"
    assert "worst at [4, 1, 6]" in result.outputs[0].detail


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_a_broken_value_fails(value):
    made = case()
    made.arrays["y"][0, 0, 0] = value
    assert made.check().status == "fail"
    assert made.check(rtol=1e-2, atol=1e-2).status == "fail"


@pytest.mark.parametrize("change", [lambda y: y[None], lambda y: y[0], lambda y: y.swapaxes(0, 1), np.ravel])
def test_a_wrong_shape_fails_even_if_it_would_broadcast(change):
    made = case(batch=1)
    result = made.having({"y": change(made.arrays["y"])}).check()
    assert result.status == "fail"
    assert "expected [1, 5, 8]" in result.outputs[0].detail


def test_the_noise_does_not_depend_on_the_output():
    made = case()
    scores = [made.having({"y": made.arrays["y"] + shift}).check(diagnose=False).score for shift in (1, 100)]
    assert scores[1] / scores[0] == pytest.approx(100, rel=1e-4)


def test_noise_as_large_as_the_output_is_inconclusive():
    made = drawn(precision="bfloat16")
    offset = np.full(8, 200, np.float32)
    cancelling = {"w_v.bias": offset, "w_o.bias": round_to(-made.arrays["w_o.weight"] @ offset, "bfloat16")}
    result = made.having(cancelling).computed().check()
    assert result.status == "inconclusive"
    assert not result


@pytest.mark.parametrize(
    ("inputs", "output", "expected"),
    [
        (np.float32, np.float32, "float32"),
        (np.float32, np.float64, "float32"),
        (np.float64, np.float64, "float64"),
        (np.float32, np.float16, "float16"),
        (np.float32, ml_dtypes.bfloat16, "bfloat16"),
    ],
)
def test_the_precision_is_inferred_from_the_types(inputs, output, expected):
    made = case(precision="float64").stating(precision=None)
    made = made.having({name: array.astype(output if name == "y" else inputs) for name, array in made.arrays.items()})
    result = made.check()
    assert (result.status, result.precision) == ("pass", expected)


def test_narrow_attention_maps_do_not_loosen_the_verdict():
    made = drawn("encoder_layer", query_len=1, activation="gelu").computed(activation="gelu_tanh")
    result = made.having({"attn_weights": np.ones((3, 1, 1), np.float16)}).stating(precision=None).check()
    assert [output.status for output in result.outputs] == ["fail", "pass"]


@pytest.mark.parametrize("seed", range(4))
def test_tf32_that_truncates(seed, monkeypatch):
    def cut(tensor):
        return careless.cut(tensor, 10)

    def attend(q, k, v, *_):
        return cut((cut(q) @ cut(k).mT * q.shape[-1] ** -0.5).softmax(-1)) @ cut(v)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        patch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: cut(x) @ cut(weight).T + bias)
        made = case(seed=seed, num_heads=4, head_dim=32, query_len=64, key_len=64)
    assert made.check(precision="tf32")


def test_tf32_operands_pass_only_when_declared(monkeypatch):
    def linear(x, weight, bias, exact=torch.nn.functional.linear):
        return exact(*(torch.tensor(round_to(t.detach().numpy(), "tf32")) for t in (x, weight)), bias)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", linear)
        made = drawn("encoder_layer", query_len=12, head_dim=8).computed()
    assert made.check(precision="tf32")
    assert causes(made.check()) == [("precision",)]


def test_stated_tolerances_are_plain_allclose():
    made = case(precision="float64")
    made.arrays["y"][0, 0, 0] += 1e-3
    size = abs(made.arrays["y"][0, 0, 0])
    assert made.check(atol=1.01e-3, rtol=0)
    assert not made.check(atol=0.99e-3, rtol=0)
    assert made.check(rtol=1.1e-3 / size)
    assert not made.check(rtol=0.9e-3 / size)


def test_a_channel_that_is_always_large_takes_no_further_runs():
    made = drawn("encoder_layer", head_dim=64, query_len=40)
    weight = np.where(np.arange(128) == 3, 500, made.arrays["norm2.weight"]).astype(np.float32)
    (comparison,) = judge(Expectation(built(made.having({"norm2.weight": weight}).computed())))
    assert (comparison.status, comparison.runs) == ("pass", 1)


def test_rounding_to_bfloat16_is_the_librarys():
    bits = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32)
    ties_and_ends = np.array([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800000, 0xFFFFFFFF, 1], np.uint32)
    values = np.concatenate([bits, ties_and_ends]).view(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(round_to(values, "bfloat16"), values.astype(ml_dtypes.bfloat16).astype("f4"))
