"""Verdicts on the real GPT-2 and SmolLM2, which it downloads: python benchmarks/models.py"""

import itertools
import runpy
import tempfile
import time
from pathlib import Path

import transformers

import torch_parity

ROOT = Path(__file__).parent.parent
EXPORT = runpy.run_path(str(ROOT / "examples" / "gpt2" / "export.py"))
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A ferry leaves the north harbour at six, and the baker has her first loaves ready by then. Most passengers are "
    "nurses, welders and students, who sleep against the windows while gulls follow the wake. In winter the crossing "
    "takes forty minutes; in a storm it may take twice as long, or be cancelled altogether. The captain, who has made "
    "the trip about nineteen thousand times, says that no two mornings are alike. She keeps a notebook of the "
    "currents, the seals that she has seen, and the things that people leave behind: umbrellas, a violin, 312 gloves, "
    "and once a wedding cake. Next year a bridge will open, and nobody on board knows yet whether the ferry will "
    "keep running."
)


def token_ids(name, count):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert ids.shape[1] >= count
    return ids[:, :count]


def timed_check(model, ids, folder, *, layers=True):
    EXPORT["save"](EXPORT["run"](model, ids, layers=layers), folder)
    start = time.perf_counter()
    return torch_parity.check(folder), time.perf_counter() - start


def main():
    transformers.logging.disable_progress_bar()
    print("| Model | Precision | Attention | Outputs that pass | Highest score | Seconds |\n|---|---|---|---|---|---|")
    for name, dtype, attention in itertools.product((GPT2, SMOL), ("float32", "bfloat16"), ("eager", "sdpa")):
        with tempfile.TemporaryDirectory() as folder:
            model = EXPORT["load"](name, dtype, attention)
            model.save_pretrained(folder)
            result, seconds = timed_check(model, token_ids(name, 128), Path(folder))
        passed = f"{sum(output.status == 'pass' for output in result.outputs)} of {len(result.outputs)}"
        print(f"| {name} | {dtype} | {attention} | {passed} | {result.score:.2f} | {seconds:.1f} |", flush=True)
        if not result:
            print(result)

    print("\n| GPT-2 with erf GELU in | Hidden states | Seconds | Finding |\n|---|---|---|---|")
    for (words, blocks), layers in itertools.product([("block 7", [7]), ("every block", range(12))], (True, False)):
        with tempfile.TemporaryDirectory() as folder:
            model = EXPORT["load"](GPT2)
            model.save_pretrained(folder)
            EXPORT["use_erf_gelu"](model, blocks)
            result, seconds = timed_check(model, token_ids(GPT2, 128), Path(folder), layers=layers)
        print(
            f"| {words} | {'yes' if layers else 'no'} | {seconds:.1f} | {result.status}: {result.message} |", flush=True
        )


if __name__ == "__main__":
    main()
