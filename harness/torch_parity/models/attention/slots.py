"""The arrays of the attention operator, with their axes."""

from ..slots import BATCH, HEADS, KEYS, QUERIES, Axis, Slot

KV_HEADS = Axis("num_kv_heads", "head")
HEAD_DIM, VALUE_DIM = Axis("head_dim", "feature"), Axis("value_head_dim", "feature")
PAGES, PAGE_SLOTS = Axis("pages", "page"), Axis("page_size", "slot")

Q = Slot("q", "input", (BATCH, HEADS, QUERIES, HEAD_DIM))
K = Slot("k", "input", (BATCH, KV_HEADS, KEYS, HEAD_DIM))
V = Slot("v", "input", (BATCH, KV_HEADS, KEYS, VALUE_DIM))
Y = Slot("y", "output", (BATCH, HEADS, QUERIES, VALUE_DIM))
LSE = Slot("lse", "output", (BATCH, HEADS, QUERIES), optional=True, switch="lse")


def paged(slot: Slot) -> Slot:
    return slot._replace(axes=(PAGES, KV_HEADS, PAGE_SLOTS, slot.axes[-1]))
