"""Whether traces place faults that no cause describes: python benchmarks/traces.py [faults|gpt2]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import torch_parity
import variants
from torch_parity.sweeps.example import Example, make_arrays
from torch_parity.sweeps.kind_space import make_space
from variants import Edit

SEEDS = 20
# The example's functions get a last line that dumps their result, under a name that says nothing.
TRACING = """
#include <parity.h>
inline parity::Case* traced;
inline int layer_now, linear_now, norm_now;
template <class T> const T& dump(const T& t) {
  static unsigned n = 0;
  const std::string name = std::to_string(++n * 7919 % 1009);
  n % 2 ? traced->trace(name, t.data, {t.batch * t.length, t.width}) : traced->trace(name, t.data, {t.data.size()});
  return t;
}
"""
PLUMBING = {
    "namespace example {": TRACING + "namespace example {",
    "  return y;\n}": "  ++linear_now; return dump(y);\n}",
    "  return linear(config, weights.o, mixed);": "  dump(mixed);\n  return linear(config, weights.o, mixed);",
    "    }\n  }\n  return x;": "    }\n  }\n  ++norm_now; return dump(x);",
    "  return linear(config, layer.linear2": "  dump(hidden);\n  return linear(config, layer.linear2",
    "  return config.norm_first ? y": "  dump(y);\n  return config.norm_first ? y",
    "  const Tensor x = self_attention(config, layer, input": "  ++layer_now; linear_now = norm_now = 0;\n"
    "  const Tensor x = self_attention(config, layer, input",
    "  const auto precision =": "  traced = &c;\n  const auto precision =",
}
ROW = "dot(x.row(b, i), &layer.weight[out * x.width], x.width)"
NORMED = "norm.weight[e]"
ACTIVATED = "activate(config.activation, value)"
SUM = "x.data[i]"


def in_layer(anchor, number, text, condition="true"):
    return Edit(anchor, f"(layer_now == {number + 1} && {condition} ? {text} : {anchor})")


def in_linear(layer, place, text, anchor=ROW):
    return in_layer(anchor, layer, text, f"linear_now == {place}")


def row(x="x.row(b, i)", weight="out * x.width", count="x.width"):
    return f"dot({x}, &layer.weight[{weight}], {count})"


# Each fault, by the step that it is in.
FAULTS = {
    "layers.0.self_attn.w_q": in_linear(0, 0, row(count="x.width - 1")),
    "layers.0.self_attn.w_k": in_linear(0, 1, row(x="x.row(0, i)")),
    "layers.0.self_attn.w_v": in_linear(0, 2, row(weight="(out + 1) % y.width * x.width")),
    "layers.0.self_attn.weighted values": in_layer(variants.MIX_TERM, 0, "scores[j] * v.row(b, j / 2 * 2)[d]"),
    "layers.0.self_attn.w_o": in_linear(0, 3, "layer.bias[out / 2]", "layer.bias[out]"),
    "layers.0.self_attn.residual": in_layer(SUM, 0, "(i % 7 ? x.data[i] : 0.0f)", "linear_now == 4"),
    "layers.0.norm1": in_layer(NORMED, 0, "norm.weight[x.width - 1 - e]", "norm_now == 0"),
    "layers.0.linear1": in_linear(0, 4, row(weight="out * (x.width - 1)")),
    "layers.0.activation": in_layer(ACTIVATED, 0, "std::min(value * (value > 0), 1.0f)"),
    "layers.0.linear2": in_linear(0, 5, row(x="x.row(b, i / 2)")),
    "layers.0.norm2": in_layer("sum / x.width", 0, "sum / (x.width + 3)", "norm_now == 1"),
    "layers.1.self_attn.w_q": in_linear(1, 0, row(x="x.row(b, x.length - 1 - i)")),
    "layers.1.self_attn.w_k": in_linear(1, 1, f"(out == y.width - 1 ? 0.0f : {row()})"),
    "layers.1.self_attn.w_v": in_linear(1, 2, f"1.001f * {row()}"),
    "layers.1.self_attn.weighted values": in_layer(
        variants.SCORE, 1, "dot(q.row(b, i) + first, k.row(b, j), head_dim)"
    ),
    "layers.1.self_attn.w_o": in_linear(1, 3, f"std::abs({row()})"),
    "layers.1.linear1": in_linear(1, 4, f"(b == 1 && i == 2 && out == 3 ? 5.0f : {row()})"),
    "layers.1.linear2": in_linear(1, 5, row(count="x.width / 2")),
    "layers.1.feed_forward.residual": in_layer(SUM, 1, "x.data[i ^ (i + 1 < y.data.size())]", "linear_now == 6"),
}


def build(folder):
    edits = {str(number): (edit,) for number, edit in enumerate(FAULTS.values())}
    return variants.build_copy(folder, ["transformer.h", "subject.cpp"], edits, PLUMBING)


def traced_case(program, folder, number, seed, precision="float32"):
    rng = np.random.default_rng(seed)
    sizes = {
        "batch": 2,
        "query_len": rng.integers(5, 20),
        "num_heads": rng.integers(2, 5),
        "head_dim": rng.integers(3, 12),
    }
    fixed = {key: int(size) for key, size in sizes.items()} | {
        "dim_feedforward": int(rng.integers(16, 60)),
        "num_layers": 2,
    }
    fixed |= {"kind": "encoder", "gradients": False, "values": "normal", "activation": "gelu", "precision": precision}
    space = make_space(fixed | {"norm_first": bool(seed % 2)}, {}, "the benchmark")
    settings = space.settings(space.draw(lambda options: options[0])) | {"seed": seed}
    Example(settings, make_arrays(settings)).write(folder)
    variants.run(program, folder, str(number))
    return folder


def faults():
    print("| The fault is in | Seeds on which that step is named | With a known cause too |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        program = build(Path(scratch))
        for number, step in enumerate(FAULTS):
            folders = [traced_case(program, f"{scratch}/{number}-{seed}", number, seed) for seed in range(SEEDS)]
            results = [torch_parity.check(folder) for folder in folders]
            wrong = [one for one in results if not one.diagnosis.traces or one.diagnosis.traces.step != step]
            print(*(f"{one.path} {one.message}\n" for one in wrong), end="", file=sys.stderr)
            print(f"| {step} | {SEEDS - len(wrong)} | {sum(bool(one.explanations) for one in results)} |", flush=True)


def gpt2():
    import models

    model, traces = models.EXPORT["load"](models.GPT2), {}
    ids = models.token_ids(models.GPT2, 48)

    def keep(module, inputs, output):
        for value in (output[0] if isinstance(output, tuple) else output, *inputs[: type(module).__name__ == "Conv1D"]):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and len(traces) < 150:
                traces[f"t{len(traces)}"] = value.numpy().copy()

    for module in model.modules():
        if type(module).__name__ in ("Conv1D", "LayerNorm", "GPT2Block", "NewGELUActivation", "Embedding", "GPT2MLP"):
            module.register_forward_hook(keep)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        model.transformer.h[7].mlp.c_fc.weight[-1] = 0  # the loop over the inputs stops one short
        np.savez(f"{folder}/case.npz", input_ids=ids, logits=model(ids).logits)
        np.savez(f"{folder}/trace.npz", **traces)
        start = time.perf_counter()
        result = torch_parity.check(folder)
        print(f"{len(traces)} traces, {time.perf_counter() - start:.1f} s: {result.message}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["faults", "gpt2"]:
        globals()[part]()
