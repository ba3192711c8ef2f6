"""Attention and both layers in JAX: a second source of correct gradients, with its own kernels and rounding."""

import functools

import jax
import jax.numpy as jnp

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "gelu_quick": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


def forward(a, masks, s):
    def linear(name, x):
        return x @ a[f"{name}.weight"].T + a[f"{name}.bias"]

    def attend(prefix, q, k, v, pairs, padding, causal):
        q, k, v = (
            linear(f"{prefix}w_{part}", x).reshape(*x.shape[:-1], s["num_heads"], -1)
            for part, x in zip("qkv", (q, k, v), strict=True)
        )
        scores = jnp.einsum("...qhd,...khd->...hqk", q * s["head_dim"] ** -0.5, k)
        parts = [masks.get(pairs), masks[padding][..., None, None, :] if padding in masks else None]
        for mask in [*parts, ~jnp.tri(*scores.shape[-2:], dtype=bool) if causal else None]:
            if mask is not None:
                scores = jnp.where(mask, -jnp.inf, scores) if mask.dtype == bool else scores + mask.astype(scores.dtype)
        mixed = jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), v)
        return linear(f"{prefix}w_o", mixed.reshape(*mixed.shape[:-2], -1))

    def norm(name, x):  # as Flax does it: in float32, with a one-pass variance
        wide = x.astype(jnp.float32)
        mean = wide.mean(-1, keepdims=True)
        variance = jnp.maximum(0, (wide * wide).mean(-1, keepdims=True) - mean * mean)
        scaled = (wide - mean) * (jax.lax.rsqrt(variance + s["layer_norm_eps"]) * a[f"{name}.weight"])
        return (scaled + a[f"{name}.bias"]).astype(x.dtype)

    def layer(prefix, x):
        own = ("tgt_mask", "tgt_key_padding_mask") if "mem" in a else ("attn_mask", "key_padding_mask")
        cross = "memory_mask", "memory_key_padding_mask", False
        branches = [lambda h: attend(f"{prefix}self_attn.", h, h, h, *own, s["is_causal"])]
        branches += [lambda h: attend(f"{prefix}cross_attn.", h, a["mem"], a["mem"], *cross)] * ("mem" in a)
        branches += [lambda h: linear(f"{prefix}linear2", ACTIVATIONS[s["activation"]](linear(f"{prefix}linear1", h)))]
        for number, branch in enumerate(branches, 1):
            name = f"{prefix}norm{number}"
            x = x + branch(norm(name, x)) if s["norm_first"] else norm(name, x + branch(x))
        return x

    if s["kind"] == "mha":
        return attend("", a["q"], a["k"], a["v"], "attn_mask", "key_padding_mask", s["is_causal"])
    x = a["tgt" if "mem" in a else "x"]
    for number in range(s["num_layers"]):
        x = layer("" if s["kind"].endswith("_layer") else f"layers.{number}.", x)
    return x


def compiled(s):
    """A function from an example's arrays to `y` and every gradient."""

    @jax.jit
    def outputs(arrays):
        masks = {name: array for name, array in arrays.items() if "mask" in name}
        leaves = {name: array.astype(s["precision"]) for name, array in arrays.items() if name not in masks}
        upstream = leaves.pop("grad.y")
        y, backward = jax.vjp(lambda a: forward(a, masks, s), leaves)
        return {"y": y} | {f"grad.{name}": gradient for name, gradient in backward(upstream)[0].items()}

    return outputs
