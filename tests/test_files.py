"""Array files as writers really save them, and as they get damaged."""

import io
import os
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file

import torch_parity
from helpers import case, damaged
from torch_parity.formats.safetensors_file import read_safetensors


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def raw(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def archive(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return file.getvalue()


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def header(shape, descr="<f4"):
    return f"{{'descr':'{descr}','fortran_order':False,'shape':{shape}}}"


def check_with(folder, name, content):
    """The case with its y in this file."""
    made = case()
    made.having({"y": None}).write(folder)
    (folder / name).write_bytes(content(made.arrays["y"]))
    return torch_parity.check(folder)


ODD = {
    "big-endian": ("y.npy", lambda y: npy(y.astype(">f4"))),
    "Fortran order": ("y.npy", lambda y: npy(np.asfortranarray(y))),
    "version 3": ("y.npy", lambda y: npy(y, (3, 0))),
    "unaligned header": ("y.npy", lambda y: raw(header("(3,5,8,)") + " ", y.tobytes())),
    "upper case": ("Y.NPY", npy),
    "unnamed member": ("y.npz", lambda y: archive({"arr_0.npy": npy(y)})),
    "compressed bundle": ("out.npz", lambda y: archive({"y.npy": npy(y)}, zipfile.ZIP_DEFLATED)),
    "member without suffix": ("out.npz", lambda y: archive({"y": npy(y)})),
    "zipped on a Mac": ("out.npz", lambda y: archive({"y.npy": npy(y), "__MACOSX/": "", "__MACOSX/._y.npy": "?"})),
    "safetensors": ("out.safetensors", lambda y: save({"y": y}, {"format": "np"})),
}
DAMAGED = {
    "empty": ("y.npy", lambda y: b"", "is empty"),
    "cut short": ("y.npy", lambda y: npy(y)[:-4], "cut short"),
    "appended": ("y.npy", lambda y: npy(y) * 2, "appended"),
    "doubles as floats": ("y.npy", lambda y: raw(header(y.shape), y.astype(float).tobytes()), "wrong type"),
    "text mode": ("y.npy", lambda y: npy(y).replace(b"\n", b"\r\n"), "binary mode"),
    "raw floats": ("y.npy", lambda y: y.tobytes(), "no .npy header"),
    "unbalanced header": ("y.npy", lambda y: raw(header("(3,5")), "damaged .npy header"),
    "huge shape": ("y.npy", lambda y: raw(header((2**70,))), "damaged .npy header"),
    "terabytes": ("y.npy", lambda y: raw(header((2**20, 2**20))), "over the limit"),
    "objects": ("y.npy", lambda y: npy(y.astype(object)), "pickled Python"),
    "LFS pointer": ("y.npy", lambda y: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "wrong suffix": ("y.npy", lambda y: archive({"y.npy": npy(y)}), "holds a .npz"),
    "unclosed archive": ("out.npz", lambda y: archive({"y.npy": npy(y)})[:-30], "not a complete"),
    "checksum": ("out.npz", lambda y: archive({"y.npy": npy(y)}).replace(y.tobytes(), (-y).tobytes()), "CRC"),
    "member twice": ("out.npz", lambda y: archive({"y.npy": npy(y), "y": npy(y)}), "twice"),
    "torch.save": ("out.npz", lambda y: pickled({"y": torch.tensor(y)}), "never unpickled"),
    "too many members": ("out.npz", lambda y: archive(dict.fromkeys(map(str, range(20_001)), "")), "the limit is"),
    "cut safetensors": ("out.safetensors", lambda y: save({"y": y})[:-4], "not a complete"),
    "lone shard": ("out-00001-of-00002.safetensors", lambda y: save({"y": y}), "00002-of-00002.safetensors is missing"),
}


@pytest.mark.parametrize("oddity", ODD)
def test_an_oddity_gives_the_clean_result(tmp_path, oddity):
    result = check_with(tmp_path, *ODD[oddity])
    assert (result.status, result.score) == ("pass", case().check().score)


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage):
    name, content, words = DAMAGED[damage]
    result = check_with(tmp_path, name, content)
    assert result.status == "error"
    assert name in result.message
    assert words in result.message


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_larger_than_the_first_read(tmp_path, save):
    made = case(head_dim=100)
    made._replace(arrays={}).write(tmp_path)
    save(path := tmp_path / "all.npz", **made.arrays)
    assert torch_parity.check(tmp_path).score == made.check().score
    content = bytearray(path.read_bytes())
    content[100_000] ^= 1
    path.write_bytes(content)
    assert '"w_q.weight" in all.npz is damaged' in torch_parity.check(tmp_path).error


def test_an_archive_that_claims_more_than_it_holds(tmp_path):
    def content(y):
        whole, size = archive({"y.npy": npy(y)}), struct.pack("<I", len(npy(y)))
        return whole.replace(size * 2, size + struct.pack("<I", 2**31))

    assert "claims more data" in check_with(tmp_path, "out.npz", content).error


def test_other_files_are_ignored_and_a_pipe_is_not_opened(tmp_path):
    case().write(tmp_path)
    for name in "._y.npy", "notes.txt":
        (tmp_path / name).write_text("?")
    assert torch_parity.check(tmp_path)
    os.mkfifo(tmp_path / "x.npy")
    assert "not a regular file" in torch_parity.check(tmp_path).error


@pytest.mark.parametrize("way", ["V2", "safetensors", "uint16"])
def test_bfloat16(tmp_path, way):
    made = case(precision="bfloat16")
    y = made.arrays["y"]
    assert y.dtype == ml_dtypes.bfloat16
    made.having({"y": None}).stating(precision="bfloat16" if way == "uint16" else None).write(tmp_path)
    if way == "safetensors":
        save_file({"y": y}, tmp_path / "out.safetensors")
    else:
        np.save(tmp_path / "y.npy", y.view(way))
    result = torch_parity.check(tmp_path)
    assert (result.status, result.precision, result.score) == ("pass", "bfloat16", made.check().score)


@pytest.mark.parametrize("name", ["q.npy", "plain.npz", "packed.npz", "out.safetensors", "parity.toml"])
def test_random_damage_always_gives_a_result(tmp_path, name):
    made = case()
    made.having(dict.fromkeys("kvy")).write(tmp_path)
    np.savez(tmp_path / "plain.npz", k=made.arrays["k"])
    np.savez_compressed(tmp_path / "packed.npz", v=made.arrays["v"])
    save_file({"y": made.arrays["y"]}, tmp_path / "out.safetensors")
    assert torch_parity.check(tmp_path)
    statuses = set()
    for content in damaged((tmp_path / name).read_bytes(), 300):
        (tmp_path / name).write_bytes(content)
        statuses.add(torch_parity.check(tmp_path, diagnose=False).status)
    assert "error" in statuses


@pytest.mark.parametrize("field", [28, 30, 32], ids=["name", "extra", "comment"])
def test_a_damaged_length_does_not_hide_the_next_member(tmp_path, field):
    def content(y):
        damaged = bytearray(archive({"y.npy": npy(y), "attn_weights.npy": npy(y)}))
        damaged[damaged.index(b"PK\1\2") + field] = 99
        return bytes(damaged)

    assert "out.npz is not a complete" in check_with(tmp_path, "out.npz", content).error


def test_a_safetensors_file_that_is_exported_again_during_a_check(tmp_path):
    save_file({"a": np.ones(4, "f4"), "b": np.zeros(4, "f4")}, path := tmp_path / "case.safetensors")
    _, second = read_safetensors(str(path), path.name, path.read_bytes(), lambda _: True)
    assert second.read().tolist() == [0] * 4
    save_file({"a": np.ones(8, "f4")}, path)
    with pytest.raises(torch_parity.CaseError, match="changed while it was read"):
        second.read()
