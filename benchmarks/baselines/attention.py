"""The test of a float16 kernel as FlashAttention's authors write it: a float32 reference and a float16 baseline, both
written out, and at most twice the baseline's error. The folder holds q.npy, k.npy, v.npy and y.npy of a causal case."""

import sys

import numpy as np
import torch

q, k, v, y = (torch.from_numpy(np.load(f"{sys.argv[1]}/{name}.npy")) for name in "qkvy")


def attention(q, k, v):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v


reference = attention(q.float(), k.float(), v.float())
assert (y - reference).abs().max() <= 2 * (attention(q, k, v) - reference).abs().max()
