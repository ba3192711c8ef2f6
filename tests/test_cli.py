import ast
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import torch_parity
from helpers import PARITY, ROOT, case, drawn, run


def wrong():
    return drawn("encoder_layer", activation="gelu").computed(activation="gelu_tanh")


def test_passes_are_quiet_unless_asked(parity):
    case().write("suite/good")
    assert parity("check", "suite") == (0, "1 passed, 0 failed\n", "")
    out = parity("check", "suite", "-v").out
    assert "x rounding noise" in out
    assert "num_heads = 2  # suite/good/parity.toml" in out


def test_a_failure_leads_with_what_to_do(parity):
    done = parity("check", wrong().write("gelu"))
    title, cause, fix, _, figures, *_ = done.out.splitlines()
    assert done.status == 1
    assert title == "FAIL gelu  (encoder_layer, float32, batch=3 query_len=5 embed_dim=8 num_heads=2)"
    assert "tanh approximation" in cause
    assert 'set activation = "gelu_tanh"' in fix
    assert "x rounding noise   worst at [" in figures
    assert parity("check", "gelu", "--set", "activation=gelu_tanh").status == 0


def test_a_bad_case_stops_no_other_and_json_stands_alone(parity):
    (case().write("suite/a") / "y.npy").write_bytes(b"")
    wrong().write("suite/b")
    case().write("suite/c")
    case().having({"y": np.full((3, 5, 8), np.nan, np.float32)}).write("suite/d")
    done = parity("check", "./suite/", "absent", "--json")
    cases = done.json["cases"]
    assert done.status == 2
    assert [(one["path"], one["status"]) for one in cases] == [
        ("./suite/a", "error"),
        ("./suite/b", "fail"),
        ("./suite/c", "pass"),
        ("./suite/d", "fail"),
        ("absent", "error"),
    ]
    assert cases[1]["explanations"][0]["causes"] == ["activation"]
    assert cases[1]["outputs"][0].keys() >= {"name", "status", "score", "max_abs_error"}
    assert parity("check", "suite/b", "--json", "--no-diagnose").json["cases"][0]["explanations"] == []


def test_a_bad_option_is_one_line(parity):
    assert parity("check", ".", "--set", "heads") == (
        2,
        "",
        'parity: "heads" states no value. Write KEY=VALUE, as in num_heads=8.\n',
    )


def test_a_table_that_is_stated_in_two_ways(parity):
    assert "names must be a table" in parity("check", ".", "--set", "names=1", "--set", "names.y=a").err


def test_standard_output_on_a_full_disk(tmp_path):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PARITY, "check", tmp_path], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (2, b"parity: Output cannot be written: No space left on device.\n")


def test_names_cannot_steer_the_terminal(parity):
    assert "FAIL a\\x1b[2Jb" in parity("check", wrong().write("a\x1b[2Jb")).out


def test_reference_prints_every_digit_and_saves_without_overwriting(parity):
    folder = drawn(batch_first=False).write("case")
    exact = torch_parity.reference_outputs(folder)["y"]
    title, _, values = parity("reference", folder).out.partition("\n")
    assert title == "y: float64 [5, 3, 8]"
    assert ast.literal_eval(values) == exact.tolist()
    np.testing.assert_allclose(exact, drawn(batch_first=False, precision="float64").computed().arrays["y"], atol=1e-12)
    for out, saved in ("a.npz", lambda: np.load("a.npz")), ("b", lambda: {"y": np.load("b/y.npy")}):
        assert [parity("reference", folder, "--out", out).status for _ in range(2)] == [0, 2]
        assert (dict(saved())["y"] == exact).all()


@pytest.mark.parametrize(("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(tmp_path, environment, coloured):
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    subprocess.run([*PARITY, "check", tmp_path], stdout=theirs, env=variables, check=False)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"ERROR" in shown
    assert (b"\x1b[" in shown) == coloured


@pytest.mark.parametrize("arguments", [["--help"], ["--include-dir"], ["sweep", "--help"]])
def test_no_torch_is_imported_for(arguments):
    done = subprocess.run([sys.executable, "-Ximporttime", *PARITY[1:], *arguments], capture_output=True, check=True)
    imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"torch_parity.cli" in imported
    assert not imported & {b"torch", b"numpy"}


def test_a_check_imports_neither_sympy_nor_dynamo(tmp_path):
    drawn("decoder", key_padding_mask="bool", gradients=True).computed(is_causal=True).write(tmp_path)
    code = "import sys, torch_parity as p; [p.check_all(a) for a in sys.argv[1:]]; print(*sys.modules)"
    modules = set(run(sys.executable, "-c", code, tmp_path, ROOT / "fixtures").split())
    assert "torch_parity.diagnosis.search" in modules
    assert not modules & {"sympy", "torch._dynamo", "hypothesis", "jinja2"}


@pytest.mark.parametrize("name", ["y.npy", "out.safetensors"])
def test_bfloat16_is_read_in_a_fresh_process(tmp_path, name):
    made = case(precision="bfloat16")
    made.having({"y": None}).stating(precision=None).write(tmp_path)
    y = made.arrays["y"]
    np.save(tmp_path / name, y) if name == "y.npy" else save_file({"y": y}, tmp_path / name)
    assert "(mha, bfloat16," in run(*PARITY, "check", "-v", tmp_path)
