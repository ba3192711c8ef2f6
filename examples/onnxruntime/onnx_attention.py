"""Sweeps ONNX Runtime's Attention operator, as a Python function: python examples/onnxruntime/onnx_attention.py"""

import functools

import onnx.parser
import onnxruntime

import torch_parity

GRAPH = """
<ir_version: 10, opset_import: ["": 23]>
attention (float[B,L,E] q, float[B,S,K] k, float[B,S,V] v,
           float[E,E] wq, float[E] bq, float[K,E] wk, float[E] bk,
           float[V,E] wv, float[E] bv, float[E,E] wo, float[E] bo)
    => (float[B,L,E] y) {{
  q1 = MatMul(q, wq)  q2 = Add(q1, bq)
  k1 = MatMul(k, wk)  k2 = Add(k1, bk)
  v1 = MatMul(v, wv)  v2 = Add(v1, bv)
  mixed = Attention <q_num_heads = {heads}, kv_num_heads = {heads}, is_causal = {causal}> (q2, k2, v2)
  y1 = MatMul(mixed, wo)  y = Add(y1, bo)
}}
"""


@functools.cache
def session(heads, causal):
    model = onnx.parser.parse_model(GRAPH.format(heads=heads, causal=int(causal)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def attention(arrays, settings):
    feeds = {name: arrays[name] if settings["batch"] else arrays[name][None] for name in "qkv"}
    for part in "qkvo":
        feeds |= {f"w{part}": arrays[f"w_{part}.weight"].T, f"b{part}": arrays[f"w_{part}.bias"]}
    (y,) = session(settings["num_heads"], settings["is_causal"]).run(None, feeds)
    return y if settings["batch"] else y[0]


if __name__ == "__main__":
    print(torch_parity.sweep(attention, vary=["is_causal", "kdim", "vdim"]))
