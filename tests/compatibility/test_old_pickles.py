"""Decorated Layers and functions that earlier commits pickled still load, and run compiled."""

import functools
import json
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from compatibility import pickled_models as models
from support import processes
from support.versions import needs_paddle_3_3

import sotjit

NAMES = sorted(path.stem for path in models.FOLDERS["c5e7dc5"].glob("*.pickle"))


@pytest.fixture(params=models.COMMITS)
def load(request):
    return functools.partial(load_from, models.FOLDERS[request.param])


def load_from(folder, name):
    sotjit.reset()
    data = (folder / f"{name}.pickle").read_bytes()
    if b"_rebuild_tensor" in data:
        needs_paddle_3_3("pickling of tensors")
    return pickle.loads(data)


@pytest.mark.parametrize("again", [False, True], ids=["as_stored", "pickled_again"])
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_results_that_it_gave_then(load, name, again, request):
    target, expected = pickle.loads(pickle.dumps(load(name))) if again else load(name)
    if name.endswith("static_forward"):
        sotjit.install()
        request.addfinalizer(sotjit.uninstall)
    tolerance = 1e-2 if name == "layer_in_half" else 1e-5
    for _ in ("first", "cached"):
        for ours, stored in zip(models.output_and_gradient(target), expected, strict=True):
            np.testing.assert_allclose(ours, stored, rtol=tolerance, atol=tolerance)
    counts = sotjit.stats()
    assert (counts.graphs, counts.breaks, counts.fallbacks) == (1, 0, 0)


@pytest.mark.parametrize("name", models.OPTIONS)
def test_it_keeps_its_options(load, name):
    """A callee joins its caller's graph only if it has the caller's options, or none."""
    target, _ = load(name)

    def breaks_under(**options):
        caller = sotjit.symbolic_translate(lambda x: target(x + 1), **options)
        return sotjit.explain(caller, paddle.ones([5, 4])).breaks

    assert not breaks_under(**models.OPTIONS[name])
    assert breaks_under()


def test_its_own_backend_gets_the_graph(load):
    target, _ = load("function_with_a_backend")
    models.GRAPHS.clear()
    target(paddle.ones([2]))
    assert [len(graph.nodes) for graph in models.GRAPHS] == [3]


def test_a_layer_is_still_of_its_class_and_follows_its_weights(load):
    layer, _ = load("layer")
    assert isinstance(layer, models.Net) and not layer.training
    layer(paddle.ones([5, 4]))
    plain = models.Net()
    assert layer.set_state_dict(plain.state_dict()) == ([], [])
    np.testing.assert_allclose(layer(paddle.ones([5, 4])), plain(paddle.ones([5, 4])), atol=1e-5)


def test_a_function_that_was_pickled_by_name_is_the_same_object(load):
    assert load("function_by_name")[0] is models.decorated_gate


OPEN_WITHOUT_SOTJIT = """
    import json, os, pickle, sys

    assert "sotjit" not in sys.modules
    with open(os.environ["PICKLE"], "rb") as file:
        target, expected = pickle.load(file)

    import paddle, sotjit
    from compatibility.pickled_models import output_and_gradient

    found, counts = output_and_gradient(target), sotjit.stats()
    (graph,) = sotjit.explain(target, paddle.ones([5, 4])).graphs
    last = graph.nodes[-1]
    marks = last.index, last.stage, last.marks.strategy
    print(json.dumps([expected, found, counts.graphs, counts.breaks + counts.fallbacks, marks]))
"""
SHARDED = [None, None, list(map(list, models.STRATEGY))]


@pytest.mark.parametrize("commit", models.COMMITS)
@pytest.mark.parametrize(
    ("name", "graphs", "marks"),
    [
        ("sharded_layer", 0, SHARDED),  # It is not decorated.
        ("layer_with_a_sharded_layer", 1, SHARDED),
        ("layer_with_a_shard_guard", 1, [1, 2, None]),
    ],
)
def test_placement_marks_load_in_a_fresh_process(
    commit, name, graphs, marks, tmp_path, monkeypatch
):
    path = models.PLACEMENT_FOLDERS[commit] / f"{name}.pickle"
    if b"_rebuild_tensor" in path.read_bytes():
        needs_paddle_3_3("pickling of tensors")
    monkeypatch.chdir(tmp_path)
    tests = str(Path(__file__).parents[1])
    printed = processes.run(OPEN_WITHOUT_SOTJIT, PICKLE=str(path), PYTHONPATH=tests)
    expected, found, *captured = json.loads(printed)
    for ours, stored in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, stored, rtol=1e-5, atol=1e-5)
    assert captured == [graphs, 0, marks]


def test_a_graph_break_error_keeps_its_place_and_reason():
    error = pickle.loads(Path(__file__).with_name("break-error-16660c5.pickle").read_bytes())
    assert isinstance(error, sotjit.GraphBreakError)
    assert str(error) == "a.py:3: why (called from b.py:4)\nHint: hint"
