"""Wall time and peak memory of whole processes: python benchmarks/speed.py [targets|gpt2|features|report] [FOLDER]

The cases are made in FOLDER, and kept there for the next run.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

HERE = Path(__file__).parent.absolute()
PYTHON = [sys.executable]
PARITY = [str(Path(sys.executable).with_name("parity"))]
# Neither side pays for the plugins that only this project's own tests need.
PYTEST = [*PYTHON, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=.", "--noconftest", "--disable-plugin-autoload"]
OURS = [*PYTEST, "-p", "torch_parity.plugin"]
FAULTS = [{"activation": "gelu"}, {"is_causal": True}, {"layer_norm_eps": 2e-3}, {"norm_first": True, "num_heads": 1}]
FEATURES = {
    "masks": {"is_causal": True, "attn_mask": "additive", "key_padding_mask": "bool"},
    "decoder layers": {"kind": "decoder_layer"},
    "bfloat16": {"precision": "bfloat16"},
    "gradients": {"gradients": True},
    "bare attention": {"kind": "attention", "is_causal": True},
    "Llama, 2 layers": {"kind": "llama"},
}


def make(recipe, *arguments, **options):
    import workloads

    getattr(workloads, recipe)(*arguments, **options)


def cases(root, title, recipe, size, **options):
    """Made in another process: a child's peak memory is never below that of its parent."""
    folder = root / f"{title}-{size}" / "cases"
    if not folder.exists():
        folder.mkdir(parents=True)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(make, recipe, folder, size, **options).result()
    return folder


def measure(folder, commands, status=0, rounds=1):
    """For each command, the median of its seconds and of its peak MiB. They take turns."""
    environment = os.environ | {"CASES": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    found = [[] for _ in commands]
    for _ in range(rounds):
        for command, runs in zip(commands, found, strict=True):
            with tempfile.TemporaryFile("w+") as log:
                start = time.perf_counter()
                process = subprocess.Popen(command, cwd=folder.parent, env=environment, stdout=log, stderr=log)
                _, code, usage = os.wait4(process.pid, 0)
                runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
                process.returncode = os.waitstatus_to_exitcode(code)
                if process.returncode != status:
                    log.seek(0)
                    sys.exit(f"{command} exited with {process.returncode}:\n{log.read()[-3000:]}")
    return [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in found]


def interfaces(folder):
    api = f"import sys, torch_parity; sys.exit(not all(torch_parity.check_all({folder.name!r})))"
    return {
        "pytest": [*OURS, f"--parity={folder.name}"],
        "command": [*PARITY, "check", folder.name],
        "Python": [*PYTHON, "-c", api],
    }


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def targets(root):
    by_hand = [*PYTEST, HERE / "baselines" / "encoder.py"]
    works = [(f"{n:,} small encoder layers", cases(root, "classic", "classic", n), by_hand) for n in (1000, 10_000)]
    for length in 256, 2048:
        kernel = cases(root, "kernel", "causal_kernel", length)
        works += [(f"Bare attention, L={length:,}", kernel, [*PYTHON, HERE / "baselines" / "attention.py", kernel])]
    print("| Work | By hand | pytest | Command | Python |\n|---|---|---|---|---|")
    for (title, folder, baseline), rounds in zip(works, (5, 1, 3, 5), strict=True):
        (base, memory), *ours = measure(folder, [baseline, *interfaces(folder).values()], rounds=rounds)
        row(title, f"{base:.2f} s, {memory:.0f} MiB", *(f"{s:.2f} s ({s / base:.2f}), {m:.0f} MiB" for s, m in ours))
    folder = cases(root, "long", "long_layer", 8192)
    found = measure(folder, list(interfaces(folder).values()))
    row("One layer, L=S=8,192, causal and padded", "", *(f"{s:.2f} s, {m:.0f} MiB" for s, m in found))


def gpt2(root):
    """torch's import is most of this check, so the last rows give what no check could do without."""
    folder = cases(root, "gpt2", "gpt2", 48)
    (empty := folder.parent / "empty_test.py").write_text("import torch\ndef test_nothing(): pass\n")
    commands = {"By hand": [*PYTHON, HERE / "baselines" / "gpt2.py", folder], **interfaces(folder)}
    commands["`import torch` alone"] = [*PYTHON, "-c", "import torch"]
    commands["The same in an empty pytest test"] = [*PYTEST, empty]
    found = measure(folder, list(commands.values()), rounds=9)
    print("| GPT-2, 48 tokens | Seconds | Ratio | MiB |\n|---|---|---|---|")
    for title, (seconds, memory) in zip(commands, found, strict=True):
        row(title, f"{seconds:.2f}", f"{seconds / found[0][0]:.2f}", f"{memory:,.0f}")


def features(root):
    import variants

    program = str(variants.build(root / "cpp"))

    def checks(title, size, status=0, **options):
        folder = cases(root, title, "loose", size, **options)
        return folder, interfaces(folder), status

    def with_report(size):
        folder, lines, status = checks("failures", size, 1, faults=FAULTS)
        return (
            folder,
            {"pytest": [*lines["pytest"], "--parity-html=r.html"], "command": [*lines["command"], "--html=r.html"]},
            status,
        )

    def audit(size):
        folder, _, _ = checks("masks", size, **FEATURES["masks"])
        return folder, {"command": [*PARITY, "audit", folder.name]}, 0

    def sweep(size, variant="", status=0):
        command = ["env", f"VARIANT={variant}", program]
        call = f"import torch_parity\ndef test_sweep(): torch_parity.sweep({command}, examples={size}, seed=1)\n"
        (root / "sweep.py").write_text(call + "if __name__ == '__main__': test_sweep()\n")
        lines = {"pytest": [*OURS, "sweep.py"], "Python": [*PYTHON, "sweep.py"]}
        return (
            root / "cpp",
            lines | {"command": [*PARITY, "sweep", "--seed=1", f"--examples={size}", "--", *command]},
            status,
        )

    works = {name: (lambda n, name=name: checks(name, n, **FEATURES[name]), 100) for name in FEATURES}
    works["failures, diagnosed"] = lambda n: checks("failures", n, 1, faults=FAULTS), 10
    works["the same, with a report"] = with_report, 10
    works["audit"] = audit, 100
    works["examples of a passing sweep"] = sweep, 100
    works["examples of a failing sweep"] = lambda n: sweep(n, "tile-edge", 1), 100
    print("| Work | Count | pytest | Command | Python |\n|---|---|---|---|---|")
    for title, (work, usual) in works.items():
        seconds = {interface: [] for interface in ("pytest", "command", "Python")}
        for size in usual, 10 * usual:
            folder, lines, status = work(size)
            for interface, (taken, _) in zip(lines, measure(folder, list(lines.values()), status), strict=True):
                seconds[interface].append(f"{taken:.1f}")
        row(title, f"{usual} / {10 * usual:,}", *(" / ".join(both) for both in seconds.values()))


def report(root):
    from playwright.sync_api import sync_playwright

    passing, failing = cases(root, "classic", "classic", 1000), cases(root, "failures", "loose", 1000, faults=FAULTS)
    print("| 1,000 cases | The command | With a report | Its size | It opens in |\n|---|---|---|---|---|")
    for title, folder, status, rounds in ("that pass", passing, 0, 3), ("that fail", failing, 1, 1):
        command = interfaces(folder)["command"]
        (plain, _), (drawn, _) = measure(folder, [command, [*command, "--html=r.html"]], status, rounds)
        file = folder.parent / "r.html"
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            start = time.perf_counter()
            page.goto(file.as_uri())
            page.screenshot()
            opening = time.perf_counter() - start
        size = file.stat().st_size / 2**20
        row(title, f"{plain:.1f} s", f"{drawn:.1f} s ({drawn / plain:.2f})", f"{size:.1f} MiB", f"{opening:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (targets, gpt2, features, report)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:2] or parts:
            parts[name](Path(sys.argv[2] if sys.argv[2:] else scratch).absolute())
            print()
