"""Case folders as earlier releases stored them. The samples are never written again: a new format gets a new folder.

Beside each folder, a JSON file lists its cases and the outputs that its own release compared.
"""

import json
from pathlib import Path

import pytest

import torch_parity

RELEASES = sorted((Path(__file__).parent / "released").glob("*.json"))


@pytest.mark.parametrize("listing", RELEASES, ids=lambda listing: listing.stem)
def test_every_case_opens_whole_and_passes(listing):
    root = listing.with_suffix("")
    results = {Path(result.path).relative_to(root).as_posix(): result for result in torch_parity.check_all(root)}
    assert [str(result) for result in results.values() if not result] == []
    compared = {name: [output.name for output in result.outputs] for name, result in results.items()}
    assert compared == json.loads(listing.read_text())
