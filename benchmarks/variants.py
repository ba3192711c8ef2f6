"""Builds a copy of the C++ example in which other correct arithmetic, and faults, can be switched on by name.

The example itself stays clean: each entry replaces a piece of its text, in the copy, behind a run-time switch.
"""

import subprocess
from pathlib import Path
from typing import NamedTuple

import torch_parity

EXAMPLE = Path(__file__).parent.parent / "examples" / "cpp"


class Edit(NamedTuple):
    anchor: str
    text: str  # an expression to use in its place or, if it ends in ; or }, statements to run before it


class Fault(NamedTuple):
    edits: tuple[Edit, ...]
    kind: str = "mha"
    options: tuple[tuple[str, object], ...] = ()  # that a sweep needs to reach it
    cause: str = ""  # empty if no known cause describes it
    smallest: tuple[tuple[str, int], ...] = ()  # the dimensions of its smallest case that are not at their minimum
    vary: tuple[str, ...] = ()  # features that a sweep must vary to reach it


def fault(anchor: str, text: str, kind: str = "mha", cause: str = "", smallest=None, **options) -> Fault:
    return Fault((Edit(anchor, text),), kind, tuple(options.items()), cause, tuple((smallest or {}).items()))


DOT = "float sum = 0;\n  for (int i = 0; i < count; ++i)"
SOFTMAX = "float total = 0;"
SCALE = "1 / std::sqrt(static_cast<float>(head_dim))"
SCORE = "dot(q.row(b, i) + first, k.row(b, j) + first, head_dim)"
MIX_TERM = "scores[j] * v.row(b, j)[d]"
NORMALISE = "softmax(config, scores);"
MERGE = "return linear(config, weights.o, mixed);"
VARIANCE = "squares / x.width"
DEVIATION = "std::sqrt(variance + config.eps)"
ERF_GELU = "0.5f * x * (1 + std::erf(x * 0.70710678f))"
ENCODER, DECODER = "encoder_layer", "decoder_layer"

# Correct ways to do the arithmetic, besides the example's own sequential float sums.
CORRECT = {
    "sequential": (),
    "eight-lanes": (
        Edit(
            DOT,
            "float l[8] = {}; for (int i = 0; i < count; ++i) l[i % 8] += a[i] * b[i];"
            "return l[0] + l[4] + (l[2] + l[6]) + (l[1] + l[5] + (l[3] + l[7]));",
        ),
    ),
    "double-sums": (Edit(DOT, "double s = 0; for (int i = 0; i < count; ++i) s += double(a[i]) * b[i]; return s;"),),
    "one-pass-variance": (Edit(VARIANCE, "std::max(0.0f, dot(row, row, x.width) / x.width - mean * mean)"),),
    "log-sum-exp": (
        Edit(
            SOFTMAX,
            "float t = 0; for (float s : scores) t += std::exp(s - highest); t = highest + std::log(t);"
            "for (float& s : scores) s = config.store(std::exp(s - t)); return;",
        ),
    ),
    "online-softmax": (
        Edit(
            NORMALISE,
            "float top = -1e30f, t = 0, *out = mixed.row(b, i) + first;"
            "for (int j = 0; j < keys; ++j) {"
            "  const float next = std::max(top, scores[j]), keep = std::exp2((top - next) * 1.44269504f);"
            "  const float p = std::exp2((scores[j] - next) * 1.44269504f);"
            "  for (int d = 0; d < head_dim; ++d) out[d] = out[d] * keep + config.store(p) * v.row(b, j)[first + d];"
            "  t = t * keep + p; top = next; }"
            "for (int d = 0; d < head_dim; ++d) out[d] = config.store(out[d] / t);"
            "continue;",
        ),
    ),
}

FAULTS = {
    "no-scale": fault(SCALE, "1.0f", cause="score-scale"),
    "scale-by-width": fault(SCALE, "1 / std::sqrt(float(q.width))", cause="score-scale"),
    "unstable-softmax": fault("*std::max_element(scores.begin(), scores.end())", "0.0f", cause="softmax-unstable"),
    "key-for-value": fault("linear(config, weights.v, value)", "linear(config, weights.v, key)"),
    "interleaved-merge": fault(
        MERGE,
        "const Tensor m = mixed; for (size_t n = 0; n < m.data.size(); ++n) { const int e = n % m.width;"
        "mixed.data[n - e + e % head_dim * config.heads + e / head_dim] = m.data[n]; }",
        cause="heads-interleaved",
    ),
    "output-bias-dropped": fault(
        MERGE,
        "return linear(config, {weights.o.weight, std::vector<float>(q.width)}, mixed);",
        cause="bias-dropped",
    ),
    "causal-off-by-one": fault("j > i", "j > i + 1", cause="causal-offset", is_causal=True),
    "first-sample-padding": fault(
        "mask.padding[b * keys + j]", "mask.padding[j]", cause="mask-indexing", key_padding_mask="bool"
    ),
    "mask-scaled": fault(
        "mask.pairs[i * keys + j]", "mask.pairs[i * keys + j] * scale", cause="mask-scaled", attn_mask="additive"
    ),
    "eps-1e-6": fault(DEVIATION, "std::sqrt(variance + 1e-6f)", ENCODER, "norm-eps"),
    "eps-outside-root": fault(DEVIATION, "std::sqrt(variance) + config.eps", ENCODER, "norm-eps-outside-sqrt"),
    "unbiased-variance": fault(VARIANCE, "squares / std::max(1, x.width - 1)", ENCODER, "norm-unbiased-variance"),
    "no-centring": fault("sum / x.width", "0.0f", ENCODER, "norm-rms"),
    "tanh-for-erf": fault(ERF_GELU, "activate(Activation::gelu_tanh, x)", ENCODER, "activation", activation="gelu"),
    "norm-bias-dropped": fault("norm.bias[e]", "0.0f", ENCODER, "norm-affine-dropped"),
    "norm2-for-norm3": fault("layer.norm3", "layer.norm2", DECODER, "norms-swapped"),
    "causal-cross-attention": fault(
        "Tensor x = self_attention(config, layer, target",
        "cross.causal = config.causal;",
        DECODER,
        "causal",
        is_causal=True,
    ),
    # Each of these needs a particular shape.
    "vector-tail": fault(  # whole vectors of 4 only, once there is one
        SCORE,
        "dot(q.row(b, i) + first, k.row(b, j) + first, head_dim < 4 ? head_dim : head_dim / 4 * 4)",
        smallest={"head_dim": 5, "key_len": 2},
    ),
    "tile-edge": fault(MIX_TERM, f"(j == 32 ? 0 : {MIX_TERM})", smallest={"key_len": 33}),
    "batch-stride": fault(  # steps through the values by L rows a sample, not by S
        MIX_TERM,
        "scores[j] * v.data[((b * q.length + j) * v.width + d) % v.data.size()]",
        smallest={"batch": 2, "key_len": 2},
    ),
    "ninth-head": fault(
        MIX_TERM, f"(head == 8 ? scores[j] * v.row(b, j)[d - first] : {MIX_TERM})", smallest={"num_heads": 9}
    ),
    "unwritten-row": fault(
        MERGE,
        "Tensor y = linear(config, weights.o, mixed);"
        "for (int b = 0; b < y.batch && y.length % 16 == 1 && y.length > 16; ++b)"
        "  std::fill_n(y.row(b, y.length - 1), y.width, 0.0f);"
        "return y;",
        smallest={"query_len": 17},
    ),
    "one-element": fault(
        MERGE,
        "Tensor y = linear(config, weights.o, mixed);"
        "if (y.batch > 2 && y.length > 4) y.row(2, 4)[0] += 0.01f; return y;",
        smallest={"batch": 3, "query_len": 5},
    ),
    "sixty-four-keys": fault(MIX_TERM, "scores[j] * v.row(b, j % 64)[d]", smallest={"key_len": 65}),
    "feed-forward-tail": fault(
        "return linear(config, layer.linear2, hidden);",
        "for (size_t n = 0; n < hidden.data.size(); ++n)"
        "  if (hidden.width > 8 && int(n % hidden.width) >= hidden.width / 8 * 8) hidden.data[n] = 0;",
        ENCODER,
        activation="gelu",
        norm_first=True,
        smallest={"dim_feedforward": 9},
    ),
}

# VARIANT names the edits that are switched on, separated by commas.
_SWITCH = """
#include <cstdlib>
#include <string>
#define IS(name) ([] { static const char* all = std::getenv("VARIANT"); \\
  static const bool on = all && (std::string(",") + all + ",").find("," name ",") != std::string::npos; return on; }())
"""


def build(folder: Path) -> Path:
    """The program takes a sweep's folder, as the example's `subject` does."""
    return build_copy(folder, ["transformer.h", "subject.cpp"], {n: one.edits for n, one in FAULTS.items()} | CORRECT)


def build_copy(folder: Path, files: list[str], edits: dict[str, tuple[Edit, ...]], always=None) -> Path:
    """Of a header and the program that includes it, as one file. `always` has replacements with no switch."""
    header, program = ((EXAMPLE / name).read_text() for name in files)
    source = program.replace(f'#include "{files[0]}"', header.replace("#pragma once", _SWITCH))
    every = [(name, edit) for name, own in edits.items() for edit in own]
    for anchor in dict.fromkeys(edit.anchor for _, edit in every):
        if source.count(anchor) != 1:
            raise ValueError(f"{' and '.join(files)} must hold this exactly once: {anchor}")
    replacements = {}
    for name, (anchor, text) in every:
        so_far = replacements.get(anchor, anchor)
        is_statement = text.endswith((";", "}"))
        replacements[anchor] = (
            f'if (IS("{name}")) {{ {text} }} {so_far}' if is_statement else f'(IS("{name}") ? {text} : {so_far})'
        )
    for number, anchor in enumerate(replacements):  # in two steps, since one edit's text may hold another's anchor
        source = source.replace(anchor, f"@{number}@")
    for number, text in enumerate(replacements.values()):
        source = source.replace(f"@{number}@", text)

    for old, new in (always or {}).items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "subject.cpp").write_text(source)
    flags = ["-std=c++17", "-O2", "-I", torch_parity.include_dir(), "-I", EXAMPLE]
    subprocess.run(["c++", *flags, folder / "subject.cpp", "-o", folder / "subject"], check=True)
    return folder / "subject"


def command(program: Path, *names: str) -> list[str]:
    return ["env", f"VARIANT={','.join(names)}", str(program)]


def run(program: Path, folder, *names: str) -> None:
    subprocess.run([*command(program, *names), str(folder)], check=True)
