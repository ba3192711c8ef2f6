"""The folders of cases that the speed benchmark times. Their outputs come from torch, or for Llama from the package."""

import numpy as np
import torch

import models
import plain_torch
import torch_parity
from torch_parity.formats.stored import to_numpy
from torch_parity.sweeps.example import Example, make_arrays
from torch_parity.sweeps.kind_space import make_space

SMALL = {"batch": range(1, 5), "query_len": range(3, 13), "key_len": range(3, 13), "head_dim": range(2, 7)}
SMALL |= {"dim_feedforward": range(8, 40), "num_layers": [2], "vocab_size": [50]}
CLASSIC = {"linear1": "1.0", "linear2": "1.2", "norm1.weight": "0.gamma", "norm1.bias": "0.beta"}
CLASSIC |= {"norm2.weight": "2.gamma", "norm2.bias": "2.beta"}


def examples(count, faults=({},), **fixed):
    """Small shapes that differ from case to case. Each fault is a setting that the implementation has wrong."""
    rng = np.random.default_rng(count)
    fixed = {"kind": "encoder_layer", "gradients": False, "values": "normal", "num_heads": 3} | fixed
    space = make_space(fixed, {key: list(SMALL[key]) for key in SMALL.keys() - fixed}, "the benchmark")
    for seed in range(count):
        settings = space.settings(space.draw(lambda options: options[rng.integers(len(options))])) | {"seed": seed}
        arrays = make_arrays(settings)
        if settings["kind"] == "llama":
            outputs = {"y": torch_parity.reference_outputs(arrays, **settings)["y"].astype(np.float32)}
        elif settings["kind"] == "attention":
            outputs = plain_torch.fused_attention(arrays, settings)
        else:
            wrong = settings | faults[seed % len(faults)]
            outputs = plain_torch.outputs(arrays, wrong, getattr(torch, settings["precision"]))
        yield Example(settings, arrays | {name: to_numpy(array) for name, array in outputs.items()})


def classic(folder, count):
    (folder / "parity.toml").write_text("num_heads = 3\n")
    for number, (_, arrays) in enumerate(examples(count)):
        (case := folder / f"{number:05}").mkdir()
        for name in "xy":
            np.save(case / f"{name}.npy", arrays.pop(name))
        attention = {name.removeprefix("self_attn."): arrays.pop(name) for name in list(arrays) if "attn" in name}
        np.savez(case / "attn.npz", **attention)
        for ours, theirs in CLASSIC.items():
            arrays = {name.replace(ours, theirs): array for name, array in arrays.items()}
        np.savez(case / "ff.npz", **arrays)


def loose(folder, count, **options):
    for number, example in enumerate(examples(count, **options)):
        example.write(folder / f"{number:05}")


def gpt2(folder, tokens):
    model = models.EXPORT["load"](models.GPT2)
    model.save_pretrained(folder)
    for name, tensor in models.EXPORT["run"](model, models.token_ids(models.GPT2, tokens), layers=False).items():
        np.save(folder / f"{name}.npy", tensor.numpy())


def long_layer(folder, length):
    """Causal, with padding on the right, so that the rows that count need no mask but the causal one."""
    shape = {"batch": 1, "query_len": length, "num_heads": 12, "head_dim": 8, "dim_feedforward": 384}
    ((settings, arrays),) = examples(1, is_causal=True, **shape)
    padding = np.arange(length)[None] >= length * 0.9
    Example(settings | {"key_padding_mask": "bool"}, arrays | {"key_padding_mask": padding}).write(folder)


def causal_kernel(folder, length):
    """Bare attention in float16, with B=2, H=8 and D=64."""
    generator = torch.Generator().manual_seed(length)
    tensors = {name: torch.randn(2, 8, length, 64, generator=generator).half() for name in "qkv"}
    tensors["y"] = torch.nn.functional.scaled_dot_product_attention(*tensors.values(), is_causal=True)
    (folder / "parity.toml").write_text("is_causal = true\n")
    for name, tensor in tensors.items():
        np.save(folder / f"{name}.npy", tensor.numpy())
