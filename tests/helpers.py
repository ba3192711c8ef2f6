"""Small random cases whose outputs come from whole torch.nn modules, by code that the package does not share."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import plain_torch
import torch_parity
from torch_parity.formats.stored import from_memory, to_numpy
from torch_parity.models.build import build_case
from torch_parity.settings.stated import state
from torch_parity.sweeps.example import Example, make_arrays
from torch_parity.sweeps.kind_space import make_space

ROOT = Path(__file__).parent.parent
PARITY = [sys.executable, "-m", "torch_parity"]
SHAPE = {"batch": 3, "query_len": 5, "key_len": 7, "num_heads": 2, "head_dim": 4, "dim_feedforward": 11}


class Made(NamedTuple):
    settings: dict
    arrays: dict

    def check(self, **settings):
        return torch_parity.check(self.arrays, **self.settings | settings)

    def having(self, arrays):
        """An array of None is removed."""
        return self._replace(arrays={name: a for name, a in (self.arrays | arrays).items() if a is not None})

    def stating(self, **settings):
        return self._replace(settings={key: v for key, v in (self.settings | settings).items() if v is not None})

    def computed(self, **settings):
        """With the outputs of an implementation that has these settings."""
        s = self.settings | settings
        given = {name: a for name, a in self.arrays.items() if name == "grad.y" or not name.startswith(("y", "grad."))}
        outputs = plain_torch.outputs(given, s, getattr(torch, s["precision"]))
        return self.having({name: to_numpy(tensor) for name, tensor in outputs.items()})

    def write(self, folder):
        Example(self.settings, self.arrays).write(folder)
        return Path(folder)


def drawn(kind="mha", seed=0, **fixed):
    """A case without outputs."""
    defaults = {"kind": kind, "gradients": False, "values": "normal", "num_layers": 2, **SHAPE}
    space = make_space(defaults | fixed, {}, "the test")
    settings = space.settings(space.draw(lambda options: options[0])) | {"seed": seed}
    return Made(settings, make_arrays(settings))


def case(kind="mha", seed=0, **fixed):
    return drawn(kind, seed, **fixed).computed()


def built(made, **options):
    """As the package holds it."""
    return build_case(list(from_memory(made.arrays)), state(made.settings, "the test"), **options)


def filled(made, values):
    """Each named array gets these values, broadcast to its shape."""
    arrays = {name: np.broadcast_to(value, made.arrays[name].shape) for name, value in values.items()}
    return made.having({name: array.astype(np.float32, order="C") for name, array in arrays.items()})


def causes(result):
    return [explanation.causes for explanation in result.explanations]


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def normal(*shape, seed=0):
    """Values that every precision holds."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().half().float()


def damaged(content, count):
    """Copies with a few bytes changed, removed or inserted, mostly near the ends, where the headers are."""
    rng = np.random.default_rng(len(content))
    for _ in range(count):
        copy = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.choice([rng.integers(len(content)), rng.integers(160), -rng.integers(100)])) % len(content)
            new = rng.choice([rng.bytes(2).hex(), "ff" * 4, "00", "39" * 9, "2d", "28", "22", ""])
            copy[at : at + rng.choice([len(new) // 2] * 4 + [0, 1, len(content)])] = bytes.fromhex(new)
        yield bytes(copy)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
