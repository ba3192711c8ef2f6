import numpy as np

from helpers import ROOT, case, drawn


def blind(parity, folder):
    causes = parity("audit", folder, "--json").json["causes"]
    return {one["cause"]: one["blind_spots"][0] for one in causes if not one["caught"]}


def test_the_fixtures_have_no_blind_spot(parity):
    done = parity("audit", ROOT / "fixtures", "--fail-under", 100)
    assert (done.status, "BLIND" in done.out) == (0, False)


def test_one_key_hides_the_scale(parity):
    folder = case(key_len=1).write("one")
    assert "one key" in blind(parity, folder)["score-scale"]["reason"]
    assert parity("audit", folder).status == 0
    assert parity("audit", folder, "--fail-under", 90).status == 1


def test_default_norms_hide_a_swap(parity):
    made = drawn("encoder_layer")
    plain = {name: np.full(8, name.endswith("weight"), np.float32) for name in made.arrays if name.startswith("norm")}
    made.having(plain).computed().write("suite/plain")
    assert blind(parity, "suite")["norms-swapped"]["reason"] == "all norm weights are 1"
    made.computed().write("suite/random")
    assert "norms-swapped" not in blind(parity, "suite")


def test_small_weights_hide_attention_in_half_precision(parity):
    made = drawn("encoder_layer", precision="float16")
    small = {name: array * 0.02 * 8**0.5 for name, array in made.arrays.items() if "attn" in name}
    made.having(small).computed().write("small")
    out = parity("audit", "small").out
    assert "No case would fail if queries and keys are ignored" in out
    assert "hides in float16 rounding noise" in out


def test_only_causes_of_the_suite_s_kinds_count(parity):
    ids = [one["cause"] for one in parity("audit", case().write("mha"), "--json").json["causes"]]
    assert "softmax-axis" in ids
    assert not {"activation", "rope-base", "softmax-backward"} & set(ids)


def test_a_case_that_cannot_be_read_is_an_error(parity):
    assert parity("audit", case().having({"y": None}).write("bad")).status == 2
