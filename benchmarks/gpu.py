"""Verdicts on torch's own CUDA kernels and on tf32. It needs a GPU: python benchmarks/gpu.py [SEED [FOLDER]]

With a folder, each case of a kernel or layer that fails is saved there.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import plain_torch
import regimes
import tiny_models
import torch_parity
from torch_parity.formats.precision import storage_type
from torch_parity.sweeps.example import Example

BACKENDS = {
    "flash": (SDPBackend.FLASH_ATTENTION, ("float16", "bfloat16")),
    "memory-efficient": (SDPBackend.EFFICIENT_ATTENTION, regimes.PRECISIONS),
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, ("float16", "bfloat16")),
    "math": (SDPBackend.MATH, ("tf32", *regimes.PRECISIONS)),
}
LAYERS = ("mha", "encoder_layer", "decoder_layer", "encoder")
MODELS = (
    "BertModel",
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
    "Qwen3ForCausalLM",
    "T5ForConditionalGeneration",
    "ViTModel",
    "WhisperForConditionalGeneration",
)


@contextlib.contextmanager
def on_gpu(precision):
    """Gives the name of the type to compute in."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    with torch.device("cuda"), warnings.catch_warnings(action="ignore"):
        yield storage_type(precision)


def status_of(example, outputs, precision, keep, title):
    settings, arrays = example.settings | {"precision": precision}, example.arrays
    result = torch_parity.check(arrays | outputs, diagnose=False, **settings)
    if result.status in ("fail", "error"):
        print(title, regimes.regime_of(settings["seed"]), settings, result, sep="\n", file=sys.stderr)
        if keep:
            computed = {name: tensor.detach().float().cpu().numpy() for name, tensor in outputs.items()}
            Example(settings, arrays | computed).write(Path(keep) / f"{title}-{settings['seed']}")
    return result.status


def kernel(backend, precision, seed, keep):
    counts = Counter()
    for head_dim, gradients in itertools.product((16, 64, 128), (False, True)):
        fixed = {
            "kind": "attention",
            "precision": storage_type(precision),
            "head_dim": head_dim,
            "gradients": gradients,
        }
        examples = [
            *regimes.examples(15, seed, attn_mask="none", **fixed),
            *regimes.examples(10, seed + 1, **fixed),
            *regimes.examples(
                1, seed + 2, attn_mask="none", batch=1, num_heads=2, query_len=700, key_len=2048, **fixed
            ),
        ]
        seed += 3
        for example in examples:
            try:
                with on_gpu(precision), sdpa_kernel(BACKENDS[backend][0]):
                    outputs = plain_torch.fused_attention(example.arrays, example.settings)
            except RuntimeError as error:
                if "No available kernel" not in str(error):
                    raise
                continue  # the kernel does not take this shape or mask
            counts[status_of(example, outputs, precision, keep, backend)] += 1
    return counts


def layer(kind, precision, seed, keep):
    fixed = {"kind": kind, "precision": storage_type(precision)}
    examples = [
        *regimes.examples(40, seed, **fixed),
        *regimes.examples(20, seed + 1, gradients=True, **fixed),
    ]
    if kind != "encoder":
        examples += regimes.extreme_examples("wide layers", 2, seed + 2, **fixed)
        examples += regimes.extreme_examples("outlier channels", 4, seed + 3, **fixed)
    counts = Counter()
    for example in examples:
        with on_gpu(precision) as dtype:
            outputs = plain_torch.outputs(example.arrays, example.settings, getattr(torch, dtype))
        counts[status_of(example, outputs, precision, keep, kind)] += 1
    return counts


def model(name, precision, seed, keep):
    counts, tiny = Counter(), tiny_models.tiny(name, seed)
    for padded in False, True:
        inputs = tiny_models.inputs_for(tiny, seed, padded=padded)
        with on_gpu(precision) as dtype:
            moved = {key: tensor.cuda() for key, tensor in inputs.items()}
            outputs = tiny_models.outputs_of(tiny.cuda(), moved, dtype, states=padded)
        with tempfile.TemporaryDirectory() as folder:
            result = torch_parity.check(tiny_models.save(folder, tiny.cpu(), inputs | outputs), precision=precision)
        if not result:
            print(name, result, file=sys.stderr)
        counts[result.status] += 1
    return counts


def unstated_tf32(kind, seed):
    """Layers that compute in tf32, checked as float32."""
    counts = Counter()
    sizes = {"batch": 2, "query_len": 24, "num_heads": 4, "head_dim": 16, "dim_feedforward": 128, "values": "normal"}
    for settings, _ in regimes.examples(10, seed, kind=kind, precision="float32", **sizes):
        arrays = regimes.make_arrays(settings)
        with on_gpu("tf32"):
            outputs = plain_torch.outputs(arrays, settings)
        result = torch_parity.check(arrays | outputs, **settings)
        counts.update(cases=1, failed=result.status == "fail", naming_tf32="tf32" in result.message)
        if "tf32" not in result.message:
            print(result, file=sys.stderr)
    return counts


def main(first_seed, keep):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    seeds, rows = itertools.count(first_seed, 100), {}
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn"), torch.set_num_threads, [1]) as pool:
        for backend, (_, precisions) in BACKENDS.items():
            rows[f"{backend} attention"] = {
                precision: [pool.submit(kernel, backend, precision, next(seeds), keep)] for precision in precisions
            }
        for title, work, names in ("`torch.nn` layers", layer, LAYERS), ("transformers' models", model, MODELS):
            rows[title] = {
                precision: [pool.submit(work, name, precision, next(seeds), keep) for name in names]
                for precision in ("tf32", *regimes.PRECISIONS)
            }
        unstated = pool.map(unstated_tf32, LAYERS, seeds)

        print("| Subject | Precision | Passed | Inconclusive | False alarms |\n|---|---|---|---|---|")
        for title, by_precision in rows.items():
            for precision, jobs in by_precision.items():
                counts = sum((job.result() for job in jobs), Counter())
                alarms = counts["fail"] + counts["error"]
                print(f"| {title} | {precision} | {counts['pass']} | {counts['inconclusive']} | {alarms} |", flush=True)
        counts = sum(unstated, Counter())
    print(f"\ntf32 layers checked as float32: {dict(counts)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2] if sys.argv[2:] else None)
