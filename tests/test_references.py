"""Any torch module or function as the reference."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_parity
from helpers import causes, normal
from torch_parity.formats.stored import to_numpy

PRECISIONS = ["float32", "float16", "bfloat16"]


def filled(module):
    with torch.no_grad():
        for seed, weight in enumerate(module.parameters(), 1):
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
            weight.copy_((normal(*weight.shape, seed=seed) * scale).bfloat16().half())
    return module.eval()


@torch.no_grad()
def computed(module, x, precision="float32"):
    dtype = getattr(torch, precision)
    y = copy.deepcopy(module).to(dtype)(x.to(dtype))
    return (y[0] if isinstance(y, tuple) else y).float()


def write(folder, arrays, toml):
    folder.mkdir()
    np.savez(folder / "case.npz", **{name: to_numpy(array) for name, array in arrays.items()})
    (folder / "parity.toml").write_text(toml)
    return folder


LAYERS = {
    "LayerNorm": ({"normalized_shape": 24}, (3, 5, 24)),
    "RMSNorm": ({"normalized_shape": 24}, (5, 24)),
    "GroupNorm": ({"num_groups": 2, "num_channels": 6}, (2, 6, 5, 5)),
    "InstanceNorm1d": ({"num_features": 3, "affine": True}, (2, 3, 20)),
    "BatchNorm1d": ({"num_features": 6}, (9, 6)),
    "Conv2d": ({"in_channels": 3, "out_channels": 4, "kernel_size": [3, 2]}, (2, 3, 7, 7)),
    "ConvTranspose1d": ({"in_channels": 3, "out_channels": 4, "kernel_size": 3, "stride": 2}, (2, 3, 9)),
    "Linear": ({"in_features": 300, "out_features": 1}, (40, 300)),
    "GELU": ({"approximate": "tanh"}, (50,)),
    "Mish": ({}, (4, 30)),
    "ReLU": ({"inplace": True}, (4, 30)),
    "GLU": ({}, (4, 30)),
    "Softmax": ({"dim": 0}, (40, 3)),
    "LogSoftmax": ({"dim": -1}, (4, 300)),
    "AvgPool1d": ({"kernel_size": 5}, (2, 3, 50)),
    "Upsample": ({"scale_factor": 2, "mode": "bilinear"}, (1, 2, 5, 5)),
    "GRU": ({"input_size": 6, "hidden_size": 20}, (7, 2, 6)),
    "TransformerEncoderLayer": ({"d_model": 16, "nhead": 2, "dim_feedforward": 20}, (5, 2, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_torch_passes_and_one_wrong_element_fails(name):
    arguments, shape = LAYERS[name]
    module, x = filled(getattr(nn, name)(**arguments)), normal(*shape)
    check = functools.partial(torch_parity.check, reference=f"torch.nn.{name}", arguments=arguments, diagnose=False)
    for precision in PRECISIONS:
        assert check({**module.state_dict(), "x": x, "y": computed(module, x.clone(), precision)}, precision=precision)
    y = computed(module, x.clone())
    y.view(-1)[3] += 1e-3
    assert check({**module.state_dict(), "x": x, "y": y}).status == "fail"


def test_a_function_takes_arrays_by_the_names_of_its_parameters():
    x, weight = normal(3, 8), normal(5, 8, seed=1)
    assert torch_parity.check({"x": x, "weight": weight, "y": x @ weight.T}, reference="torch.nn.functional.linear")
    arrays = {"input": x, "y": x.softmax(0)}
    assert torch_parity.check(arrays, reference="torch.nn.functional.softmax", arguments={"dim": 0})
    assert torch_parity.check(arrays, reference="torch.nn.functional.softmax", arguments={"dim": 1}).status == "fail"


def test_tuples_and_dicts_name_their_outputs():
    x = normal(4, 20)
    assert torch_parity.check({"x": x, "y.0": x.exp(), "y.1": x.sum(-1)}, reference=lambda x: (x.exp(), x.sum(-1)))
    result = torch_parity.check({"x": x, "up": x + 1, "down": x + 1}, reference=lambda x: {"up": x + 1, "down": x - 1})
    assert {output.name: output.status for output in result.outputs} == {"up": "pass", "down": "fail"}


def test_a_sequential_sum_that_is_small_by_chance_passes():
    x = normal(200, 4096) + torch.linspace(3, -3, 4096)
    weight = normal(1, 4096, seed=1).abs()
    y = np.cumsum((x * weight).numpy(), -1)[:, -1:]
    assert torch_parity.check({"x": x, "weight": weight, "y": y}, reference="torch.nn.functional.linear")


class Block(nn.Module):
    """Written out operator by operator, with casts to float32."""

    def __init__(self, width=16, eps=1e-6, base=1e4, window=4, scale=1.0, neighbours=False):
        super().__init__()
        self.eps, self.window, self.scale, self.neighbours = eps, window, scale, neighbours
        self.gain, self.qkv, self.out = (
            nn.Parameter(torch.ones(width)),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.register_buffer("frequencies", base ** (-torch.arange(0, 8, 2).float() / 8), persistent=False)

    def rotated(self, x):
        angles = torch.arange(x.shape[-2])[:, None] * self.frequencies.float()
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if self.neighbours else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(self, x):
        h = x.float()
        h = (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.gain
        q, k, v = self.qkv(h).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        scores = self.rotated(q) @ self.rotated(k).mT * (self.scale / math.sqrt(8))
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        scores = scores.masked_fill((distance < 0) | (distance >= self.window), -math.inf)
        mixed = scores.softmax(-1, dtype=torch.float32).to(x.dtype) @ v
        y = self.out(mixed.transpose(1, 2).flatten(2))
        y += x
        return y


def block_case(precision="float32", **fault):
    x = normal(2, 9, 16)
    return {**filled(Block()).state_dict(), "x": x, "y": computed(filled(Block(**fault)), x.clone(), precision)}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_users_class_passes(precision):
    assert torch_parity.check(block_case(precision), reference=Block, precision=precision)


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ({"eps": 0.02}, "norm-eps", "eps is 0.02"),
        ({"base": 500.0}, "rope-base", "base is 500"),
        ({"neighbours": True}, "rope-pairing", "neighbouring"),
        ({"window": 5}, "window", "too wide"),
        ({"scale": 0.5}, "score-scale", "0.5 times"),
    ],
)
def test_causes_apply_to_operators_that_are_written_out(fault, cause, words):
    result = torch_parity.check(block_case(**fault), reference=Block)
    assert causes(result)[0] == (cause,)
    assert words in result.message
    assert "Or set" not in result.message  # no setting changes a module


def test_the_exact_run_is_float64_despite_casts_and_float32_tables():
    arrays, module = block_case(), filled(Block()).double()
    module.frequencies = 1e4 ** (-torch.arange(0, 8, 2).double() / 8)

    class NoFloat32(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (
                args[0]
                if function is torch.Tensor.float
                else function(*args, **((kwargs and "dtype" not in kwargs and kwargs) or {}))
            )

    with torch.no_grad(), NoFloat32():
        expected = module(arrays["x"].double())
    assert np.abs(torch_parity.reference_outputs(arrays, reference=Block)["y"] - expected.numpy()).max() < 1e-13


def test_the_users_module_and_the_host_are_left_as_they_were():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout, self.seen = nn.Linear(8, 8), nn.Dropout(0.5), []
            self.register_buffer("calls", torch.zeros((), dtype=torch.long))

        def forward(self, x):
            self.calls += 1
            self.seen.append(x)
            self.linear.bias.data.mul_(2)
            return self.dropout(self.linear(x))

    module, x = Counting(), normal(5, 8)
    y = computed(copy.deepcopy(module).eval(), x)
    before, attributes, random_state = copy.deepcopy(module.state_dict()), set(vars(module)), torch.get_rng_state()
    assert torch_parity.check({"x": x, "y": y}, reference=module)
    assert all(
        value.equal(before[name]) and value.dtype == before[name].dtype for name, value in module.state_dict().items()
    )
    assert (module.training, module.dropout.training, module.seen, set(vars(module))) == (True, True, [], attributes)
    assert torch.get_rng_state().equal(random_state)
    assert torch.get_default_dtype() == torch.float32


def test_a_decoder_layer_keeps_its_activation():
    module = filled(nn.TransformerDecoderLayer(16, 2, 20, activation=nn.GELU()))
    tgt, memory = normal(5, 2, 16), normal(7, 2, 16, seed=1)
    assert torch_parity.check({"tgt": tgt, "memory": memory, "y": module(tgt, memory)}, reference=module)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gradients(precision):
    module, x, upstream = filled(Block()).to(getattr(torch, precision)), normal(2, 9, 16), normal(2, 9, 16, seed=3)
    leaf = x.to(module.gain.dtype).requires_grad_()
    (y := module(leaf * 1)).backward(upstream.to(y.dtype))
    gradients = {f"grad.{name}": weight.grad for name, weight in module.named_parameters()} | {"grad.x": leaf.grad}
    arrays = {**module.state_dict(), "x": leaf, "y": y, "grad.y": upstream, **gradients}
    x.requires_grad_(False)
    assert torch_parity.check(arrays, reference=Block, precision=precision)
    arrays["grad.gain"] = 0.6 * module.gain.grad
    result = torch_parity.check(arrays, reference=Block, precision=precision, diagnose=False)
    assert [output.name for output in result.outputs if output.status == "fail"] == ["grad.gain"]


def test_positions_and_masks_get_no_noise_even_as_floats():
    def looked_up(x, mask):
        buckets = (torch.log(mask.cumsum(-1) * 8) / math.log(2)).long()
        return x[buckets] * 2

    x, mask = normal(12, 20), torch.ones(3, 32)
    arrays = {"x": x, "mask": mask, "y": looked_up(x, mask)}
    assert torch_parity.check(arrays, reference=looked_up, precision="bfloat16")
    assert (
        torch_parity.check(arrays | {"y": arrays["y"].roll(1, 1)}, reference=looked_up, precision="bfloat16").status
        == "fail"
    )


def test_a_reference_that_magnifies_rounding_is_inconclusive():
    x = normal(6, 30)
    result = torch_parity.check({"x": x, "y": (x * 3e5).sin()}, reference=lambda x: (x * 3e5).sin())
    assert result.status == "inconclusive"
    assert "could hardly fail" in result.message


@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: np.random.default_rng().random()])
def test_a_reference_that_is_not_deterministic_is_inconclusive(draw):
    x = normal(6, 30)
    result = torch_parity.check({"x": x, "y": x}, reference=lambda x: x + 1e-6 * draw(x))
    assert result.status == "inconclusive"
    assert "not deterministic" in result.message


def experts(x, router, tables, swapped=()):
    weights, chosen = (x @ router.T).softmax(-1).topk(3 if swapped else 2)
    if swapped:
        kept = torch.tensor([[0, 2] if token in swapped else [0, 1] for token in range(len(x))])
        weights, chosen = weights.gather(1, kept), chosen.gather(1, kept)
    return sum(weights[:, n, None] * (tables[chosen[:, n]] @ x[..., None])[..., 0] for n in range(2))


def test_a_near_tie_of_experts_may_go_either_way_but_no_other_choice():
    x, router, tables = normal(12, 16), normal(4, 16, seed=1) / 4, normal(4, 16, 16, seed=2) / 4
    second, third = (x[5] @ router.T).topk(3).indices[1:]
    gap = router[second] - router[third]
    x[5] -= gap * (x[5] @ gap) / (gap @ gap)
    results = [
        torch_parity.check(
            {"x": x, "router": router, "tables": tables, "y": experts(x, router, tables, swapped)}, reference=experts
        )
        for swapped in ([-1], [5], [7], [5, 7])
    ]
    assert [result.status for result in results] == ["pass", "pass", "fail", "fail"]
    assert sum("tie" in note for result in results[:2] for note in result.notes) == 1


REFERENCES = "from os import system\n\ndef doubled(x, factor=2):\n    return x * factor\n"


def test_a_file_of_references_serves_the_command(parity, tmp_path):
    (tmp_path / "mine.py").write_text(REFERENCES)
    write(
        tmp_path / "case", {"x": normal(3, 9), "y": normal(3, 9) * 3}, 'reference = "doubled"\n[arguments]\nfactor = 3'
    )
    assert parity("check", "case", "--references", "mine.py").status == 0
    assert parity("check", "case", "--references", "mine.py", "--set", "arguments.factor=2").status == 1
    assert "--references FILE" in parity("check", "case").out
    assert "is no file" in parity("check", "case", "--references", "yours.py").err
    assert "y: float64 [3, 9]" in parity("reference", "case", "--references", "mine.py").out


@pytest.mark.parametrize(
    "name",
    ["system", "os.system", "torch.load", "torch.nn.functional.torch", "torch.nn.functional.importlib.import_module"],
)
def test_a_case_folder_cannot_make_other_code_run(name, parity, tmp_path):
    (tmp_path / "mine.py").write_text(REFERENCES)
    write(tmp_path / "case", {"y": normal(3)}, f'reference = "{name}"\n[arguments]\ncommand = "touch ran"')
    assert parity("check", "case", "--references", "mine.py").status == 2
    (tmp_path / "case/parity.toml").write_text('reference = "doubled"\nreferences = "../mine.py"')
    assert "is not a setting" in parity("check", "case").out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bias": None}, 'no "bias"'),
        ({"weight": normal(4, 3)}, "has the shape [4, 3]"),
        ({"gamma": normal(3)}, "no weight, input or output"),
        ({"x": None}, 'no "input"'),
        ({"x": normal(2, 5)}, "cannot run on x [2, 5]"),
        ({"y": None}, "no output"),
        ({"bias": torch.full((3,), math.nan)}, "must be finite"),
    ],
)
def test_arrays_that_do_not_fit_are_errors(change, words):
    arrays = {"weight": normal(3, 4), "bias": normal(3), "x": normal(2, 4), "y": normal(2, 3)} | change
    result = torch_parity.check(arrays, reference="torch.nn.Linear", arguments={"in_features": 4, "out_features": 3})
    assert result.status == "error"
    assert words in result.message


def test_an_audit_plants_faults_in_a_reference(parity, tmp_path):
    for name, scale in ("usual", 1), ("small", 0.003):
        x = normal(5, 24) * scale
        arrays = {"weight": normal(24), "x": x, "y": functional.rms_norm(x, [24], normal(24), 1e-5)}
        write(tmp_path / name, arrays, 'reference = "torch.nn.RMSNorm"\n[arguments]\nnormalized_shape = 24\neps = 1e-5')
    for paths, is_caught in (["usual", "--set", "precision=float16"], False), (["usual", "small"], True):
        caught = {one["cause"]: one["caught"] for one in parity("audit", *paths, "--json").json["causes"]}
        assert (caught["norm-eps"], caught["norm-rms"], "causal" in caught) == (is_caught, True, False)


def test_outputs_without_a_y_can_be_saved(parity, tmp_path):
    (tmp_path / "mine.py").write_text("def pair(x): return x.argmax(-1), x.exp()")
    write(tmp_path / "case", {"x": normal(3, 4)}, 'reference = "pair"')
    assert "none is y" in parity("reference", "case", "--references=mine.py", "--out=y.npy").err
    assert parity("reference", "case", "--references=mine.py", "--out=out").status == 0
    assert np.load(tmp_path / "out/y.1.npy").shape == (3, 4)


@pytest.mark.parametrize("eps", [lambda x: 1e-5, lambda x: torch.finfo(x.dtype).eps])
def test_tf32_products_pass_once_they_are_stated(eps):
    def normed_product(x, weight):
        y = x @ weight
        return y * (y.square().mean(-1, keepdim=True) + eps(y)).rsqrt()

    arrays = {"x": normal(9, 64) / 3, "weight": normal(64, 48) / 3}  # with more bits than tf32 keeps
    cut = [(x.view(torch.int32) >> 13 << 13).view(torch.float32) for x in arrays.values()]
    arrays["y"] = normed_product(*cut)
    assert "tf32" in torch_parity.check(arrays, reference=normed_product).message
    assert torch_parity.check(arrays, reference=normed_product, precision="tf32")
    assert not torch_parity.check(arrays | {"y": arrays["y"] * 1.1}, reference=normed_product, precision="tf32")


def test_annotations_may_use_names_that_only_a_type_checker_imports():
    def doubled(x: Float[torch.Tensor]):  # noqa: F821
        return 2 * x

    assert torch_parity.check({"x": normal(3, 4), "y": 2 * normal(3, 4)}, reference=doubled)


@pytest.mark.parametrize(("form", "words"), [("none", "exact (erf) GELU"), ("tanh", "tanh approximation of GELU")])
def test_of_two_forms_that_fit_in_one_module_the_real_one_is_named(form, words):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).half()
    faulty = nn.Sequential(*module[:1], nn.GELU(form), *module[2:])
    x = 30 * normal(20, 32).half()  # so large that the two GELUs differ by less than a rounding
    assert words in torch_parity.check({"x": x, "y": faulty(x)}, reference=module).message
