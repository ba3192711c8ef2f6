"""Real checkpoints, which it downloads, from end to end: python benchmarks/pretrained.py [verdicts|speed|billion]"""

import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import save_file

import torch_parity
from models import token_ids

MINILM, WHISPER, T5, VIT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
)
TANH_GELU = torch.nn.GELU("tanh")
# A module that holds an activation, and what takes its place.
FAULTS = {
    MINILM: ("encoder.layer.3.intermediate.intermediate_act_fn", TANH_GELU),
    WHISPER: ("model.encoder.layers.2.activation_fn", TANH_GELU),
    T5: ("decoder.block.4.layer.2.DenseReluDense.act", torch.nn.GELU()),
    VIT: ("vit.layers.7.mlp.activation_fn", TANH_GELU),
}
BASELINE = Path(__file__).parent / "baselines" / "pretrained.py"


def snapshot(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def load(name, dtype="float32"):
    config = transformers.AutoConfig.from_pretrained(snapshot(name))
    return getattr(transformers, config.architectures[0]).from_pretrained(snapshot(name), dtype=dtype)


def inputs_for(name):
    if name == VIT:  # smooth shapes with some grain
        rows, columns = torch.meshgrid(torch.arange(224.0), torch.arange(224.0), indexing="ij")
        waves = torch.stack([(rows / (9 + 7 * n)).sin() * (columns / (23 - 5 * n)).cos() for n in range(3)])
        return {"pixel_values": 0.8 * waves[None] + 0.1 * torch.randn(1, 3, 224, 224)}
    if name == WHISPER:  # eight seconds of a rising tone in noise, and then silence
        seconds = np.arange(8 * 16000) / 16000
        sound = 0.3 * np.sin(2 * np.pi * (200 + 90 * seconds) * seconds) + 0.02 * torch.randn(len(seconds)).numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(snapshot(name))
        features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
        return {"input_features": features, "decoder_input_ids": token_ids(snapshot(name), 24)}
    ids = token_ids(snapshot(name), 128)
    if name == T5:
        return {"input_ids": ids, "decoder_input_ids": torch.nn.functional.pad(ids[:, :31], (1, 0))}
    ids = ids.reshape(2, 64)
    mask = (torch.arange(64) < torch.tensor([[64], [45]])).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


@torch.no_grad()
def by_torch(model, inputs):
    outputs = model(**{name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    return {name: outputs[name] for name in ["logits" if "logits" in outputs else "last_hidden_state"]}


def by_onnx_runtime(inputs):
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    (state,) = session.run(["last_hidden_state"], {name: x.numpy() for name, x in inputs.items()})
    return {"last_hidden_state": torch.from_numpy(state)}


def write_case(folder, model_folder, arrays, precision="float32"):
    save_file({name: x.contiguous().clone() for name, x in arrays.items()}, f"{folder}/case.safetensors")
    Path(folder, "parity.toml").write_text(f'include = ["{model_folder}"]\nprecision = "{precision}"\n')
    return folder


def verdicts():
    print("| Model | Computed by | Status | Score | Seconds | Finding |\n|---|---|---|---|---|---|")
    for name, (path, activation) in FAULTS.items():
        inputs, model = inputs_for(name), load(name)
        if name == MINILM:
            runs = {("ONNX Runtime", "float32"): by_onnx_runtime(inputs)}
        else:
            runs = {("torch", dtype): by_torch(load(name, dtype), inputs) for dtype in ("float32", "bfloat16")}
        faulty = copy.deepcopy(model)
        faulty.set_submodule(path, activation, strict=True)
        runs["torch, with the fault", "float32"] = by_torch(faulty, inputs)
        for (engine, dtype), outputs in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                result = torch_parity.check(write_case(folder, snapshot(name), inputs | outputs, dtype))
            cells = name, f"{engine}, {dtype}", result.status, f"{result.score or 0:.2f}"
            print("|", " | ".join(cells), f"| {time.perf_counter() - start:.1f} | {result.message} |", flush=True)


def measured(*command):
    """Seconds, and the peak memory in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def export(name, dtype, folder):
    inputs = inputs_for(name)
    outputs = by_onnx_runtime(inputs) if name == MINILM else by_torch(load(name, dtype), inputs)
    write_case(folder, snapshot(name), inputs | outputs, dtype)


def speed():
    """This process stays small, since a child's peak memory counts its parent's."""
    print("| Model | Precision | Script | Check | Time | Memory |\n|---|---|---|---|---|---|")
    for name in FAULTS:
        for dtype in ["float32"] if name == MINILM else ["float32", "bfloat16"]:
            with tempfile.TemporaryDirectory() as folder:
                measured(__file__, "export", name, dtype, folder)
                script = min(measured(BASELINE, snapshot(name), folder) for _ in range(2))
                check = min(measured("-m", "torch_parity", "check", folder) for _ in range(2))
            sides = " | ".join(f"{seconds:.1f} s, {memory:.0f} MiB" for seconds, memory in (script, check))
            print(
                f"| {name} | {dtype} | {sides} | {check[0] / script[0]:.2f} | {check[1] / script[1]:.2f} |", flush=True
            )


def export_billion(folder):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 14, "num_attention_heads": 16}
    config = transformers.Qwen3Config(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"{model.num_parameters():,} parameters", file=sys.stderr)
    model.save_pretrained(f"{folder}/model")
    inputs = {"input_ids": torch.randint(config.vocab_size, (1, 32))}
    write_case(folder, "model", inputs | by_torch(model, inputs), "bfloat16")


def billion():
    with tempfile.TemporaryDirectory() as folder:
        measured(__file__, "export_billion", folder)
        seconds, memory = measured("-m", "torch_parity", "check", folder)
    print(f"A random Qwen3 in bfloat16 passes on 32 tokens in {seconds:.0f} s and {memory:.0f} MiB.")


if __name__ == "__main__":
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    for step in sys.argv[1:2] or ["verdicts", "speed", "billion"]:
        globals()[step](*sys.argv[2:])
