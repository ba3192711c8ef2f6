"""parity.h's own comparison, on generated cases: python benchmarks/native.py [SEED]"""

import subprocess
import sys
import tempfile
from pathlib import Path

import regimes
import variants

KINDS = "mha", "encoder_layer", "decoder_layer"


def generated(folder, kind, precision, seed):
    options = [f"--kind={kind}", f"--set=precision={precision}", f"--seed={seed}", f"--out={folder}"]
    options += [f"--vary={key}" for key in regimes.FEATURES]
    subprocess.run([sys.executable, "-m", "torch_parity", "generate", *options], check=True, stdout=subprocess.DEVNULL)
    return sorted(folder.iterdir())


def failures(program, name, cases):
    statuses = [
        subprocess.run([*variants.command(program, name), case], capture_output=True, check=False) for case in cases
    ]
    assert all(done.returncode == 0 or done.stderr.startswith(b"FAIL") for done in statuses)
    return sum(done.returncode != 0 for done in statuses)


def main(scratch, seed):
    program = variants.build(scratch)
    print("| Kind | Precision | Cases | False alarms, six builds | Faults caught | Fewest cases that catch one |")
    print("|---" * 6 + "|")
    for kind in KINDS:
        for precision in regimes.PRECISIONS:
            cases = generated(scratch / f"{kind}-{precision}", kind, precision, seed)
            alarms = sum(failures(program, name, cases) for name in variants.CORRECT)
            faults = [name for name, fault in variants.FAULTS.items() if KINDS.index(fault.kind) <= KINDS.index(kind)]
            if kind == "encoder_layer":  # whose keys, values and queries are the same tokens
                faults = [name for name in faults if name not in ("key-for-value", "batch-stride")]
            if kind == "decoder_layer":
                faults.remove("key-for-value")
            counts = {name: failures(program, name, cases) for name in (faults if precision == "float32" else ())}
            caught = f"{sum(map(bool, counts.values()))} of {len(counts)} | {min(counts.values())}" if counts else " | "
            print(
                f"| {kind} | {precision} | {len(cases)} | {alarms} | {caught} |",
                *(n for n in counts if not counts[n]),
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 0)
