"""Decorated Layers and functions that earlier commits pickled still load, and run compiled."""

import functools
import pickle

import numpy as np
import paddle
import pytest
from compatibility import pickled_models as models
from support.versions import needs_paddle_3_3

import sotjit

NAMES = sorted(path.stem for path in models.FOLDERS["c5e7dc5"].iterdir())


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
