"""False alarms and misses of five rules, on cases that the C++ example computes.

python benchmarks/accuracy.py [FIRST_SEED] [GROUP...]
"""

import functools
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

SWEEP = "a sweep's shapes"
KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder", "decoder")
# For each kind, and for each fault. The extreme groups are slow, so they have fewer, and no stacks.
SHAPES, FAULTY_SHAPES, EXTREME_SHAPES, FAULTY_EXTREME_SHAPES = 50, 20, 3, 2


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


def examples(group, counts, seed, **fixed):
    if group == SWEEP:
        return regimes.examples(counts[0], seed, **fixed)
    return regimes.extreme_examples(group, counts[1], seed, **fixed)


def correct(program, group, precision, kind, seed):
    counts = Counter()
    for example in examples(group, (SHAPES, EXTREME_SHAPES), seed, kind=kind, precision=precision):
        outputs = [computed(variants.command(program, name), example) for name in variants.CORRECT]
        for result, accepted in verdicts(example, outputs):
            counts.update(["cases", *(name for name in RULES if name not in accepted)])
            counts.update({"fail": ["torch-parity"], "pass": []}.get(result.status, [result.status]))
            if result.status in ("fail", "error"):
                print(example.settings, result, sep="\n", file=sys.stderr)
    return counts


def is_changed(example, y, clean):
    """By more than two units in the last place of the largest value, outside padded rows."""
    effect = np.nan_to_num(abs(y - clean), nan=np.inf)
    padding = example.arrays.get("key_padding_mask" if "x" in example.arrays else "tgt_key_padding_mask")
    if padding is not None:
        effect = effect[padding == 0]
    return effect.max() > 2 * torch.finfo(getattr(torch, example.settings["precision"])).eps * abs(clean).max()


def faulty(program, group, precision, name, seed):
    """A fault counts in the cases where it changes the output."""
    counts, fault = Counter(), variants.FAULTS[name]
    options = {"kind": fault.kind, "precision": precision, **dict(fault.options)}
    drawn = examples(group, (FAULTY_SHAPES, FAULTY_EXTREME_SHAPES), seed, **options)
    for example, way in zip(drawn, itertools.cycle(["sequential", "eight-lanes", "double-sums"])):
        y, clean = (computed(variants.command(program, *names), example) for names in ([way, name], [way]))
        if not is_changed(example, y, clean):
            continue
        # Until it overflows, or underflows and loses digits, this is the same function with other roundings.
        if fault.cause == "softmax-unstable" and abs(y - clean).max() < abs(clean).max() / 100:
            continue
        for result, accepted in verdicts(example, [y]):
            counts.update(["cases", *accepted])
            counts.update({"fail": [], "pass": ["torch-parity"]}.get(result.status, [result.status]))
            if result:
                values = regimes.regime_of(example.settings["seed"])
                print(f"missed {name} ({way}, {values}); so did {accepted}:", result, file=sys.stderr)
    return counts


def main(first_seed=0, *groups):
    rules = "torch-parity", "inconclusive", *RULES
    print(f"| Cases | Precision | Correct / faulty | {' | '.join(rules)} |\n{'|---' * (3 + len(rules))}|")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(2, initializer=torch.set_num_threads, initargs=[1]) as pool,
    ):
        program, seeds = variants.build(Path(scratch)), itertools.count(int(first_seed))
        for group, precision in itertools.product(groups or (SWEEP, *regimes.EXTREMES), regimes.PRECISIONS):
            good, bad = (
                sum(pool.map(functools.partial(job, program, group, precision), items, seeds), Counter())
                for job, items in [(correct, KINDS if group == SWEEP else KINDS[:3]), (faulty, variants.FAULTS)]
            )
            cells = [f"{good[rule]:,} / {bad[rule]}" for rule in ("cases", *rules)]
            print(f"| {group} | {precision} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
