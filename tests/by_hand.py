"""The attention operator in loops, one query at a time. It shares no code with the package."""

import numpy as np
import torch


def _sequence_rows(array, letters, sample, head, heads):
    """[length, features] of one head of one sample."""
    if "b" in letters:
        array, letters = array.select(letters.index("b"), sample), letters.replace("b", "")
    if "e" in letters:
        return array.chunk(heads, -1)[head]
    return array.select(letters.index("h"), head) if "h" in letters else array


def _keys_of(t, s, name, sequence, head):
    letters, heads = s["head_layout"], s["num_kv_heads"]
    if "block_table" in t:
        letters = "b" + letters.replace("b", "")
        rows = torch.cat([_sequence_rows(t[name], letters, page, head, heads) for page in t["block_table"][sequence]])
    elif "cu_seqlens_k" in t:
        rows = _sequence_rows(t[name], letters, 0, head, heads)[slice(*t["cu_seqlens_k"][sequence : sequence + 2])]
    else:
        rows = _sequence_rows(t[name], letters, sequence, head, heads)
    return rows[: t["key_lengths"][sequence]] if "key_lengths" in t else rows


def _scores(t, s, query, keys, index, position, head):
    scores = keys @ query * s.get("scale", len(query) ** -0.5)
    if s["softcap"]:
        scores = s["softcap"] * (scores / s["softcap"]).tanh()
    ahead = torch.arange(len(keys)) - position
    if "alibi_slopes" in t:
        scores = scores - t["alibi_slopes"][head] * ahead.abs()
    seen = ahead <= 0 if s["is_causal"] else torch.ones(len(keys), dtype=torch.bool)
    if s["sliding_window"]:
        seen &= ahead.abs() < s["sliding_window"]
    if s["window_left"] >= 0:
        seen &= -ahead <= s["window_left"]
    if s["window_right"] >= 0:
        seen &= ahead <= s["window_right"]
    if "attn_mask" in t:
        row = t["attn_mask"][index, : len(keys)]
        seen &= row if row.dtype == torch.bool else row > -torch.inf
        scores = scores if row.dtype == torch.bool else scores + row
    return scores, seen


def attention(arrays, s):
    """A sweep's outputs in float64: y, lse and, with grad.y, every gradient."""
    t = {name: torch.tensor(a, dtype=torch.float64 if a.dtype.kind == "f" else None) for name, a in arrays.items()}
    upstream = t.pop("grad.y", None)
    leaves = {name: t[name].requires_grad_() for name in ("q", "k", "v", "sinks") if name in t}
    heads, letters, packed = s["num_heads"], s["head_layout"], "cu_seqlens_q" in t
    y_letters, tokens = s.get("output_layout", letters), t["q"].shape[letters.index("l")]
    sizes = {"b": s["batch"], "h": heads, "l": tokens, "d": s["value_head_dim"], "e": heads * s["value_head_dim"]}
    y = torch.zeros([sizes[letter] for letter in y_letters], dtype=torch.float64)
    lse = np.full((1 if packed else max(1, s["batch"]), heads, tokens), -np.inf)
    total = 0 * sum(leaf.sum() for leaf in leaves.values())

    for sequence in range(max(1, s["batch"])):
        sample, rows = (0, range(*t["cu_seqlens_q"][sequence : sequence + 2])) if packed else (sequence, range(tokens))
        for head in range(heads):
            keys, values = (_keys_of(t, s, name, sequence, head // (heads // s["num_kv_heads"])) for name in "kv")
            for index, row in enumerate(rows):
                position = index + len(keys) - len(rows) if s["causal_align"] == "bottom_right" else index
                query = _sequence_rows(t["q"], letters, sample, head, heads)[row]
                scores, seen = _scores(t, s, query, keys, index, position, head)
                if not seen.any():
                    continue
                log_sum = torch.cat(
                    [scores[seen], t["sinks"][head, None]] if "sinks" in t else [scores[seen]]
                ).logsumexp(0)
                mixed = (scores[seen] - log_sum).exp() @ values[seen]
                _sequence_rows(y, y_letters, sample, head, heads)[row] = mixed.detach()
                lse[sample, head, row] = log_sum.detach()
                if upstream is not None:
                    total = total + mixed @ _sequence_rows(upstream, y_letters, sample, head, heads)[row]

    outputs = {"y": y.numpy()} | ({"lse": lse if "b" in letters else lse[0]} if s["lse"] else {})
    if upstream is not None:
        total.backward()
        outputs |= {f"grad.{name}": leaf.grad.numpy() for name, leaf in leaves.items()}
    return outputs
