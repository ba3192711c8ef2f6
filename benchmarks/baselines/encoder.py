"""The test that a careful user writes by hand. CASES names a folder of encoder layers in the classic layout."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.mark.parametrize("folder", sorted(Path(os.environ["CASES"]).glob("*/")), ids=lambda folder: folder.name)
def test_encoder_layer(folder):
    with np.load(folder / "attn.npz") as attn, np.load(folder / "ff.npz") as ff:
        weights = {
            "self_attn.in_proj_weight": np.concatenate([attn[f"w_{part}.weight"] for part in "qkv"]),
            "self_attn.in_proj_bias": np.concatenate([attn[f"w_{part}.bias"] for part in "qkv"]),
            "self_attn.out_proj.weight": attn["w_o.weight"],
            "self_attn.out_proj.bias": attn["w_o.bias"],
            "linear1.weight": ff["1.0.weight"],
            "linear1.bias": ff["1.0.bias"],
            "linear2.weight": ff["1.2.weight"],
            "linear2.bias": ff["1.2.bias"],
            "norm1.weight": ff["0.gamma"],
            "norm1.bias": ff["0.beta"],
            "norm2.weight": ff["2.gamma"],
            "norm2.bias": ff["2.beta"],
        }
    x, y = (torch.from_numpy(np.load(folder / name)) for name in ("x.npy", "y.npy"))
    layer = torch.nn.TransformerEncoderLayer(x.shape[-1], 3, len(weights["linear1.bias"]), batch_first=True).eval()
    layer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    with torch.no_grad():
        torch.testing.assert_close(y, layer(x))
