"""The script that a careful user writes by hand, for a folder with a saved GPT-2, input_ids.npy and y.npy."""

import sys

import numpy as np
import torch
from transformers import GPT2Model

folder = sys.argv[1]
ids, y = (torch.from_numpy(np.load(f"{folder}/{name}.npy")) for name in ("input_ids", "y"))
with torch.no_grad():
    assert torch.allclose(y, GPT2Model.from_pretrained(folder)(ids).last_hidden_state, rtol=1e-3, atol=1e-3)
