"""Runs a pretrained GPT-2 or Llama with transformers, and exports it as a case.

    python examples/gpt2/export.py build/gpt2
    parity check build/gpt2

transformers stands in here for your own port. `--wrong-gelu 7` plants a bug in it, to see a failure.
"""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SENTENCE = "The keys to the cabinet are on the table, where the cat sleeps."


def load(name, dtype="float32", attention="eager"):
    options = {"dtype": getattr(torch, dtype), "attn_implementation": attention}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).eval()


def use_erf_gelu(model, blocks):
    for block in blocks:
        model.transformer.h[block].mlp.act = torch.nn.GELU()


@torch.no_grad()
def run(model, ids, *, layers=True):
    """The outputs, under the names that a case gives them."""
    maps = layers and model.config._attn_implementation == "eager"  # the other kernels keep no probabilities
    found = model.base_model(ids, output_hidden_states=layers, output_attentions=maps)
    outputs = {"input_ids": ids, "y": found.last_hidden_state}
    if layers:
        outputs["logits"] = model.lm_head(found.last_hidden_state)
        outputs |= {f"hidden_states.{n}": state for n, state in enumerate(found.hidden_states)}
        outputs |= {f"attentions.{n}": weights for n, weights in enumerate(found.attentions or ())}
    return outputs


def save(outputs, folder):
    save_file({name: tensor.contiguous().clone() for name, tensor in outputs.items()}, folder / "outputs.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", default=SENTENCE)
    parser.add_argument("--wrong-gelu", type=int, nargs="+", default=[], metavar="BLOCK", help="use erf GELU in these")
    arguments = parser.parse_args()

    model, tokenizer = load(arguments.model), transformers.AutoTokenizer.from_pretrained(arguments.model)
    model.save_pretrained(arguments.folder)
    use_erf_gelu(model, arguments.wrong_gelu)
    ids = tokenizer(arguments.text, return_tensors="pt").input_ids
    save(run(model, ids), arguments.folder)
    labels = [tokenizer.decode(token).replace("\n", "\\n") for token in ids[0]]
    (arguments.folder / "tokens.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
