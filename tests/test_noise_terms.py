"""Each term of the noise has a correct implementation that passes with it and fails without it."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import careless
from careless import computed, exact_product, loop_product, loop_sum, powers, scores, with_backward
from helpers import drawn, filled, random
from torch_parity.verdict import expectation
from torch_parity.verdict.backward_noise import BackwardNoise
from torch_parity.verdict.noise import ForwardNoise
from torch_parity.verdict.rounding import Rounding

WITNESSES = {}
ONE = {"batch": 1, "num_heads": 1}
EIGHT_WIDE = ONE | {"head_dim": 8}


def needs(owner, *terms):
    def register(make):
        WITNESSES.update({(owner, term, make.__name__): make for term in terms})
        return make

    return register


def large_scores(made, bias):
    """Queries and keys that share one direction, so that the scores are large, and close together."""
    near = {name: made.arrays[name] / bias for name in ("w_q.weight", "w_k.weight")}
    return filled(made, near | {"w_q.bias": bias, "w_k.bias": bias})


def feed_forward_alone(values, **options):
    """A pre-norm layer whose output is that of its feed-forward network on one fixed input."""
    made = drawn("encoder_layer", norm_first=True, **options)
    silent = ["x", "self_attn.w_o.weight", "self_attn.w_o.bias", "linear2.bias"]
    return filled(made, dict.fromkeys(silent, 0) | values)


# Sums


@needs(ForwardNoise, "_linear_error")
@needs(Rounding, "sum_error")
def a_loop_over_a_wide_input():
    return computed(drawn(vdim=8192), linear=careless.loop_linear)


@needs(Rounding, "drift_of_products")
def a_loop_over_constant_weights_and_inputs():
    made = filled(drawn(vdim=8192), {"v": 0.3, "w_v.weight": 0.01 + np.arange(8)[:, None] / 700})
    return computed(made, linear=careless.loop_linear)


@needs(ForwardNoise, "_score_error")
def a_loop_over_a_wide_head():
    def attention(q, k, v):
        return (loop_product(q, k) / 32).softmax(-1) @ v

    made = drawn(**ONE, head_dim=1024)  # of equal products, whose roundings drift
    made = filled(made, {"w_q.weight": 0, "w_q.bias": 3.1, "w_k.bias": 3.1, "w_k.weight": np.eye(1024)[0] / 100})
    return computed(made, attention=attention)


@needs(Rounding, "drift")
def a_loop_over_equal_tokens():
    made = drawn(key_len=6000)
    return computed(filled(made, {name: made.arrays[name][:, :1] for name in "kv"}), attention=careless.loop_attention)


@needs(Rounding, "drift")
def a_loop_that_loses_the_keys_after_a_dominant_one():
    made = filled(drawn(**EIGHT_WIDE, key_len=6000), {"w_q.weight": 0, "w_q.bias": 1, "w_k.weight": np.eye(8)})
    made.arrays["k"][0] = np.where(np.arange(6000)[:, None], made.arrays["k"][0] / 4, 6.1)
    return computed(made, attention=careless.loop_attention)


@needs(Rounding, "drift")
def a_loop_that_loses_the_squares_after_a_huge_one():
    def norm(x, shape, weight, bias, eps):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (loop_sum(centred.square())[..., None] / x.shape[-1] + eps).rsqrt() * weight + bias

    made = drawn("encoder_layer", **ONE, head_dim=1024, query_len=8)
    silent = dict.fromkeys(["self_attn.w_o.weight", "self_attn.w_o.bias", "linear2.weight", "linear2.bias"], 0)
    x = np.sign(made.arrays["x"]) * 0.9
    x[..., :2] = 3000, -3000
    return computed(filled(made, silent | {"x": x}), layer_norm=norm)


@needs(ForwardNoise, "_denominator_error")
def a_loop_over_the_denominator_alone():
    def attention(q, k, v):
        p = powers(q, k)
        return exact_product(p, v) / loop_sum(p)[..., None]

    made = filled(drawn(**ONE, head_dim=256, key_len=2000, query_len=16), {"w_v.bias": 4, "w_o.weight": 1 / 256})
    made.arrays["k"][:, 2:] = made.arrays["k"][:, 1]
    made.arrays["q"] /= 4
    return computed(made, attention=attention)


@needs(ForwardNoise, "_value_sum_error")
def a_loop_over_values_whose_offset_cancels():
    made = drawn(**EIGHT_WIDE, key_len=8192)
    centred = made.arrays["w_o.weight"] - made.arrays["w_o.weight"].mean(1, keepdims=True)
    made = filled(made, {"w_v.bias": 30, "w_o.weight": centred, "w_q.weight": made.arrays["w_q.weight"] / 4})
    return computed(made, attention=careless.loop_attention)


@needs(ForwardNoise, "_float16_sum_error")
def values_that_are_summed_in_float16():
    def attention(q, k, v):
        return loop_product(scores(q, k).softmax(-1), v.mT, torch.float16)

    made = filled(drawn(key_len=1000, precision="float16"), {"w_v.bias": 3, "w_q.weight": 0.125})
    return computed(made, attention=attention)


@needs(ForwardNoise, "_narrow_value_sum_error")
def values_that_are_summed_in_a_stated_narrower_type():
    def attention(q, k, v):
        return loop_product(scores(q, k).softmax(-1), v.mT, torch.float16)

    return computed(drawn(key_len=100, value_accumulator="float16"), attention=attention)


# Softmax and rotary positions


@needs(ForwardNoise, "_log_sum_exp_error")
def probabilities_from_log_sum_exp():
    def attention(q, k, v):
        return (scores(q, k) - scores(q, k).logsumexp(-1, keepdim=True)).exp() @ v

    return computed(filled(large_scores(drawn(), 12), {"w_v.weight": 0}), attention=attention)


@needs(ForwardNoise, "_exp_error")
def a_polynomial_exp():
    return computed(drawn(), attention=careless.attention_with_fast_exp(3)).stating(function_error=1e-4)


def bare(attention, **features):
    made = drawn("attention", **features)
    tensors = {name: torch.tensor(array) for name, array in made.arrays.items()}
    return made.having(
        {"y": (attention(scores(tensors["q"], tensors["k"]), tensors).softmax(-1) @ tensors["v"]).numpy()}
    )


@needs(ForwardNoise, "_tanh_error")
def a_large_cap_from_exp():
    made = bare(lambda scores, _: 300 * (1 - 2 / ((2 * scores / 300).exp() + 1)))
    return made.stating(softcap=300)


@needs(ForwardNoise, "_alibi_error")
def alibi_from_the_key_s_position_alone():
    def attention(scores, tensors):
        return scores + tensors["alibi_slopes"][:, None, None] * torch.arange(3000)

    return bare(attention, alibi_slopes=True, query_len=1, key_len=3000, is_causal=True, causal_align="bottom_right")


def rotating(made, frequencies, positions):
    def attention(q, k, v):
        angles = positions[:, None].to(frequencies.dtype) * frequencies
        turns = torch.polar(torch.ones_like(angles), angles).to(torch.complex128)
        q, k = (torch.complex(*x.double().chunk(2, -1)) * turns for x in (q, k))
        return ((q @ k.mT.conj()).real * v.shape[-1] ** -0.5).softmax(-1).to(v.dtype) @ v

    return computed(made, attention=attention).having({"position_ids": positions[None].numpy()})


@needs(ForwardNoise, "_angle_error")
def angles_in_float32():
    made = drawn(key_len=5, rope_base=100)
    return rotating(made, 100 ** -torch.tensor([0, 0.5]), torch.arange(5) + 30_000)


@needs(ForwardNoise, "_frequency_cast_error")
def frequencies_in_bfloat16():
    made = drawn(key_len=5, head_dim=8, rope_base=7, precision="bfloat16")
    return rotating(made, (7 ** -(torch.arange(4) / 4)).bfloat16().double(), torch.arange(5) * 40)


@needs(ForwardNoise, "_frequency_power_error")
def frequencies_from_a_float32_power():
    made = drawn(**ONE, query_len=9, key_len=9, head_dim=12, rope_base=1e12)
    slowest_pair = np.arange(12) % 6 == 5
    made = filled(made, {"w_q.weight": made.arrays["w_q.weight"] * slowest_pair[:, None] * 2, "w_q.bias": 0})
    return rotating(made, (1e12 ** -(torch.arange(6) / 6)).double(), torch.arange(9) * 10**11)


# Norms and activations


@needs(ForwardNoise, "_mean_error")
def a_mean_that_is_stored_in_16_bits():
    def norm(x, shape, weight, bias, eps):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (x.float().var(-1, correction=0, keepdim=True) + eps).rsqrt().to(x.dtype) * weight + bias

    made = drawn("encoder_layer", **ONE, head_dim=512, norm_first=True, precision="float16", query_len=12)
    coherent = {"self_attn.w_o.weight": 0, "self_attn.w_o.bias": 0, "norm2.bias": 0.125, "norm2.weight": 1}
    coherent |= {"linear1.weight": 1 / 8, "linear1.bias": 0, "linear2.weight": 2}
    return computed(filled(made, coherent | {"x": (made.arrays["x"] + 9).astype(np.float16)}), layer_norm=norm)


@needs(ForwardNoise, "_one_pass_error")
def a_one_pass_variance():
    def norm(x, shape, weight, bias, eps):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + eps).rsqrt() * weight + bias

    return computed(filled(drawn("encoder_layer"), {"self_attn.w_o.bias": 60}), layer_norm=norm)


@needs(ForwardNoise, "_rsqrt_error")
def a_12_bit_rsqrt():
    made = filled(drawn("encoder_layer"), {"self_attn.w_o.weight": 0})
    return computed(made, layer_norm=careless.norm_with_fast_rsqrt).stating(function_error=5e-4)


@needs(ForwardNoise, "_cancellation_error")
def gelu_of_negative_values_in_16_bits():
    made = feed_forward_alone({"linear1.bias": -2.5, "linear1.weight": random(11, 8) / 8}, activation="gelu")
    made = made.having({name: array.astype(np.float16) for name, array in made.arrays.items()})
    return computed(made.stating(precision="float16"), activation=lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2)


@needs(ForwardNoise, "_activation_error")
def a_polynomial_erf_of_positive_values():
    made = feed_forward_alone({"linear1.bias": 1.5}, activation="gelu")
    return computed(made, activation=careless.gelu_with_fast_erf).stating(function_error=2.5e-5)


# The backward pass


def linear_with_sums_over_tokens(weight_sum, bias_sum):
    def backward(upstream, _, x, weight, bias):
        by_token = upstream.flatten(0, -2).T
        return upstream @ weight, weight_sum(by_token, x.flatten(0, -2).T), bias_sum(by_token)

    return with_backward(functional.linear, backward)


@needs(BackwardNoise, "_gradient_sum_error")
def a_loop_over_many_tokens():
    made = drawn(**EIGHT_WIDE, query_len=4000, key_len=2, gradients=True)
    made = filled(made, {"grad.y": made.arrays["grad.y"] + 3, "w_v.bias": 3})
    return computed(made, linear=linear_with_sums_over_tokens(loop_product, loop_sum))


@needs(Rounding, "drift")
def a_loop_over_equal_gradients():
    made = filled(drawn(**EIGHT_WIDE, query_len=2000, key_len=2, gradients=True), {"grad.y": 0.3, "q": random(8)})
    return computed(made, linear=linear_with_sums_over_tokens(loop_product, loop_sum))


def bias_gradients_in_float16(upstream):
    made = drawn(**EIGHT_WIDE, query_len=len(upstream), gradients=True, precision="float16")
    linear = linear_with_sums_over_tokens(lambda a, b: a @ b.T, lambda terms: loop_sum(terms, torch.float16))
    return computed(filled(made, {"grad.y": upstream.astype(np.float16)}), linear=linear)


@needs(BackwardNoise, "_token_sum_error")
def a_bias_s_gradient_that_is_summed_in_16_bits():
    return bias_gradients_in_float16(random(4000, 8))


@needs(BackwardNoise, "_equal_tokens_error")
def the_same_with_equal_terms():
    return bias_gradients_in_float16(np.tile(random(8), (600, 1)))


def attention_with_backward(probabilities, row_term):
    """`row_term(p, upstream @ v, upstream, result)` is what the gradient of every score in a row has taken off."""

    def backward(upstream, result, q, k, v):
        p, by_key = probabilities(q, k), upstream @ v.mT
        of_scores = p * (by_key - row_term(p, by_key, upstream, result)[..., None]) * q.shape[-1] ** -0.5
        return of_scores @ k, of_scores.mT @ q, p.mT @ upstream

    return with_backward(lambda q, k, v: scores(q, k).softmax(-1) @ v, backward)


def from_result(p, by_key, upstream, result):
    return (upstream * result).sum(-1)


@needs(BackwardNoise, "_recomputed_scores_error")
def scores_that_are_computed_again():
    def again(q, k):
        return (loop_product(q, k) / 16 - scores(q, k).logsumexp(-1, keepdim=True)).exp()

    made = large_scores(drawn(**ONE, head_dim=256, query_len=40, key_len=1, gradients=True), 4)
    return computed(made, attention=attention_with_backward(again, from_result))


@needs(BackwardNoise, "_key_term_error")
def a_row_s_term_that_is_taken_from_the_result():
    made = drawn(key_len=1, gradients=True, precision="bfloat16", head_dim=16)
    return computed(made, attention=attention_with_backward(lambda q, k: scores(q, k).softmax(-1), from_result))


@needs(BackwardNoise, "_row_term_error")
def a_row_s_term_that_is_summed_in_16_bits():
    def row_term(p, by_key, upstream, result):
        return loop_sum(p * by_key, torch.float16)

    made = drawn(**ONE, key_len=400, query_len=20, gradients=True, precision="float16")
    made = filled(made, {"w_v.bias": 8, "w_k.bias": 2})
    return computed(made, attention=attention_with_backward(lambda q, k: scores(q, k).softmax(-1), row_term))


@needs(BackwardNoise, "_saved_mean_error")
def a_mean_that_is_saved_in_16_bits():
    def backward(upstream, _, x, shape, weight, bias, eps):
        scale = (x.float().var(-1, correction=0, keepdim=True) + eps).rsqrt()
        normed, g = (x.float() - x.mean(-1, keepdim=True)) * scale, (upstream * weight).float()
        of_x = (g - g.mean(-1, keepdim=True) - normed * (g * normed).mean(-1, keepdim=True)) * scale
        return of_x.to(x.dtype), None, (upstream * normed).sum((0, 1)).to(x.dtype), upstream.sum((0, 1)), None

    made = drawn("encoder_layer", head_dim=128, query_len=2, batch=1, gradients=True, precision="float16")
    made = filled(made, {"linear2.bias": 20, "linear2.weight": 1 / 32, "norm2.weight": 1, "norm2.bias": 0})
    made = filled(made, {"grad.y": (made.computed().arrays["y"] + made.arrays["grad.y"] / 4).astype(np.float16)})
    return computed(made, layer_norm=with_backward(functional.layer_norm, backward))


@needs(BackwardNoise, "_slope_error")
def a_slope_from_one_minus_tanh_squared():
    def gelu(x):
        return x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()) / 2

    options = {"activation": "gelu_tanh", "gradients": True, "precision": "float16"}
    made = feed_forward_alone(
        {"linear1.bias": np.linspace(-3.6, -3.2, 11), "linear1.weight": 0, "linear2.bias": 1}, **options
    )
    return computed(made.having({name: a.astype(np.float16) for name, a in made.arrays.items()}), activation=gelu)


@pytest.mark.parametrize("witness", WITNESSES, ids=lambda witness: f"{witness[1]}-{witness[2]}")
def test_correct_code_needs_the_term(witness, monkeypatch):
    owner, term, _ = witness
    made = WITNESSES[witness]()
    # A float32 run's own roundings would stand in for some terms, by an amount that depends on the host's BLAS.
    monkeypatch.setattr(expectation, "working_type", lambda case: torch.float64)
    result = made.check(diagnose=False)
    assert result, result
    monkeypatch.setattr(owner, term, lambda *_: None if "drift" in term else 0.0)
    without = made.check(diagnose=False)
    assert without.status == "fail", (result.score, without.score)


def test_every_term_has_its_witness():
    terms = {
        (owner, name) for owner in (ForwardNoise, BackwardNoise) for name in vars(owner) if name.endswith("_error")
    }
    assert terms <= {witness[:2] for witness in WITNESSES}
