"""False alarms and misses of five rules, on cases that the C++ example computes: python benchmarks/accuracy.py"""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import plain_torch
import regimes
import torch_parity
import variants

KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder", "decoder")
SHAPES_PER_KIND, SHAPES_PER_FAULT = 50, 20


def assert_close(y, own, exact):
    try:
        torch.testing.assert_close(y.to(own.dtype), own)
    except AssertionError:
        return False
    return True


def ggml(y, own, exact):
    return ((y - exact) ** 2).sum() / (exact**2).sum() <= (1e-7 if own.dtype == torch.float32 else 5e-4)


# Each takes the output, torch's in the same precision, and torch's in float64.
RULES = {
    "`torch.allclose`": lambda y, own, exact: torch.allclose(y.to(own.dtype), own),
    "`torch.testing.assert_close`": assert_close,
    "ggml's rule": ggml,
    "FlashAttention's rule": lambda y, own, exact: (y - exact).abs().max() <= 2 * (own - exact).abs().max(),
}


def computed(command, example):
    with tempfile.TemporaryDirectory() as folder:
        example.write(folder)
        subprocess.run([*command, folder], check=True)
        return np.load(Path(folder) / "y.npy")


def verdicts(example, outputs):
    """For each output, our result and the rules that accept it."""
    arrays, settings = example.arrays, example.settings
    own, exact = (
        plain_torch.outputs(arrays, settings, getattr(torch, t))["y"] for t in (settings["precision"], "float64")
    )
    for y in outputs:
        result = torch_parity.check(arrays | {"y": y}, diagnose=False, **settings)
        yield result, [name for name, rule in RULES.items() if rule(torch.tensor(y).double(), own, exact)]


def correct(program, precision, kind, seed):
    counts = Counter()
    for example in regimes.examples(SHAPES_PER_KIND, seed, kind=kind, precision=precision):
        outputs = [computed(variants.command(program, name), example) for name in variants.CORRECT]
        for result, accepted in verdicts(example, outputs):
            counts.update(["cases", *(name for name in RULES if name not in accepted)])
            counts.update({"fail": ["torch-parity"], "pass": []}.get(result.status, [result.status]))
            if result.status in ("fail", "error"):
                print(example.settings, result, sep="\n", file=sys.stderr)
    return counts


def faulty(program, precision, name, seed):
    """A fault counts in the cases where it changes the output."""
    counts, fault = Counter(), variants.FAULTS[name]
    drawn = regimes.examples(SHAPES_PER_FAULT, seed, kind=fault.kind, precision=precision, **dict(fault.options))
    for example, way in zip(drawn, itertools.cycle(["sequential", "eight-lanes", "double-sums"])):
        y, clean = (computed(variants.command(program, *names), example) for names in ([way, name], [way]))
        effect = np.nan_to_num(abs(y - clean), nan=np.inf).max()
        if effect <= 2 * torch.finfo(getattr(torch, precision)).eps * abs(clean).max():
            continue
        for result, accepted in verdicts(example, [y]):
            counts.update(["cases", *accepted])
            counts.update({"fail": [], "pass": ["torch-parity"]}.get(result.status, [result.status]))
    return counts


def main(first_seed=0):
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(2, initializer=torch.set_num_threads, initargs=[1]) as pool,
    ):
        program, seeds = variants.build(Path(scratch)), itertools.count(first_seed)

        def total(job, precision, items):
            return sum(pool.map(job, itertools.repeat(program), itertools.repeat(precision), items, seeds), Counter())

        found = {p: (total(correct, p, KINDS), total(faulty, p, variants.FAULTS)) for p in regimes.PRECISIONS}
    print(
        "| Rule | " + " | ".join(f"{p} ({good['cases']:,} / {bad['cases']})" for p, (good, bad) in found.items()) + " |"
    )
    print("|---" * (len(found) + 1) + "|")
    for rule in "torch-parity", "inconclusive", *RULES:
        print(f"| {rule} | " + " | ".join(f"{good[rule]:,} / {bad[rule]}" for good, bad in found.values()) + " |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
