"""The real llama.cpp: python benchmarks/llama_cpp.py PREFIX [architectures|correct|faults|speed]

PREFIX holds llama.cpp's bin, include and lib, as `micromamba create -p PREFIX -c conda-forge llama.cpp` makes them.
"""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import tiny_models
import torch_parity
from gguf_files import write_gguf
from models import ROOT, SMOL, TEXT

TYPES = "F16", "Q8_0", "Q4_0", "Q4_K_M"
LENGTHS = 4, 9, 17, 32, 33, 48, 64, 128, 200, 512
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
ARCHITECTURES = {
    "Llama": ("LlamaForCausalLM", {}),
    "Llama 3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "Mistral": ("MistralForCausalLM", {"sliding_window": None}),
    "Qwen2": ("Qwen2ForCausalLM", {}),
    "Qwen3 with YaRN": ("Qwen3ForCausalLM", {"rope_parameters": YARN, "max_position_embeddings": 256}),
    "Gemma": ("GemmaForCausalLM", {}),
    "Gemma 2": ("Gemma2ForCausalLM", {"query_pre_attn_scalar": 32}),
    "Gemma 3": ("Gemma3ForCausalLM", {"query_pre_attn_scalar": 32, "num_hidden_layers": 7, "layer_types": None}),
    "Phi-3": ("Phi3ForCausalLM", {"sliding_window": None}),
}


class Engine:
    def __init__(self, prefix, scratch):
        self.prefix, self.scratch, self.program = Path(prefix), Path(scratch), Path(scratch, "export")
        flags = ["-std=c++17", "-O1", "-I", torch_parity.include_dir(), "-I", self.prefix / "include"]
        flags += ["-L", self.prefix / "lib", f"-Wl,-rpath,{self.prefix / 'lib'}", "-lllama", "-lggml", "-lggml-base"]
        _run("c++", ROOT / "examples/llama.cpp/export.cpp", *flags, "-o", self.program)

    def files(self, name, types=TYPES, **options):
        """SmolLM2 in each type."""
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
        paths = {kind: self.scratch / f"{name}-{kind}.gguf" for kind in TYPES}
        write_gguf(model, paths["F16"], "F16", **options)
        for kind in set(types) - {"F16"}:
            _run(self.prefix / "bin/llama-quantize", paths["F16"], paths[kind], kind)
        return {kind: paths[kind] for kind in types}

    def checks(self, running, stated, ids, *flags, ignoring=([], ["hidden_states.*"])):
        """With hidden states and without. llama.cpp runs one file, and the case names the other."""
        with tempfile.TemporaryDirectory() as folder:
            _run(self.program, running, folder, *flags, *ids)
            return [
                torch_parity.check(folder, include=[stated], ignore=ignored, diagnose=False) for ignored in ignoring
            ]


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def prompt(number, length):
    """Prose, Python or C++, from some way into a text."""
    texts = [TEXT, *((ROOT / name).read_text() for name in ("docs/verdict.md", "benchmarks/plain_torch.py"))]
    texts += [(ROOT / "examples/cpp/transformer.h").read_text()]
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)((texts[number % 4] * 5)[:6000]).input_ids
    return ids[11 * number :][:length]


def architectures(engine, pool):
    print("| Tiny random model | F16 | Q8_0 |\n|---|---|---|")
    for title, (name, options) in ARCHITECTURES.items():
        model, cells = tiny_models.tiny(name, **SIZES | options), []
        for kind in "F16", "Q8_0":
            path = write_gguf(model, engine.scratch / "tiny.gguf", kind)
            results = engine.checks(
                path, path, [(7 * n * n + 3) % tiny_models.VOCABULARY for n in range(40)], "--no-blas"
            )
            cells.append(", ".join(f"{one.status} {one.score or 0:.2f} {one.error}".strip() for one in results))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def _correct(engine, path, number, flags):
    return engine.checks(path, path, prompt(number, LENGTHS[number]), *flags)


def correct(engine, pool):
    print("| Type | With hidden states | Highest score | Logits alone | Highest score |\n|---|---|---|---|---|")
    for kind, path in engine.files("right").items():
        runs = itertools.product(range(len(LENGTHS)), (["--no-blas"], ["--no-flash"]))
        pairs = [job.result() for job in [pool.submit(_correct, engine, path, *run) for run in runs]]
        print(*(f"{one}\n" for pair in pairs for one in pair if not one), end="", file=sys.stderr)
        cells = [
            f"{dict(Counter(one.status for one in side))} | {max(one.score for one in side):.2f}"
            for side in zip(*pairs, strict=True)
        ]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


def faults(engine, pool):
    print("| Fault | Type | Status, and the highest score of a layer |\n|---|---|---|")
    right = engine.files("right")
    planted = {
        "rotary base halved": {"metadata": {"rope.freq_base": 5e4}},
        "no q/k permutation": {"permutes": False},
        "eps 1e-6 for 1e-5": {"metadata": {"attention.layer_norm_rms_epsilon": 1e-6}},
        "one matrix 2% too large": {"edit": lambda tensors: tensors["blk.9.ffn_down.weight"].__imul__(1.02)},
    }
    for title, options in planted.items():
        files = engine.files("wrong", **options)
        jobs = {
            kind: pool.submit(engine.checks, path, right[kind], prompt(0, 128), "--no-blas", ignoring=[["logits"]])
            for kind, path in files.items()
        }
        for kind, job in jobs.items():
            print(
                f"| {title} | {kind} | {' | '.join(f'{one.status} {one.score:.2f}' for one in job.result())} |",
                flush=True,
            )


def speed(engine, pool):
    (path,) = engine.files("right", ["Q8_0"]).values()
    _run(engine.program, path, engine.scratch / "case", "--no-blas", *prompt(0, 32))
    # A child's peak memory counts its parent's, so a small process starts the check.
    subprocess.run(
        ["time", "-f", "%e s, %M KiB", sys.executable, "-m", "torch_parity", "check", engine.scratch / "case"],
        check=True,
    )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    context = torch.multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(2, context, initializer=torch.set_num_threads, initargs=[1]) as workers,
    ):
        built = Engine(sys.argv[1], scratch)
        for part in sys.argv[2:] or ["architectures", "correct", "faults", "speed"]:
            globals()[part](built, workers)
