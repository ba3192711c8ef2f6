import json
from typing import NamedTuple

import pytest

import kernel_variants
import variants
from torch_parity import cli
from torch_parity.diagnosis import search


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def _outside_github(monkeypatch):
    """Or the failures that the tests bring about would be annotated in the project's own CI."""
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


@pytest.fixture
def parity(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return Finished(cli.main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def short_search(monkeypatch):
    """For a test that is not about the search, but has a failure on which it would spend all of its budget."""
    monkeypatch.setattr(search, "QUICK_WORK", 1)
    monkeypatch.setattr(search, "WANTED_RUNS", 3)


@pytest.fixture(scope="session")
def cpp(tmp_path_factory):
    """The command line of the C++ example, with the named faults or ways to do the arithmetic switched on."""
    program = variants.build(tmp_path_factory.mktemp("variants"))
    return lambda *names: variants.command(program, *names)


@pytest.fixture(scope="session")
def tiled(tmp_path_factory):
    """The same for the example's tiled kernel."""
    program = kernel_variants.build(tmp_path_factory.mktemp("tiled"))
    return lambda *names: variants.command(program, *names)
