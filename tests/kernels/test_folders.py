"""Each folder of csrc/ uses only those after it."""

import re
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
LAYERS = [
    {"host"},
    {"split_d"},
    {"decode", "latent", "prefill"},
    {"attention"},
    {"formats"},
    {"cache"},
    {"schedule"},
    {"ptx"},
    {"base"},
]


def test_includes_run_one_way():
    depth = {folder: index for index, layer in enumerate(LAYERS) for folder in layer}
    uses = {
        (path.relative_to(CSRC).parts[0], used, path.name)
        for path in CSRC.rglob("*.*")
        for used in re.findall(r'#include "([^/"]*)', path.read_text())
    }
    assert {user for user, _, _ in uses} == depth.keys()
    assert [use for use in uses if use[0] != use[1] and depth[use[0]] >= depth[use[1]]] == []
