import re
import tomllib

import pytest

from helpers import case, drawn


def unstated(made):
    folder = made.write("case")
    (folder / "parity.toml").unlink()
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mha", {}),
        ("mha", {"batch_first": False, "is_causal": True}),
        ("mha", {"weight_layout": "in_out"}),
        ("encoder_layer", {"norm_first": True, "activation": "gelu_tanh", "layer_norm_eps": 1e-3}),
        ("decoder_layer", {"is_causal": True, "attn_mask": "bool", "mask_true": "attend"}),
    ],
)
def test_the_conventions_are_found(parity, kind, settings):
    made = case(kind, num_heads=3, **{key: value for key, value in settings.items() if key != "weight_layout"})
    if "weight_layout" in settings:
        made = made.having({name: array.T for name, array in made.arrays.items() if name.endswith(".weight")})
    folder = unstated(made)
    assert "Confirm" in parity("init", folder).out
    found = tomllib.loads((folder / "parity.toml").read_text())
    assert found.items() >= {key: value for key, value in settings.items() if key != "attn_mask"}.items()
    assert found["num_heads"] == 3
    assert parity("check", folder).status == 0


def test_it_never_overwrites(parity):
    folder = case().write("case")
    before = (folder / "parity.toml").read_bytes()
    done = parity("init", folder)
    assert (done.status, (folder / "parity.toml").read_bytes()) == (2, before)
    assert "never overwritten" in done.err


def test_a_likely_bug_is_not_written_down_as_a_setting(parity):
    made = drawn()
    y = made.having({name: made.arrays[name] * 2 for name in ("w_q.weight", "w_q.bias")}).computed().arrays["y"]
    folder = unstated(made.having({"y": y}))
    assert "# scale = 1.0" in parity("init", folder).out
    assert parity("check", folder).status == 1


def test_a_head_count_that_the_case_cannot_show_is_not_guessed(parity):
    folder = unstated(case(key_len=1))
    assert "cannot tell" in parity("init", folder).out
    assert parity("check", folder).status == 2


def test_suggestions_for_unknown_names_work_once_uncommented(parity):
    made = case("encoder")
    arrays = made.arrays
    for ours, theirs in {"layers": "blk", "self_attn.w_": "att.w", "linear": "ffn.fc", "norm": "ln"}.items():
        arrays = {name.replace(ours, theirs): array for name, array in arrays.items()}
    folder = unstated(made._replace(arrays=arrays))
    assert parity("init", folder).status == 0
    text = (folder / "parity.toml").read_text()
    (folder / "parity.toml").write_text(re.sub(r'(?m)^# (?=")', "", text))
    assert parity("check", folder, "--set", "num_heads=2").status == 0


def test_a_stated_setting_that_the_output_contradicts_is_written_once(parity):
    folder = case(key_len=5).write("case")
    (folder / "parity.toml").unlink()
    parity("init", folder, "--set", "is_causal=true", "--set", "num_heads=2")
    assert parity("check", folder).status == 1
