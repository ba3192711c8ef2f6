"""Verdicts on correct gradients from torch and JAX, and on three faults: python benchmarks/gradients.py"""

import itertools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import torch
from torch.nn import functional

import plain_torch
import regimes
import torch_parity

KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder")
SHAPES, VALUES_PER_SHAPE = 15, 4


def correct(source, precision, kind, seed):
    torch.set_num_threads(1)
    counts = Counter()
    for shape, _ in regimes.examples(SHAPES, seed, kind=kind, precision=precision, gradients=True):
        if source == "JAX":
            import plain_jax

            compute = plain_jax.compiled(shape)
        for number in range(VALUES_PER_SHAPE):
            settings, arrays = regimes.with_values(shape, shape["seed"] + 3 * number)
            outputs = (
                compute(arrays) if source == "JAX" else plain_torch.outputs(arrays, shape, getattr(torch, precision))
            )
            result = torch_parity.check(arrays | outputs, diagnose=False, **settings)
            counts[result.status] += 1
            if result.status in ("fail", "error"):
                print(source, regimes.regime_of(settings["seed"]), settings, result, sep="\n", file=sys.stderr)
    return counts


def diagonal_softmax(q, k, v, mask, *_):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    p = (scores if mask is None else scores + mask).softmax(-1).detach()
    return (p + (scores - scores.detach()) * p * (1 - p)) @ v


def constant_variance(x, shape, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.detach().square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


def lost_branch(layer, x, block=torch.nn.TransformerEncoderLayer._ff_block):
    return block(layer, x.detach())


FAULTS = {
    "softmax-backward": (functional, "scaled_dot_product_attention", diagonal_softmax),
    "norm-backward": (functional, "layer_norm", constant_variance),
    "branch-gradient-lost": (torch.nn.TransformerEncoderLayer, "_ff_block", lost_branch),
}


def planted(cause):
    return mock.patch.object(*FAULTS[cause])


def faulty(cause, precision, seed):
    torch.set_num_threads(1)
    counts = Counter()
    shapes = {"kind": "encoder_layer", "query_len": 9, "head_dim": 4, "values": "normal", "gradients": True}
    for settings, _ in regimes.examples(20, seed, precision=precision, **shapes):
        arrays = regimes.make_arrays(settings | {"values": "normal"})
        with planted(cause):
            outputs = plain_torch.outputs(arrays, settings, getattr(torch, precision))
        result = torch_parity.check(arrays | outputs, **settings)
        counts.update(["cases", result.status, *(" + ".join(one.causes) for one in result.explanations[:1])])
    return counts


def main(first_seed=0):
    seeds = itertools.count(first_seed)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        print("| Source | Precision | Passed | Inconclusive | False alarms |\n|---|---|---|---|---|")
        for source, precision in itertools.product(("torch", "JAX"), regimes.PRECISIONS):
            counts = sum(
                pool.map(correct, itertools.repeat(source), itertools.repeat(precision), KINDS, seeds), Counter()
            )
            alarms = counts["fail"] + counts["error"]
            print(f"| {source} | {precision} | {counts['pass']} | {counts['inconclusive']} | {alarms} |", flush=True)
        print("\n| Fault | Cases | Caught | Named |\n|---|---|---|---|")
        for cause in FAULTS:
            counts = sum(pool.map(faulty, itertools.repeat(cause), regimes.PRECISIONS, seeds), Counter())
            print(f"| `{cause}` | {counts['cases']} | {counts['fail']} | {counts[cause]} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
