"""Each op's record and lowering, against eager, on drawn calls. The builder checks itself too."""

import pytest
from ops.samples import ABSENT, SAMPLES
from ops.trial import trial

from sotjit.graph.ops import OPS
from sotjit.prims.lowerings.registry import RULES

SEEDS = range(8)
# Those that tests/training and test_growing_caches.py cover.
UPDATES = {name for name, op in OPS.items() if not op.has_results} | {"merge_rows", "first_part"}


def test_every_record_that_can_be_certain_has_samples():
    certain = {name for name, op in OPS.items() if op.rule and op.dtypes}
    assert certain - SAMPLES.keys() - ABSENT == UPDATES


@pytest.mark.parametrize("name", [name for name in SAMPLES if OPS[name].static])
def test_paddles_executor_gives_what_eager_does(name):
    assert any([trial(name, seed, "pir").graphs for seed in SEEDS[:3]])


@pytest.mark.parametrize("name", [name for name in SAMPLES if name in RULES])
def test_the_lowering_gives_what_eager_does(name):
    """It goes on to further seeds until the op has been native."""
    names = set()
    for seed in range(100):
        fragments = trial(name, seed, "native").fragments
        names.update(node.name.removesuffix("_") for info in fragments for node in info.kernels())
        if name in names and seed >= SEEDS[-1]:
            break
    assert name in names


def test_every_lowering_has_samples():
    """The two with a mask are what is left of an op once its dropout is drawn."""
    others = {name.removesuffix("_") for name in UPDATES} | {"apply_mask", "rnn_with_mask"}
    assert RULES.keys() - SAMPLES.keys() - ABSENT == others


@pytest.mark.parametrize("name", SAMPLES)
def test_the_record_says_what_eager_does(name):
    graphs = [graph for seed in SEEDS for graph in trial(name, seed, "eager").graphs]
    nodes = [node for graph in graphs for node in graph.nodes]
    assert any(node.name.removesuffix("_") == name and node.params for node in nodes)
