"""States that 0.2.0 saved go on with the batches that it gave, on the same two ranks and on three."""

import json

import pytest

from tests.golden.release_0_2.states import CASES, FILES, loader_sequel, sequel

pytestmark = pytest.mark.filterwarnings("ignore:.*equal steps")

SAVED = json.loads((FILES / "states.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_a_state_goes_on_as_it_did(name):
    found = {world: sequel(CASES[name], SAVED[name]["state"], int(world)) for world in ("2", "3")}
    assert found == SAVED[name]["sequels"]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_of_a_stateful_loader_goes_on_as_it_did(workers):
    saved = json.loads((FILES / "loaders.json").read_text())[str(workers)]
    assert loader_sequel(saved["state"], workers) == saved["sequel"]
