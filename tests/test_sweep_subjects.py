"""Subjects that stay running, run side by side, keep state, or misbehave."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torch_parity
from helpers import PARITY, case
from test_sweep import HANG, correct, has_ended, shell, wait_until


def server(script, cpp):
    """A persistent subject that runs the script, with the folder in $d, and then the correct program."""
    body = f'n=$((n+1)); {" ".join(cpp())} "$d"; {script}; echo parity: done'
    loop = f"echo $$ >> starts; n=0; while read d; do {body}; done"
    return ["--persistent", "--", "sh", "-c", loop]


def outcome(done):
    failure = done.json["failure"]
    return done.json["examples"], done.json["covered"], failure and (failure["shape"], failure["passes_with"])


@pytest.mark.parametrize("fault", [(), ("tile-edge",)])
def test_the_result_depends_on_neither_the_protocol_nor_the_jobs(cpp, parity, fault):
    options = [[], ["--jobs=3"], ["--persistent"], ["--persistent", "--jobs=2"]]
    command = "sweep", "--json", "--seed=3", "--examples=25", "--no-diagnose"
    results = [outcome(parity(*command, *one, "--", *cpp(*fault))) for one in options]
    assert results == results[:1] * 4
    assert bool(results[0][2]) == bool(fault)


def test_a_persistent_subject_starts_once_and_may_print_anything(cpp, parity):
    assert parity("sweep", "--seed=1", "--examples=20", *server("printf 'no line break'", cpp)).status == 0
    assert len(Path("starts").read_text().split()) == 1


@pytest.mark.parametrize(("action", "words"), [("kill -SEGV $$", "crashed with SIGSEGV"), ("sleep 600", "timed out")])
def test_a_persistent_subject_is_started_again(cpp, parity, action, words):
    script = f'grep -q "^batch = [345]" "$d/parity.toml" && {action}'
    failure = parity("sweep", "--json", "--seed=1", "--timeout=2", *server(script, cpp)).json["failure"]
    assert (failure["shape"]["batch"], failure["passes_with"]["batch"]) == (3, 2) or words == "timed out"
    assert words in failure["message"]


def test_a_failure_that_needs_earlier_examples_is_reported_as_that(cpp, parity):
    done = parity("sweep", "--json", "--seed=1", *server('[ $n -gt 3 ] && cp "$d/q.npy" "$d/y.npy"', cpp))
    failure = done.json["failure"]
    assert (done.status, failure["earlier_examples"]) == (1, 3)
    Path(failure["path"], "y.npy").unlink()
    subprocess.run(failure["replay"][0], shell=True, check=True, capture_output=True)
    assert parity("check", failure["path"]).status == 1


def test_a_failure_that_does_not_repeat_says_so(tmp_path):
    calls = []

    def flaky(arrays, settings):
        calls.append(1)
        return correct(arrays, settings)["y"] + (len(calls) == 7)

    with pytest.raises(AssertionError, match="does not repeat") as caught:
        torch_parity.sweep(flaky, seed=1, save=tmp_path)
    assert "passes with" not in str(caught.value)


def test_a_function_may_change_its_inputs_but_not_exit(tmp_path, capsys):
    def in_place(arrays, settings):
        outputs = correct(arrays, settings)
        arrays["q"] *= 0.5
        return outputs

    result = torch_parity.sweep(in_place, examples=5)
    assert f"seed {result.seed}" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="raised SystemExit"):
        torch_parity.sweep(lambda *_: sys.exit(0), save=tmp_path)


@pytest.mark.parametrize("options", [[], ["--persistent", "--jobs=2"]])
def test_no_subject_outlives_a_sweep_that_is_killed(options, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*PARITY, "sweep", "--seed=1", *options, "--", *HANG], cwd=tmp_path, env=environment
    ) as process:
        wait_until(lambda: (tmp_path / "pid").exists() and any(scratch.glob("*/case-*")))
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())) and not any(scratch.iterdir()))


def test_a_flood_of_output_is_not_kept(parity):
    done = parity("sweep", "--timeout=0.5", "--seed=1", "--", "sh", "-c", "[ -p /dev/stderr ] || exit 9; exec yes >&2")
    assert "timed out" in done.out
    assert len(done.out) < 2000


def test_a_varied_value_that_is_always_declined_is_inconclusive(cpp, parity):
    subject = shell('grep -q "is_causal = true" "$2/parity.toml" && exit 77', cpp)
    done = parity("sweep", "--seed=1", "--examples=20", "--vary=is_causal", "--", *subject)
    assert done.status == 2
    assert "No example with is_causal=true could be judged" in done.out
    assert (
        len(torch_parity.sweep(correct, kind="encoder_layer", vary=["activation"], examples=1).covered["activation"])
        == 5
    )


def test_default_sweeps_reach_long_sequences_and_wide_heads():
    covered = torch_parity.sweep(correct, seed=0, examples=60).covered
    assert [any(tile < n < 2 * tile for n in covered["key_len"]) for tile in (128, 256, 512, 1024)] == [True] * 4
    assert {96, 128} <= set(covered["head_dim"])


def test_faults_at_a_boundary_and_between_equal_sizes(parity, tiled):
    def failure(name, *options):
        command = "sweep", "--json", "--kind=attention", "--seed=100", "--persistent", "--no-diagnose"
        return parity(*command, *options, "--", *tiled(name)).json["failure"]

    tiles = failure("no-rescale-between-tiles-of-128")
    assert (tiles["shape"]["key_len"], tiles["passes_with"]["key_len"]) == (129, 128)
    assert failure("last-key-lost-past-512", "--set=precision=bfloat16")["shape"]["key_len"] == 513
    assert failure("queries-equal-heads")["equal_sizes"] == [["query_len", "num_heads"]]


def test_a_large_error_is_not_shrunk_to_a_faint_one(cpp, parity):
    failure = parity("sweep", "--json", "--seed=1", "--kind=encoder_layer", "--", *cpp("no-scale")).json["failure"]
    assert failure["outputs"][0]["score"] > 100


def test_a_packed_projection(tmp_path):
    def packed(arrays, settings):
        for leaf in "weight", "bias":
            parts = arrays.pop(f"w_qkv.{leaf}").reshape(3, settings["embed_dim"], -1)
            arrays |= {
                f"w_{name}.{leaf}": part if leaf == "weight" else part[:, 0]
                for name, part in zip("qkv", parts, strict=True)
            }
        return correct(arrays, settings)

    assert torch_parity.sweep(packed, w_qkv=True, examples=15, seed=0, save=tmp_path)


def test_an_audit_leaves_out_masks_if_told_to(parity, tmp_path):
    case().write(tmp_path)
    listed = [
        {one["cause"] for one in parity("audit", ".", "--json", *more).json["causes"]}
        for more in ([], ["--without=masks"])
    ]
    assert listed[0] - listed[1] == {cause for cause in listed[0] if cause.startswith("mask-")}
    assert "no cause" in parity("audit", ".", "--without=mask").err
