"""Each folder of src includes only the folders below it, so there is no cycle."""

import re

import pytest
from commands import ROOT

# From the bottom up. A folder may use those of earlier layers, and not its neighbours.
LAYERS = [
    ["library/core"],
    ["library/lanes"],
    ["library/cpu", "library/cuda"],
    ["library/comm"],
    ["library/tuning"],
    ["library/ops"],
    ["library/runtime"],
    ["tools/common"],
    ["tools/acl", "tools/check", "tools/link", "tools/search", "tools/simulation"],
]
HEIGHTS = {folder: height for height, layer in enumerate(LAYERS) for folder in layer}


def test_every_folder_has_a_layer():
    folders = {str(path.relative_to(ROOT / "src")) for path in ROOT.glob("src/*/*")}
    assert folders == set(HEIGHTS)


@pytest.mark.parametrize("folder", HEIGHTS)
def test_includes_point_down(folder):
    below = [other for other, height in HEIGHTS.items() if height < HEIGHTS[folder]]
    allowed = {"plait", *(name.split("/")[1] for name in (folder, *below))}
    for path in (ROOT / "src" / folder).rglob("*.*"):
        included = set(re.findall(r'^#include "([^/"]+)', path.read_text(), re.MULTILINE))
        assert included <= allowed, path
