"""How far quantising its weights has moved a model's logits. No verdict depends on it."""

import torch

from ..models import evaluate
from ..models.build import build_case
from ..models.from_gguf import SOURCE
from ..models.model import Case
from ..models.tensors import Tensors


def quantisation_effect(case: Case) -> list[str]:
    """A note, for a GGUF with its source's weights beside it."""
    if SOURCE not in case.stated or not (source := case.stated[SOURCE].value).arrays:
        return []
    original = build_case(source.arrays, source.stated)
    found = []
    for one in original, case:
        if not (outputs := [output for output in one.outputs if output.name == "logits"]):
            return []
        logits = evaluate.exact(one.with_outputs(outputs), Tensors(one.weights))["logits"]
        compared = outputs[0].compared_in(logits.shape)[..., 0]
        found.append(torch.from_numpy(logits[compared]))
    before, after = found
    divergence = torch.nn.functional.kl_div(
        after.log_softmax(-1), before.log_softmax(-1), reduction="batchmean", log_target=True
    )
    changed = int((before.argmax(-1) != after.argmax(-1)).sum())
    share = (after - before).norm() / before.norm()
    return [
        f"apart from the verdict, quantising the weights moves the logits by {share:.2g} of their size, with a mean KL "
        f"divergence of {divergence:.2g}; the top token differs at {changed} of {len(before)} positions"
    ]
