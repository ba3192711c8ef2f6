"""What a user would write: python pretrained.py MODEL CASE"""

import json
import sys

import torch
import transformers
from safetensors.torch import load_file

model_folder, case_folder = sys.argv[1:]
with open(f"{model_folder}/config.json") as file:
    model = getattr(transformers, json.load(file)["architectures"][0]).from_pretrained(model_folder, dtype="float32")
arrays = load_file(f"{case_folder}/case.safetensors")
name = "logits" if "logits" in arrays else "last_hidden_state"
got = arrays.pop(name)
with torch.no_grad():
    print(torch.allclose(got.float(), model(**arrays)[name], atol=1e-3))
