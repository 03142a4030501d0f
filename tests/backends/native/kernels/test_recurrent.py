"""`nn.LSTM`, `nn.GRU` and `nn.SimpleRNN` run as native loops of any length."""

import functools
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core
from saved.exporting import config_for, predict, save, save_legacy
from support.native_comparison import assert_close, check, floats, native, outcome
from support.peaks import peak_of

import sotjit
from sotjit.prims.lowerings.registry import RULES

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.SimpleRNN,
    "relu": functools.partial(nn.SimpleRNN, activation="relu"),
}
HIDDEN = 20  # More than a vector, and not a multiple of one.


@pytest.fixture(autouse=True)
def fresh():
    paddle.seed(0)
    sotjit.reset()


def results_of(layer):
    """Its outputs and last states. A view of them that is returned would stay eager."""

    def function(x, *others):
        outputs, state = layer(x, *others)
        return outputs * 2, *(state if isinstance(state, tuple) else [state])

    return function


def assert_all_native():
    stats = sotjit.stats()
    assert stats.native_ops > 0 and (stats.eager_ops, stats.fallbacks) == (0, 0)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_and_directions_from_a_given_state(kind, padded):
    layer = KINDS[kind](3, HIDDEN, num_layers=2, direction="bidirect")
    run = results_of(layer)

    def function(x, lengths, *state):
        return run(x, state if kind == "lstm" else state[0], lengths if padded else None)

    state = [floats(4, 5, HIDDEN, seed=k) for k in range(1 + (kind == "lstm"))]
    lengths = np.array([6, 2, 0, 5, 1], "int32" if kind == "gru" else "int64")
    check(function, floats(5, 6, 3), lengths, *state, parameters=layer.parameters())


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_float64(kind):
    paddle.set_default_dtype("float64")
    try:
        layer = KINDS[kind](3, HIDDEN, time_major=True)
    finally:
        paddle.set_default_dtype("float32")
    x = floats(6, 5, 3, dtype="float64")
    check(results_of(layer), x, parameters=layer.parameters(), tolerance=1e-12)


@pytest.mark.parametrize(
    ("batch", "steps", "hidden"), [(1, 1, 1), (3, 1, HIDDEN), (1, 2, HIDDEN), (1, 2000, HIDDEN)]
)
def test_the_shortest_and_long_sequences(batch, steps, hidden):
    layer = nn.LSTM(3, hidden)
    check(results_of(layer), floats(batch, steps, 3), parameters=layer.parameters())


@pytest.mark.parametrize(("batch", "steps"), [(1, 4), (2, 12), (5, 3), (12, 2), (12, 4)])
def test_a_weight_larger_than_the_cache(batch, steps):
    layer = nn.GRU(3, 500)
    check(results_of(layer), floats(batch, steps, 3), parameters=layer.parameters())


def test_threads_share_each_step(monkeypatch):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", "3")
    layer = nn.GRU(3, 200)
    check(results_of(layer), floats(70, 3, 3), parameters=layer.parameters())


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_one_translation_serves_each_length_and_batch(kind):
    layer = KINDS[kind](3, HIDDEN, direction="bidirect")
    function, parameters = results_of(layer), layer.parameters()
    compiled = native(function, dynamic=True)
    for batch, steps in (4, 7), (2, 2), (9, 300), (2, 30), (1, 7), (20, 1), (1, 1), (1, 40):
        arrays = [floats(batch, steps, 3)]
        assert_close(*(outcome(each, arrays, True, parameters) for each in (compiled, function)))
    assert sotjit.stats().translations == 1
    assert_all_native()


def with_dropout(layer):
    """It also gives the next random numbers, which show how many were drawn."""
    return lambda x, lengths: (*results_of(layer)(x, None, lengths), paddle.rand([3]))


@pytest.mark.parametrize(
    ("kind", "layers", "rate"), [("lstm", 3, 0.3), ("gru", 2, 0.5), ("tanh", 2, 1), ("gru", 1, 0.5)]
)
def test_dropout_draws_what_eager_does(kind, layers, rate):
    layer = KINDS[kind](3, HIDDEN, layers, "bidirect", dropout=float(rate))
    arrays = floats(3, 6, 3), np.array([6, 2, 5])
    check(with_dropout(layer), *arrays, parameters=layer.parameters(), eager_ops=1)


def test_a_drawn_mask_also_serves_the_eager_calls(monkeypatch):
    monkeypatch.delitem(RULES, "rnn_with_mask")
    layer, arrays = (
        nn.LSTM(3, HIDDEN, 3, "bidirect", dropout=0.3),
        (floats(2, 6, 3), np.array([6, 2])),
    )
    check(with_dropout(layer), *arrays, parameters=layer.parameters(), eager_ops=None)
    assert sotjit.stats().eager_ops > 1


@pytest.mark.parametrize(("kind", "rate"), [("lstm", 0.0), ("gru", 0.0), ("lstm", 0.4)])
def test_a_whole_training_step(kind, rate):
    def train(wrap):
        paddle.seed(0)
        layer = KINDS[kind](3, HIDDEN, num_layers=2, dropout=rate)
        optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())

        def step(x):
            loss = sum(each.square().mean() for each in results_of(layer)(x))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
            return loss

        step(paddle.ones([4, 1, 3]))  # The optimizer makes its state.
        step = wrap(step)
        losses = [step(paddle.to_tensor(floats(4, steps, 3))) for steps in (7, 300, 2)]
        return [each.numpy() for each in (*losses, *layer.parameters())]

    expected = train(lambda step: step)
    assert_close(train(functools.partial(native, dynamic=True)), expected)
    assert sotjit.stats().graphs == 1
    assert_all_native()


def test_a_second_gradient_is_refused_as_in_eager():
    layer, x = nn.GRU(3, HIDDEN), paddle.to_tensor(floats(5, 6, 3), stop_gradient=False)
    for function in results_of(layer), native(results_of(layer)):
        with pytest.raises((RuntimeError, OSError), match=r"any grad op|no second gradient"):
            slope, *_ = paddle.grad(function(x)[0], [x, *layer.parameters()], create_graph=True)
            slope.square().sum().backward()


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_second_gradient_in_the_graph_is_refused_too(rate):
    layer, x = nn.GRU(3, HIDDEN, 2, dropout=rate), paddle.ones([5, 6, 3])
    x.stop_gradient = False

    def penalty(x):
        slope, *_ = paddle.grad(layer(x)[1].sum(), [x, *layer.parameters()], create_graph=True)
        slope.square().sum().backward()

    for function in penalty, sotjit.symbolic_translate(penalty, backend="native"):
        with pytest.raises((RuntimeError, OSError), match=r"any grad op|no second gradient"):
            function(x)


RUN_TWICE = """
import numpy as np, paddle, sotjit
from sotjit.backends.native import passes

compiles, run = [], passes.run
passes.run = lambda computation: compiles.append(1) or run(computation)
paddle.seed(0)
trained, frozen = paddle.nn.GRU(3, 20, 2, "bidirect", dropout=0.5), paddle.nn.LSTM(3, 64)
frozen.eval()
for layer in trained, frozen:
    function = lambda x: layer(x)[0] * 2
    options = dict(backend="native", dynamic=True, freeze=layer is frozen)
    compiled = sotjit.symbolic_translate(function, **options)
    for steps in 7, 40:
        x, seen = paddle.randn([4, steps, 3]), []
        for each in function, compiled:
            paddle.seed(1)
            with paddle.set_grad_enabled(layer is trained):
                y = each(x)
                slopes = paddle.grad(y, layer.parameters()) if layer is trained else []
            seen.append(np.concatenate([t.numpy().ravel() for t in (y, *slopes)]))
        np.testing.assert_allclose(*seen, 1e-4, 1e-3)
print(len(compiles), sotjit.stats().eager_ops)
"""


def test_a_second_process_takes_the_loops_from_the_disk(tmp_path, empty_cache):
    (script := tmp_path / "script.py").write_text(RUN_TWICE)
    runs = [subprocess.check_output([sys.executable, script]).split() for _ in range(2)]
    assert runs == [[b"2", b"0"], [b"0", b"0"]]


@pytest.mark.parametrize(("weights", "tolerance"), [(None, 2e-5), ("fp16", 2e-3), ("int8", 3e-2)])
def test_frozen_weights_are_packed(weights, tolerance, caplog):
    layer = nn.LSTM(3, 64)
    layer.eval()
    with paddle.no_grad(), caplog.at_level("INFO", "sotjit.prims"):
        options = {"freeze": True, "weights": weights, "tolerance": tolerance}
        check(results_of(layer), floats(5, 6, 3), grad=False, **options)
    (line,) = (line for line in caplog.text.splitlines() if "packed_recur(" in line)
    assert (weights or "fp32") in line


def test_a_saved_model_takes_one_step_and_one_row(tmp_path):
    class Encoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.layer = nn.LSTM(3, HIDDEN, direction="bidirect")

        def forward(self, x):
            return results_of(self.layer)(x)

    (encoder := Encoder()).eval()
    inputs = [floats(*shape, 3) for shape in [(4, 7), (1, 1), (1, 300), (5, 1)]]
    expected = [[y.numpy() for y in encoder(paddle.to_tensor(x))] for x in inputs]
    model = sotjit.load(save(encoder, tmp_path, [None, None, 3]))
    for x, wanted in zip(inputs, expected):
        assert_close(model(x), wanted)
    assert sotjit.stats().graphs == 1
    assert_all_native()


def test_a_legacy_model_with_lengths(tmp_path):
    def build():
        x, lengths = paddle.static.data("x", [-1, -1, 3]), paddle.static.data("n", [-1], "int64")
        return [x, lengths], [nn.GRU(3, HIDDEN)(x, sequence_length=lengths)[0]]

    folder, arrays = save_legacy(build, tmp_path), (floats(2, 3, 3), np.array([3, 1]))
    expected = predict(core.create_predictor(config_for(folder)), *arrays)
    assert_close(sotjit.load(folder)(*arrays), expected)
    assert_all_native()


@pytest.mark.parametrize("grad", [False, True])
def test_the_peak_follows_eagers(grad, monkeypatch):
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    layer, x = nn.LSTM(3, HIDDEN), paddle.ones([128, 1000, 3])
    layer.train() if grad else layer.eval()

    def job(function):
        with paddle.set_grad_enabled(grad):
            outputs = function(x)[0]
            grad and outputs.sum().backward()

    job(compiled := native(function := results_of(layer)))
    ours, eagers = (peak_of(functools.partial(job, each)) for each in (compiled, function))
    assert ours < 1.3 * eagers  # The gates stay in the arena while the result is written.
    assert_all_native()
