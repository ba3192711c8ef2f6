import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

import plain_torch
import torch_parity
import variants
from helpers import PARITY, case, run
from torch_parity import strategies
from torch_parity.sweeps.example import make_arrays

FEATURES = ["is_causal", "norm_first", "activation", "attn_mask", "key_padding_mask", "bias"]
SMALLEST = {"batch": 0, "query_len": 1, "key_len": 1, "num_heads": 1, "head_dim": 1}


def correct(arrays, settings):
    return plain_torch.outputs(arrays, settings, getattr(torch, settings["precision"]))


def shell(script, cpp):
    """Runs the script, with the key count in $1, and then the correct program."""
    return ["sh", "-c", f'{script}; exec {shlex.join(cpp())} "$2"', "sh", "{key_len}", "{dir}"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["mha", "encoder_layer", "decoder_layer", "encoder", "decoder", "transformer"])
def test_correct_cpp_passes_with_every_feature(cpp, parity, kind, precision):
    vary = [f"--vary={key}" for key in FEATURES]
    done = parity(
        "sweep", "--kind", kind, "--seed=1", "--examples=20", f"--set=precision={precision}", *vary, "--", *cpp()
    )
    assert done.status == 0, done.out
    assert "covered: batch=" in done.out
    assert os.listdir() == []


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="ONNX Runtime has no build for Python 3.15")
def test_onnx_runtime_passes():
    import onnx_attention

    result = torch_parity.sweep(onnx_attention.attention, vary=["is_causal", "kdim", "vdim"], seed=1, examples=40)
    assert result.examples == 40
    assert result.covered["is_causal"] == (False, True)


@pytest.mark.parametrize("name", [name for name, fault in variants.FAULTS.items() if fault.smallest])
def test_a_shape_fault_shrinks_to_its_minimum(cpp, parity, name):
    fault = variants.FAULTS[name]
    options = [f"--set={key}={value}" for key, value in fault.options]
    done = parity("sweep", "--json", "--seed=2", "--no-diagnose", "--kind", fault.kind, *options, "--", *cpp(name))
    failure = done.json["failure"]
    assert done.status == 1
    assert failure["shape"].items() >= (SMALLEST | dict(fault.smallest)).items()
    assert torch_parity.check(failure["path"], diagnose=False).status == "fail"


def test_a_failure_says_what_passes_and_offers_no_setting_that_depends_on_the_shape(cpp, parity):
    out = parity("sweep", "--seed=1", "--", *cpp("scale-by-width")).out
    assert "divided by sqrt(E)" in out
    assert "set scale" not in out
    assert "It passes with key_len=32." in parity("sweep", "--seed=1", "--", *cpp("tile-edge")).out


def test_a_failure_is_named_saved_and_replayed(cpp, parity):
    first = parity("sweep", "--json", "--", *cpp("no-scale")).json
    failure = first["failure"]
    program, check, again = map(shlex.split, failure["replay"])
    Path(failure["path"], "y.npy").unlink()
    run(*program)
    assert parity(*check[1:]).status == 1
    second = parity(*again[1:]).json
    assert (second["seed"], second["examples"]) == (first["seed"], first["examples"])
    assert second["failure"]["shape"] == failure["shape"]
    assert second["failure"]["path"] == failure["path"] + "-2"
    assert failure["explanations"][0]["causes"] == ["score-scale"]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("echo last words >&2; kill -SEGV $$", "crashed with SIGSEGV"),
        ("printf 'last words \\377' >&2; exit 3", "exited with status 3"),
        ("echo last words >&2; exit 0", "No y.npy was written"),
        ('echo last words >&2; echo "?" > "$2/y.npy"; exit 0', "no .npy header"),
    ],
)
def test_a_broken_run_is_a_failure_and_shrinks(cpp, parity, action, words):
    failure = parity("sweep", "--json", "--seed=1", "--", *shell(f"if [ $1 -gt 8 ]; then {action}; fi", cpp)).json[
        "failure"
    ]
    assert failure["shape"].items() >= (SMALLEST | {"key_len": 9}).items()
    assert words in failure["message"]
    assert "last words" in failure["message"]


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except FileNotFoundError, ProcessLookupError:
        return True


HANG = ["sh", "-c", "sleep 600 & echo $! > new; mv new pid; wait"]


def test_a_time_out_ends_the_whole_process_group(parity):
    done = parity("sweep", "--timeout=0.5", "--set=values=normal", "--", *HANG)
    assert done.status == 1
    assert "timed out" in done.out
    wait_until(lambda: has_ended(int(Path("pid").read_text())))


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(scratch)}, "stderr": subprocess.PIPE}
    default = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen(
        [sys.executable, "-c", default, *PARITY, "sweep", "--seed=1", "--", *HANG], **options
    ) as process:
        wait_until((tmp_path / "pid").exists)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"parity: interrupted\n", 130)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["pid", "scratch"]


def test_a_command_that_cannot_start_is_an_error(parity):
    done = parity("sweep", "--", "./absent; echo")
    assert done.status == 2
    assert "cannot be started" in done.err


def test_unsupported_shapes_are_counted_and_too_many_do_not_pass(cpp, parity):
    some = parity("sweep", "--json", "--seed=1", "--examples=20", "--", *shell("[ $1 -gt 16 ] && exit 77", cpp)).json
    assert (some["status"], some["examples"]) == ("pass", 20)
    assert some["unsupported"] > 0
    assert max(some["covered"]["key_len"]) <= 16
    few = parity("sweep", "--seed=1", "--examples=20", "--", *shell("[ $1 -ne 7 ] && exit 77", cpp))
    assert few.status == 2
    assert "Too few examples" in few.out


@pytest.mark.parametrize("options", [{"self_attention": True}, {"vary": ["self_attention"]}])
def test_self_attention_has_one_input(options):
    def function(arrays, settings):
        assert ("x" in arrays) == settings["self_attention"] == ("q" not in arrays)
        return correct(dict.fromkeys("qkv", arrays.get("x")) | arrays, settings)

    assert torch_parity.sweep(function, examples=20, seed=0, key_padding_mask="bool", **options).examples == 20


@pytest.mark.parametrize("options", [{"num_heads": 12, "head_dim": 64}, {"vary": {"head_dim": [64, 256]}}])
def test_large_sizes_leave_the_others_varied(options):
    covered = torch_parity.sweep(correct, examples=25, seed=0, **options).covered
    assert covered["head_dim"][-1] in (options.get("head_dim"), 256)
    assert min(covered[key][-1] for key in ("batch", "num_heads")) > 1
    assert min(covered[key][-1] for key in ("query_len", "key_len")) > 32


def test_a_subject_that_replaces_its_inputs_fails(cpp, parity):
    fixed = case().write("fixed")
    done = parity("sweep", "--set=num_heads=2", "--set=head_dim=4", "--", "sh", "-c", f'cp {fixed}/*.npy "$0"')
    assert done.status == 1
    assert "--self-export" in done.out


def test_a_subject_that_returns_its_last_row_fails(tmp_path):
    options = {"kind": "encoder_layer", "is_causal": True, "causal_align": "bottom_right", "save": tmp_path}
    with pytest.raises(AssertionError, match="only the last rows"):
        torch_parity.sweep(lambda *given: correct(*given)["y"][..., -1:, :], **options)


@hypothesis.given(
    strategies.examples(vary=["sliding_window", "is_causal", "attn_mask", "key_padding_mask"], head_dim=1, batch=2)
)
def test_every_query_sees_a_key(example):
    assert np.isfinite(torch_parity.reference_outputs(example.arrays, **example.settings)["y"]).all()


def test_padded_queries_get_no_upstream_gradient():
    arrays = case("encoder", key_padding_mask="bool", gradients=True).arrays
    assert (arrays["grad.y"].any(-1) == ~arrays["key_padding_mask"]).all()


def test_dimensions_can_be_restricted():
    result = torch_parity.sweep(
        correct, examples=30, seed=0, batch=2, vary={"head_dim": [8, 16], "key_len": range(3, 6)}
    )
    assert [result.covered[key] for key in ("batch", "head_dim", "key_len")] == [(2,), (8, 16), (3, 4, 5)]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--vary=head_dims", 'Did you mean "head_dim"'),
        ("--vary=key_len=9..3", "at least one value"),
        ("--vary=key_len=1..99999999999", "must be from 1 to"),
        ("--set=embed_dim=8", "num_heads times head_dim"),
        ("--set=num_heads=2,4", "use --vary"),
        ("--vary=causal_align=bottom_right --set=query_len=80", "no shape fits"),
        ("--examples=0", "at least one example"),
        ("--kind=bert", '"mha"'),
    ],
)
def test_bad_options(parity, option, words):
    done = parity("sweep", *option.split(), "--", "true")
    assert done.status == 2
    assert words in done.err


def test_gradients(tmp_path):
    result = torch_parity.sweep(correct, kind="decoder_layer", gradients=True, examples=15, seed=0)
    assert {"y", "grad.mem", "grad.norm3.bias"} <= set(result.compared)
    with pytest.raises(AssertionError, match="no gradient to check"):
        torch_parity.sweep(lambda *given: correct(*given)["y"], gradients=True, save=tmp_path)


def test_a_function_that_raises_or_returns_a_wrong_shape(tmp_path):
    with pytest.raises(AssertionError, match="raised ZeroDivisionError"):
        torch_parity.sweep(lambda arrays, settings: 1 / 0, save=tmp_path)
    with pytest.raises(AssertionError, match=r"has the shape \[1\], expected \[1, 1\]"):
        torch_parity.sweep(lambda *given: correct(*given)["y"].flatten(), save=tmp_path)


def test_self_export_must_export_the_shape_that_was_asked_for(tmp_path):
    def exporting(**changes):
        def function(arrays, settings):
            assert arrays == {}
            own = make_arrays(settings := settings | {"seed": 5} | changes)
            return own | correct(own, settings)

        return function

    assert torch_parity.sweep(exporting(), self_export=True, examples=15, seed=0).examples == 15
    options = {"kind": "encoder_layer", "vary": ["self_attention"], "save": tmp_path}  # which only mha has
    assert torch_parity.sweep(exporting(), self_export=True, examples=5, seed=0, **options)
    with pytest.raises(AssertionError, match="has key_len = 1, but the arrays have key_len = 3"):
        torch_parity.sweep(exporting(key_len=3), self_export=True, save=tmp_path)
    with pytest.raises(AssertionError, match="has kdim = 1, but the arrays have kdim = 3"):
        torch_parity.sweep(exporting(kdim=3), self_export=True, vary=["kdim"], save=tmp_path)


@hypothesis.settings(max_examples=10)
@hypothesis.given(strategies.examples("encoder_layer", vary=["activation"], precision="float16"))
def test_the_published_strategy(example):
    assert all((array == array.astype(np.float16)).all() for array in example.arrays.values())
    assert torch_parity.check(example.arrays | correct(example.arrays, example.settings), **example.settings)


def test_a_command_on_windows_is_refused_with_the_reason(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    with pytest.raises(torch_parity.CaseError, match="POSIX"):
        torch_parity.sweep(["true"])
