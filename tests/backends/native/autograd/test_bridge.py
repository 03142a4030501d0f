"""Whatever happens between the two passes, the backward one does what eager's would."""

import gc
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.native_comparison import assert_close, floats, native, tensors
from support.peaks import resident

import sotjit
from sotjit.paddle_compat.autograd import bridge, self_test
from sotjit.paddle_compat.versions import new_handle


def replace_data(layer, x):
    for tensor in (x, *layer.parameters()):
        tensor.data = paddle.ones([1])


def set_values(layer, x):
    for tensor in (x, *layer.parameters()):
        tensor.set_value(tensor.numpy() * 2 + 1)


def train_once(layer, x):
    layer.train()
    layer(x.detach() * 3 + 5)


def overwrite_biases(layer, x):
    layer[0].bias.detach().scale_(2.0)


def widen(layer, x):
    layer.to(dtype="float64")


class Gate(nn.Layer):
    def forward(self, x):
        return (x * 2).sin() * F.gelu(x)


MODELS = {
    "linear": lambda: nn.Sequential(nn.Linear(4, 4), Gate(), nn.Linear(4, 2)),
    "norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Tanh()),
    "input first": lambda: nn.Sequential(nn.BatchNorm1D(4), Gate()),
}


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("change", [replace_data, set_values, train_once, overwrite_biases, widen])
@pytest.mark.parametrize("model", MODELS)
def test_a_change_before_the_backward_pass(model, change):
    def play(decorate):
        paddle.seed(0)
        layer, (x,) = MODELS[model](), tensors([floats(3, 4)], grad=True)
        layer.eval()
        leaves = [new_handle(t) for t in (x, *layer.parameters()) if not t.stop_gradient]
        loss = (decorate(layer)(x) * paddle.to_tensor([[1.0], [2], [3]])).sum()
        change(layer, x)
        try:
            loss.backward()
        except (RuntimeError, ValueError):
            return [None]
        return [leaf.grad.numpy() for leaf in leaves]

    sotjit.reset()
    assert_close(play(native), play(lambda layer: layer))
    assert sotjit.stats().eager_ops == 0


def test_an_output_that_eager_keeps_is_read_as_it_is_then():
    def play(function):
        (x,) = tensors([floats(5)], grad=True)
        loss = (y := function(x)).sum()
        y.set_value(floats(5, seed=1))
        loss.backward()
        return [x.grad.numpy()]

    function = lambda x: (x * 2).tanh()
    assert_close(play(native(function)), play(function))


class Branches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4, bias_attr=False)
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        h = self.a(x)
        return self.a(self.norm(self.b(h).tanh() + self.c(h)))


@pytest.mark.parametrize("make", [Branches, lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0)])
def test_the_hooks_of_parameters_fire_in_eagers_order(make):
    def play(decorate):
        layer, fired = make(), []
        for name, parameter in layer.named_parameters():
            parameter.register_hook(lambda _, name=name: fired.append(name))
        decorate(layer)(paddle.ones([2, 3, 4])).sum().backward()
        return fired

    assert play(native) == play(lambda layer: layer)


@pytest.mark.parametrize("tracked", [False, True])
def test_writing_a_result_into_its_input_leaks_nothing(tracked):
    function, (w,) = native(lambda h, w: (h * w).sin()), tensors([floats(1)], grad=True)

    def once():
        h = paddle.ones([2**20]) * (w if tracked else 1)
        h.add_(function(h, w))

    once()
    before = resident()
    for _ in range(20):
        once()
    assert resident() - before < 16


def test_a_gradient_that_is_not_finite_raises_under_the_flag():
    losses = [
        native(lambda x: x.sqrt())(*tensors([floats(9) ** 2 * k], True)).sum() for k in (1, 0)
    ]
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    try:
        losses[0].backward()
        with pytest.raises(OSError, match="NAN or INF"):
            losses[1].backward()
    finally:
        paddle.set_flags({"FLAGS_check_nan_inf": False})


@pytest.mark.parametrize("backend", ["native", "pir"])
def test_if_the_self_test_fails_gradients_run_eagerly_with_one_warning(backend, monkeypatch):
    monkeypatch.setattr(bridge, "_HAND_OVER", lambda outgoing, _: [None])
    monkeypatch.setattr(self_test, "failure", self_test.failure.__wrapped__)
    sotjit.errors.warn_once.cache_clear()
    sotjit.reset()
    x, y = tensors([floats(4), floats(4)], grad=True)
    with pytest.warns(sotjit.SotjitWarning, match="gradients run eagerly") as warned:
        for function in (lambda x, y: x * y.exp(), lambda x, y: x + y.sin()):
            sotjit.symbolic_translate(function, backend=backend)(x, y.detach()).sum().backward()
    np.testing.assert_allclose(x.grad, np.exp(floats(4)) + 1, 1e-6)
    stats = sotjit.stats()
    assert (len(warned), stats.fallbacks, stats.native_ops, stats.eager_ops) == (1, 2, 2, 2)


def test_a_tensor_that_is_too_small_for_a_program_is_an_error():
    graphs = sotjit.explain(lambda x: x * 2, paddle.ones([64])).graphs
    run = sotjit.backends.native.compile_graph(graphs[0], sotjit.config.Options()).run
    with pytest.raises(ValueError, match="4 bytes where 256"):
        run(paddle.ones([1]))


class DropsFirst(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, y):
        return x + y

    @staticmethod
    def backward(context, gradient):
        return None, gradient


@pytest.mark.parametrize("function", [lambda x, w: x.sin() * w, lambda x, w: (x @ w).tanh()])
def test_a_missing_gradient_counts_as_zeros(function):
    def play(version):
        x, w, other = tensors([floats(3, 3, seed=seed) for seed in range(3)], grad=True)
        DropsFirst.apply(version(x, w), other).sum().backward()
        return [each.grad.numpy() for each in (x, w, other)]

    assert_close(play(native(function)), play(function))


def test_a_thread_frees_long_chains_while_the_main_one_sleeps():
    step, alive = native(lambda h: h.sin()), []

    def work():
        for _ in range(3):
            (h,) = tensors([floats(2)], grad=True)
            for _ in range(3000):
                h = step(h)
        del h
        step(*tensors([floats(2)], grad=True))
        alive.append(sum(type(each) is bridge._CallState for each in gc.get_objects()))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert alive[0] < 100


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("result", ["float32", "float64"])
def test_each_gradient_has_the_dtype_and_precision_of_its_tensor(result, backend):
    def function(x, y):
        return (x.astype("float64").sin() * y.exp()).astype(result)

    def play(version):
        x, y = tensors([floats(5), floats(5, dtype="float64")], grad=True)
        first = paddle.grad(version(x, y).sum(), [x, y], create_graph=True)
        version(x, y).sum().backward()
        return [
            each.numpy() for each in (y.grad, x.grad, *first, *paddle.grad(first[0].sum(), [x, y]))
        ]

    got, expected = play(sotjit.symbolic_translate(function, backend=backend)), play(function)
    assert_close(got, expected)
    assert_close(got[:1], expected[:1], tolerance=1e-12)
