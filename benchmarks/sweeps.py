"""How well sweeps pass correct code, find planted faults, and shrink them: python benchmarks/sweeps.py [PART...]"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import kernel_variants
import plain_torch
import regimes
import variants
from torch_parity.sweeps.drawing import draws, plain_draws
from torch_parity.sweeps.kind_space import make_space
from torch_parity.sweeps.runner import running
from torch_parity.sweeps.subjects import make_subject
from torch_parity.sweeps.sweep import run_sweep

SEEDS = int(os.environ.get("SEEDS", "20"))
KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder", "decoder")
MINIMUM = {"batch": 0, "query_len": 1, "key_len": 1, "num_heads": 1, "head_dim": 1, "dim_feedforward": 1}


def sweep(command, seed, options):
    fixed = {key: value for key, value in options.items() if key != "vary"}
    space = make_space({"gradients": False, **fixed}, options.get("vary", ()), "the benchmark")
    with tempfile.TemporaryDirectory() as save:
        subject = make_subject(command, timeout=60, self_export=False)
        return run_sweep(subject, space, examples=100, seed=seed, save=save, diagnose=True, rerun=str)


def sweeps(pool, command, seeds, **options):
    return list(pool.map(sweep, itertools.repeat(command), range(seeds), itertools.repeat(options)))


def passes(results):
    print(*(f"{result}\n" for result in results if not result), end="", file=sys.stderr)
    vague, drawn = sum(one.inconclusive for one in results), sum(one.examples + one.inconclusive for one in results)
    return f"{sum(map(bool, results))} of {len(results)} | {vague} of {drawn:,}"


def finds(results, fault):
    found = [result for result in results if result.failure]
    claims = Counter(next((one.causes for one in r.failure.result.explanations), ()) for r in found)
    named, needed = claims[(fault.cause,)], [result.examples for result in found] or [0]
    cells = [len(found), f"{statistics.median(needed):g}, {max(needed)}", named if fault.cause else ""]
    return " | ".join(map(str, [*cells, len(found) - named - claims[()]]))


def correct(pool, program):
    print("| Precision | Sweeps that passed | Inconclusive examples |\n|---|---|---|")
    for precision, seeds in ("float32", SEEDS), ("float16", 3), ("bfloat16", 3):
        results = [one for kind in KINDS for one in sweeps(pool, [program], seeds, kind=kind, precision=precision)]
        print(f"| {precision} | {passes(results)} |")


def faults(pool, program):
    print("| Fault | Found | Examples until found: median, most | Named | Wrongly named | Smallest case | Reached |")
    print("|---|---|---|---|---|---|---|")
    for name, fault in variants.FAULTS.items():
        results = sweeps(pool, variants.command(program, name), SEEDS, kind=fault.kind, **dict(fault.options))
        wanted, shapes = MINIMUM | dict(fault.smallest), [result.failure.shape for result in results if result.failure]
        reached = sum(all(shape.get(key, size) == size for key, size in wanted.items()) for shape in shapes)
        smallest = " ".join(f"{key}={size}" for key, size in fault.smallest)
        print(f"| {name} | {finds(results, fault)} | {smallest} | {reached if smallest else ''} |", flush=True)


def kernels(pool, program):
    tiled = kernel_variants.build(program.parent / "tiled")
    subjects = {"torch's fused kernel": (plain_torch.fused_attention, ()), "the example": ([tiled], ())}
    subjects["the example, with every feature varied"] = [tiled], kernel_variants.FEATURES
    print("| Subject | Precision | Sweeps that passed | Inconclusive examples |\n|---|---|---|---|")
    for (title, (subject, vary)), precision in itertools.product(subjects.items(), regimes.PRECISIONS):
        results = sweeps(pool, subject, SEEDS // 2, kind="attention", precision=precision, vary=vary)
        print(f"| {title} | {precision} | {passes(results)} |", flush=True)

    print(
        "\n| Fault | Varied | Found | Examples until found: median, most | Named | Wrongly named |\n" + "|---" * 6 + "|"
    )
    for name, fault in kernel_variants.FAULTS.items():
        results = sweeps(pool, variants.command(tiled, name), SEEDS, kind=fault.kind, vary=fault.vary)
        print(f"| {name} | {' '.join(fault.vary)} | {finds(results, fault)} |", flush=True)


def neighbours(command, result, options):
    """For each neighbour that the sweep says passes: whether it fails on other values."""
    failure, failed = result.failure, []
    for number, (key, value) in enumerate(failure.passes_with.items()):
        shape = {name: size for name, size in failure.shape.items() if name != "values"} | {key: value}
        if options["kind"] == "encoder_layer":
            del shape["key_len"]
        space = make_space({"gradients": False, **options, **shape}, (), "the benchmark")
        with running(make_subject(command, 60, False), space, 1) as runner:
            fresh = itertools.islice(plain_draws(space, 10**6 + 10 * result.seed + number), 1, 6)
            failed += [runner.one(draw).failed for draw in fresh]
    return failed


def boundaries(pool, program):
    tiled = kernel_variants.build(program.parent / "tiled")
    every = {name: (tiled, fault) for name, fault in kernel_variants.SHAPE_FAULTS.items()}
    every |= {name: (program, variants.FAULTS[name]) for name in ("vector-tail", "tile-edge", "unstable-softmax")}
    print(
        "| Fault | Found | Within 2 keys of its boundary | Sizes named as equal | Neighbours' fresh draws that fail |"
    )
    print("|---" * 5 + "|")
    for name, (built, fault) in every.items():
        command, options = variants.command(built, name), {"kind": fault.kind, **dict(fault.options)}
        found = [result for result in sweeps(pool, command, SEEDS, **options) if result.failure]
        boundary = dict(fault.smallest).get("key_len")
        near = sum(abs(one.failure.shape["key_len"] - boundary) <= 2 for one in found) if boundary else ""
        equal = sum(bool(one.failure.equal_sizes) for one in found)
        failed = [
            f
            for fresh in pool.map(neighbours, itertools.repeat(command), found, itertools.repeat(options))
            for f in fresh
        ]
        print(f"| {name} | {len(found)} | {near} | {equal} | {sum(failed)} of {len(failed)} |", flush=True)


def timing(pool, program):
    slow = ["sh", "-c", 'sleep 1.5; exec "$@"', "sh"]
    runs = {
        "plain, passing": ["--", program],
        "1.5 s to start, persistent, passing": ["--persistent", "--", *slow, program],
        "the same, failing at a tile's edge": ["--persistent", "--", *slow, *variants.command(program, "tile-edge")],
    }
    print("| Sweep of the C++ attention, by the command | Median seconds | Most |\n|---|---|---|")
    for title, words in runs.items():
        seconds = []
        for seed in range(5):
            start = time.perf_counter()
            command = [sys.executable, "-m", "torch_parity", "sweep", f"--seed={seed}", *words]
            done = subprocess.run(command, capture_output=True, cwd=program.parent, check=False)
            assert done.returncode == ("failing" in title), done
            seconds.append(time.perf_counter() - start)
        print(f"| {title} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |", flush=True)


def shapes(pool, program):
    features = {
        "unbatched": lambda s: s["batch"] == 0,
        "a length of 1": lambda s: 1 in (s["query_len"], s["key_len"]),
        "B, H, D, L and S all different": lambda s: (
            len({s[key] for key in MINIMUM if key in s}) == 5 and s["batch"] > 1
        ),
        "an odd head size": lambda s: s["head_dim"] % 2,
        "S within 1 of 8, 16, 32 or 64": lambda s: any(abs(s["key_len"] - edge) <= 1 for edge in (8, 16, 32, 64)),
        "S over 64": lambda s: s["key_len"] > 64,
        "L or S over 128": lambda s: max(s["query_len"], s["key_len"]) > 128,
        "L equals H, above 1": lambda s: s["query_len"] == s["num_heads"] > 1,
        "more than 8 heads": lambda s: s["num_heads"] > 8,
        "small values": lambda s: s["values"] == "small",
        "overflowing scores": lambda s: s["values"] == "large",
    }
    space = make_space({"kind": "mha", "gradients": False}, {}, "the benchmark")
    runs = [[choice for choice, _ in itertools.islice(draws(space, seed), 100)] for seed in range(SEEDS)]
    print("| Of 100 attention examples | Mean | Fewest |\n|---|---|---|")
    for words, has in features.items():
        counts = [sum(bool(has(choice)) for choice in run) for run in runs]
        print(f"| {words} | {statistics.mean(counts):.0f} | {min(counts)} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shapes, correct, faults, kernels, boundaries, timing)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(2, initializer=torch.set_num_threads, initargs=[1]) as workers,
    ):
        built = variants.build(Path(scratch))
        for title in sys.argv[1:] or parts:
            parts[title](workers, built)
            print(flush=True)
