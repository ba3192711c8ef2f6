"""How well sweeps pass correct code, find planted faults, and shrink them: python benchmarks/sweeps.py [PART...]"""

import itertools
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import variants
from torch_parity.sweeps.drawing import draws
from torch_parity.sweeps.space import make_space
from torch_parity.sweeps.subjects import make_subject
from torch_parity.sweeps.sweep import run_sweep

SEEDS = 20
KINDS = ("mha", "encoder_layer", "decoder_layer", "encoder", "decoder")
MINIMUM = {"batch": 0, "query_len": 1, "key_len": 1, "num_heads": 1, "head_dim": 1, "dim_feedforward": 1}


def sweep(command, seed, options):
    space = make_space({"gradients": False, **options}, {}, "the benchmark")
    with tempfile.TemporaryDirectory() as save:
        subject = make_subject(command, timeout=60, self_export=False)
        return run_sweep(subject, space, examples=100, seed=seed, save=save, diagnose=True, rerun=str)


def sweeps(pool, command, seeds, **options):
    return list(pool.map(sweep, itertools.repeat(command), range(seeds), itertools.repeat(options)))


def correct(pool, program):
    print("| Precision | Sweeps that passed | Inconclusive examples |\n|---|---|---|")
    for precision, seeds in ("float32", SEEDS), ("float16", 3), ("bfloat16", 3):
        results = [one for kind in KINDS for one in sweeps(pool, [program], seeds, kind=kind, precision=precision)]
        vague, drawn = sum(one.inconclusive for one in results), sum(one.examples + one.inconclusive for one in results)
        print(f"| {precision} | {sum(map(bool, results))} of {len(results)} | {vague} of {drawn:,} |")
        print(*(f"{result}\n" for result in results if not result), end="", file=sys.stderr)


def faults(pool, program):
    print("| Fault | Found | Examples until found: median, most | Named | Wrongly named | Smallest case | Reached |")
    print("|---|---|---|---|---|---|---|")
    for name, fault in variants.FAULTS.items():
        results = sweeps(pool, variants.command(program, name), SEEDS, kind=fault.kind, **dict(fault.options))
        found = [result for result in results if result.failure]
        claims = Counter(next((one.causes for one in r.failure.result.explanations), ()) for r in found)
        named = claims[(fault.cause,)]
        wanted = MINIMUM | dict(fault.smallest)
        reached = sum(all(r.failure.shape.get(key, size) == size for key, size in wanted.items()) for r in found)
        needed = [result.examples for result in found] or [0]
        cells = [name, len(found), f"{statistics.median(needed):g}, {max(needed)}", named if fault.cause else ""]
        cells += [len(found) - named - claims[()], " ".join(f"{key}={size}" for key, size in fault.smallest)]
        print("| " + " | ".join(map(str, [*cells, reached if fault.smallest else ""])) + " |", flush=True)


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
    parts = {part.__name__: part for part in (shapes, correct, faults)}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2) as workers:
        built = variants.build(Path(scratch))
        for title in sys.argv[1:] or parts:
            parts[title](workers, built)
            print(flush=True)
