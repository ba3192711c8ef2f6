"""Traces: dumps along the way, under any name and in any layout."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import torch_parity
import traces as planted
from helpers import causes, drawn
from tiny_models import inputs_for, save, tiny

B, L, H, D = 3, 6, 2, 4


def run(arrays, faults=None):
    """Two pre-norm encoder layers: y, and every value on the way. `faults` changes values by their names."""
    weights, values = {name: torch.from_numpy(array) for name, array in arrays.items()}, {}

    def value(name, tensor):
        values[name] = (faults or {}).get(name, lambda x: x)(tensor)
        return values[name]

    def module(name, x):
        weight, bias = weights[f"layers.{name}.weight"], weights[f"layers.{name}.bias"]
        return value(
            name,
            functional.linear(x, weight, bias) if weight.ndim > 1 else functional.layer_norm(x, [H * D], weight, bias),
        )

    x = weights["x"]
    for n in range(2):
        h = module(f"{n}.norm1", x)
        q, k, v = (module(f"{n}.self_attn.w_{part}", h).unflatten(-1, (H, D)).transpose(1, 2) for part in "qkv")
        hidden = weights["key_padding_mask"][:, None, None] if "key_padding_mask" in weights else torch.tensor(False)
        p = value(f"{n}.p", (q @ k.mT / D**0.5).masked_fill(hidden, -torch.inf).softmax(-1))
        x = value(f"{n}.sum", x + module(f"{n}.self_attn.w_o", (p @ v).transpose(1, 2).flatten(2)))
        up = module(f"{n}.linear1", module(f"{n}.norm2", x))
        x = value(f"{n}.out", x + module(f"{n}.linear2", value(f"{n}.gelu", functional.gelu(up))))
    return x, values


LAYOUTS = [
    lambda x: x,
    lambda x: x.flatten(),
    lambda x: x.transpose(0, 1),
    lambda x: x.mT,
    lambda x: x.unflatten(-1, (H, -1)).transpose(1, 2) if x.shape[-1] == H * D else x,
    lambda x: x.half(),
]


def traced(faults=None, only=None, **settings):
    case = drawn("encoder", query_len=L, norm_first=True, activation="gelu", **settings)
    y, values = run(case.arrays, faults)
    names = [name for name in values if only is None or name.endswith(only)]
    dumps = {f"trace.{name}": LAYOUTS[n % len(LAYOUTS)](values[name]).contiguous() for n, name in enumerate(names)}
    return case.having({"y": y.numpy()} | {name: dump.numpy() for name, dump in dumps.items()})


def shifted(x):
    return x + 0.3 * x.roll(1, -1)


def scrambled(x):
    return x.flatten()[torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))].view(x.shape)


@pytest.mark.parametrize("fault", [shifted, scrambled])
@pytest.mark.parametrize("name", ["0.self_attn.w_q", "0.self_attn.w_v", "1.norm2", "1.linear1", "1.self_attn.w_o"])
@pytest.mark.parametrize("loose", [False, True])
def test_the_first_wrong_trace_and_its_step(name, fault, loose, tmp_path):
    case = traced({name: fault})
    if fault is scrambled:  # which only a layout that its shape shows can place
        case = case.having({f"trace.{name}": run(case.arrays, {name: fault})[1][name].numpy()})
    result = torch_parity.check(case.write(tmp_path)) if loose else case.check()
    assert result.first_wrong_trace == name
    assert f"the result of layers.{name}." in result.message


def test_a_pass_lists_its_matches_only_when_asked(parity, tmp_path):
    case = traced().having({"trace.junk": np.arange(7), "trace.x": traced().arrays["x"][:, -1]})
    case.write(tmp_path)
    (tmp_path / "trace.broken.npy").write_bytes(b"\x93NUMPY")
    case.arrays["trace.0.gelu"].astype("<f4").tofile(tmp_path / "trace.raw.bin")
    assert parity("check", ".").out == "1 passed, 0 failed\n"
    matches = {one["name"]: one for one in parity("check", ".", "-v", "--json").json["cases"][0]["traces"]}
    assert {name for name, one in matches.items() if one["status"] != "right"} == {"junk", "broken"}
    assert (matches["x"]["layout"], matches["raw"]["step"]) == ("the last token", "layers.0.activation")
    assert "trace.1.p" in parity("check", ".", "-v").out


def test_wrong_traces_never_fail_a_right_output():
    case = traced({"0.linear1": shifted})
    assert case.having({"y": traced().arrays["y"]}).check()


def test_another_quantity_is_not_blamed():
    case = traced({"1.linear2": shifted})
    values = run(case.arrays)[1]
    others = {
        "trace.a": 2 * values["0.self_attn.w_q"],
        "trace.b": values["1.gelu"].square(),
        "trace.c": scrambled(values["0.sum"]),
    }
    result = case._replace(arrays={name: other.numpy() for name, other in others.items()} | case.arrays).check()
    assert result.first_wrong_trace == "1.linear2"
    assert all(f'"{name}"' in result.message.rpartition("match no value")[2] for name in "abc")


def test_if_all_traces_are_right_the_steps_that_remain_are_named():
    result = traced({"1.linear2": shifted}, only=("gelu", "sum")).check()
    assert result.first_wrong_trace is None
    assert "one of these steps: layers.1.linear2 and layers.1.feed_forward.residual." in result.message


def test_two_bugs_are_found_one_after_the_other():
    def quick_gelu(case_values):
        return lambda _: case_values * torch.sigmoid(1.702 * case_values)

    first = {"0.gelu": quick_gelu(run(traced().arrays)[1]["0.linear1"])}
    result = traced(first | {"1.self_attn.w_v": scrambled}).check()
    assert (result.first_wrong_trace, causes(result)[0]) == ("0.gelu", ("activation",))
    assert "Or set" not in result.message  # the second layer has the stated activation
    assert traced({"1.self_attn.w_v": shifted}).check().first_wrong_trace == "1.self_attn.w_v"


def test_padded_rows_of_a_trace_may_hold_anything():
    case = traced({"1.linear1": shifted}, key_padding_mask="bool")
    values = run(case.arrays)[1]["0.norm1"].numpy()
    values[case.arrays["key_padding_mask"]] = 7
    assert case.having({"trace.0.norm1": values}).check().first_wrong_trace == "1.linear1"


def test_attention_maps_alone_are_evidence():
    case = drawn("mha", key_len=5).computed()
    weights = torch_parity.reference_outputs(case.arrays | {"attn_weights": np.zeros((3, 5, 5))}, **case.settings)[
        "attn_weights"
    ]
    result = case.having({"attn_weights": weights.astype("f4"), "y": np.roll(case.arrays["y"], 1, 1) ** 3}).check()
    assert "attn_weights is right. The fault is in one of these steps: w_v, weighted values and w_o." in result.message


def test_traces_of_a_module_with_the_other_rotary_pairing(tmp_path, short_search):
    model, dumps = tiny("Qwen3ForCausalLM"), {}
    faulty, inputs = tiny("Qwen3ForCausalLM"), inputs_for(model)
    faulty.model.layers[1].mlp.up_proj.weight.data[:, -1] = 0
    for name in "layers.1.self_attn.q_proj", "layers.1.mlp.up_proj", "layers.1.mlp.down_proj":
        faulty.model.get_submodule(name).register_forward_hook(lambda _, x, y, name=name: dumps.update({name[-6:]: y}))
    with torch.no_grad():
        logits = faulty(**inputs).logits
    dumps["q_proj"] = dumps["q_proj"].unflatten(-1, (4, 2, 4)).mT
    result = torch_parity.check(
        save(tmp_path, model, inputs | {"logits": logits} | {f"trace.{k}": v for k, v in dumps.items()})
    )
    assert result.diagnosis.traces.step == "model.layers.1.mlp.up_proj (linear)"
    assert result.diagnosis.traces.matches[0].layout == "with the other rotary pairing"


def test_unstated_precision_does_not_make_the_first_trace_the_culprit():
    def narrow(x):
        return x.bfloat16().float()

    names = run(traced().arrays)[1]
    result = traced(dict.fromkeys(names, narrow) | {"1.linear1": lambda x: narrow(shifted(x))}).check()
    assert result.first_wrong_trace == "1.linear1"
    assert 'assumes precision = "bfloat16"' in result.message


def test_an_unknown_array_gets_the_hint():
    assert 'name it "trace.q_proj_out"' in traced().having({"q_proj_out": np.ones(3)}).check().message


def test_the_header_keeps_the_order_of_the_cpp_examples_traces(tmp_path):
    program = planted.build(tmp_path / "build")
    for number in 2, 7, 18:
        folder = planted.traced_case(program, tmp_path / str(number), number, seed=100)
        assert torch_parity.check(folder).diagnosis.traces.step == list(planted.FAULTS)[number]
    names = (folder / "traces.txt").read_text().split()
    assert names[:2] == [json.dumps(7919 * n % 1009) for n in (1, 2)]


def test_a_misread_input_is_placed():
    made = drawn("encoder_layer")
    x = made.arrays["x"].copy()
    x[..., -1] = 0
    result = made.having({"y": made.having({"x": x}).computed().arrays["y"], "trace.read": x}).check()
    assert 'The first wrong trace is "read", the result of the input x.' in result.message
