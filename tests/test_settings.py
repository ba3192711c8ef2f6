"""parity.toml: as people type it, inherited, and with shared files."""

import numpy as np
import pytest

import torch_parity
from helpers import case


def bare(folder, made=None):
    (made or case("encoder_layer", norm_first=True))._replace(settings={}).write(folder)
    (folder / "parity.toml").unlink()
    return folder


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfnum_heads = 2\r\nnorm_first = true\r\n",
        b"# caf\xc3\xa9\n  num_heads=2 # two\n\nnorm_first = true",
        b'num_heads = "2"\nnorm_first = "True"\nactivation = "ReLU"\nlayer_norm_eps = "1e-5"',
        b"num_heads = 2.0\nnorm_first = true\n[names]\nnorm1.weight = 'norm1.weight'\n'norm2.bias' = 'NORM2/bias'",
    ],
)
def test_ordinary_oddities(tmp_path, content):
    (bare(tmp_path) / "parity.toml").write_bytes(content)
    assert torch_parity.check(tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"num_heads = 2\nnorm_first = True", "`norm_first = True`"),
        (b"num_heads = 2\nlayer_norm_eps = 1e-5f", "numbers like 1e-5"),
        (b"num_heads = 2\nlayer_norm_eps = nan", "must be a number"),
        ("num_heads\u00a0= 2\n".encode(), "`num_heads\\xa0= 2`"),
        (b"num_heads = 2.5", "whole number"),
        (b"num_heads = true", "whole number"),
        (b"num_heads = 2\nnormfirst = true", 'Did you mean "norm_first"'),
        (b'num_heads = 2\nactivation = "swiglu"', '"gelu_tanh"'),
        (b"[names]\nnum_heads = 2", "Move it above [names]"),
        (b'num_heads = 2\ninclude = ["build\\bin.npz"]', "use /"),
        ("num_heads = 2".encode("utf-16"), "not UTF-8"),
        (b"#" * 2**21, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(tmp_path, content, words):
    (bare(tmp_path) / "parity.toml").write_bytes(content)
    message = torch_parity.check(tmp_path).error
    assert "parity.toml" in message
    assert words in message


def test_the_nearest_statement_wins_and_is_shown(tmp_path):
    folder = bare(tmp_path / "a" / "b")
    (tmp_path / "parity.toml").write_text("num_heads = 4\nnorm_first = true")
    (tmp_path / "a" / "parity.toml").write_text("num_heads = 2")
    assert (result := torch_parity.check(folder))
    assert result.settings["num_heads"] == (2, str(tmp_path / "a" / "parity.toml"))
    assert result.settings["norm_first"] == (True, str(tmp_path / "parity.toml"))
    assert torch_parity.check(folder, num_heads=4).status == "fail"


def test_inheritance_stops_at_the_repository_s_root(tmp_path):
    folder = bare(tmp_path / "repository" / "case")
    (tmp_path / "parity.toml").write_text("num_heads = 2\nnorm_first = true")
    assert torch_parity.check(folder)
    (tmp_path / "repository" / ".git").mkdir()
    assert "num_heads is not stated" in torch_parity.check(folder).error


def test_shared_weights_are_no_case_of_their_own(tmp_path):
    made = case()
    weights = {name: array for name, array in made.arrays.items() if name.startswith("w_")}
    np.savez(tmp_path / "model.npz", **weights)
    (tmp_path / "parity.toml").write_text('num_heads = 2\ninclude = ["model.npz"]')
    for name in "ab":
        bare(tmp_path / name, made.having(dict.fromkeys(weights)))
    assert [(result.path[-1], result.status) for result in torch_parity.check_all(tmp_path)] == [
        ("a", "pass"),
        ("b", "pass"),
    ]
    assert torch_parity.check(tmp_path / "b")


def test_a_case_stays_one_when_another_includes_it(tmp_path):
    made = case()
    made._replace(arrays={}).write(tmp_path / "a")
    np.savez(tmp_path / "a" / "all.npz", **made.computed(is_causal=True).arrays)
    made._replace(arrays={"y": made.arrays["y"]}).stating(include=["../a"], ignore=["all.y"]).write(tmp_path / "b")
    assert [result.status for result in torch_parity.check_all(tmp_path)] == ["fail", "pass"]


def test_settings_without_a_case_and_a_folder_without_any(tmp_path):
    assert "no case in" in torch_parity.check(tmp_path).error
    case().write(tmp_path / "done")
    (tmp_path / "forgotten").mkdir()
    (tmp_path / "forgotten" / "parity.toml").write_text("num_heads = 2")
    assert [result.status for result in torch_parity.check_all(tmp_path)] == ["pass", "error"]


def test_a_link_to_a_folder_above_ends(tmp_path):
    (case().write(tmp_path / "case") / "loop").symlink_to(tmp_path)
    assert len(torch_parity.check_all(tmp_path)) == 1


def test_an_emptied_case_and_a_link_to_a_lost_one_are_errors(tmp_path):
    (case().write(tmp_path / "a") / "logs").mkdir()
    (tmp_path / "b").mkdir()
    (tmp_path / "c").symlink_to("moved")
    (tmp_path / "tools" / "cache").mkdir(parents=True)
    (tmp_path / "tools" / "run.sh").touch()
    first, emptied, lost = torch_parity.check_all(tmp_path)
    assert first
    assert "Did its export run?" in emptied.error
    assert "link to moved" in lost.error


def test_shared_weights_on_another_drive(tmp_path, monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    made = case()
    np.save(tmp_path / "w_o.bias.npy", made.arrays["w_o.bias"])
    folder = made.having({"w_o.bias": None}).stating(include=["../w_o.bias.npy"]).write(tmp_path / "case")
    with monkeypatch.context() as patch:
        patch.setattr("os.path.relpath", across_drives)
        result = torch_parity.check(folder)
    assert result
