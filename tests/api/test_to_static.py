import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
from paddle.jit import to_static
from paddle.jit.dy2static.program_translator import SymbolicStaticFunction

import sotjit


@pytest.fixture(autouse=True)
def installed():
    sotjit.reset()
    sotjit.install()
    yield
    sotjit.uninstall()


def scale(x, by=2.0):
    return paddle.tanh(x) * by


class Plain(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = paddle.nn.Linear(4, 3)

    def forward(self, x, by=2.0):
        return paddle.tanh(self.fc(x)) * by


class Decorated(Plain):
    @to_static
    def forward(self, x, by=2.0):
        return paddle.tanh(self.fc(x)) * by


def static_layers():
    return [to_static(Plain()), Decorated()]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


def test_importing_patches_nothing():
    script = (
        "from paddle.jit.api import SymbolicStaticFunction as S; before = dict(vars(S));"
        "import sotjit; assert dict(vars(S)) == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "decorate", [to_static, paddle.jit.to_static(full_graph=False), paddle.jit.to_static()]
)
def test_a_function_runs_on_sotjit(decorate):
    static, x = decorate(scale), paddle.randn([2, 4])
    for _ in range(2):
        assert_close(static(x, by=3.0), scale(x, 3.0))
    assert (sotjit.stats().graphs, sotjit.stats().cache_hits) == (1, 1)


def test_layers_and_methods_train_on_sotjit():
    x = paddle.randn([2, 4])
    for layer in static_layers():
        (expected,) = paddle.grad(Plain.forward(layer, x).sum(), layer.fc.weight)
        layer(x).sum().backward()
        assert_close(layer.fc.weight.grad, expected)
    assert (sotjit.stats().graphs, sotjit.stats().breaks) == (2, 0)


def test_static_callees_join_their_callers_graph():
    first, second = static_layers()
    inner, x = to_static(scale), paddle.randn([2, 4])
    result = to_static(lambda x: inner(first(x) + second(x)))(x)
    assert_close(result, scale(Plain.forward(first, x) + Plain.forward(second, x)))
    assert (sotjit.stats().graphs, sotjit.stats().breaks) == (1, 0)


def test_full_graph_stays_with_paddle():
    x = paddle.randn([2, 4])
    assert_close(to_static(scale, full_graph=True)(x), scale(x))
    assert sotjit.stats().translations == 0


def test_enable_to_static_turns_it_off():
    static, x = to_static(scale), paddle.randn([2, 4])
    static(x)
    paddle.jit.enable_to_static(False)
    try:
        assert_close(static(x), scale(x))
    finally:
        paddle.jit.enable_to_static(True)
    assert sotjit.stats().cache_hits == 0


def test_uninstall_restores_paddle():
    sotjit.install()
    sotjit.uninstall()
    sotjit.uninstall()
    assert not {"__call__", "__get__"} & vars(SymbolicStaticFunction).keys()
    x = paddle.randn([2, 4])
    assert_close(to_static(scale)(x), scale(x))
    assert sotjit.stats().translations == 0


def test_install_takes_options():
    sotjit.install(backend="eager")
    to_static(scale)(paddle.randn([2, 4]))
    assert (sotjit.stats().native_ops, sotjit.stats().eager_ops) == (0, 2)
    with pytest.raises(ValueError, match="'natve'"):
        sotjit.install(backend="natve")


@pytest.mark.parametrize("uninstalled", [False, True])
def test_jit_save_takes_its_inputs_from_the_last_call(tmp_path, uninstalled):
    layers, x = static_layers(), paddle.randn([5, 4])
    for layer in layers:
        layer(paddle.randn([2, 4]))
        layer(x, by=3.0)
    if uninstalled:
        sotjit.uninstall()
    for layer in layers:
        paddle.jit.save(layer, str(tmp_path / "model"))
        assert_close(paddle.jit.load(str(tmp_path / "model"))(x), Plain.forward(layer, x, 3.0))


def test_jit_save_prefers_a_given_spec_to_the_last_call(tmp_path):
    x = paddle.randn([5, 4])
    for layer in static_layers():
        layer(x[:2])
        paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([None, 4])])
        assert_close(paddle.jit.load(str(tmp_path / "model"))(x), layer(x))
    assert sotjit.stats().fallbacks == 0


def test_a_copy_has_weights_of_its_own():
    x = paddle.randn([2, 4])
    for layer in static_layers():
        before = layer(x)
        twin = copy.deepcopy(layer)
        twin.fc.bias.set_value(paddle.ones([3]))
        assert_close(twin(x), Plain.forward(twin, x))
        assert_close(layer(x), before)


def test_neither_layers_nor_arguments_are_kept_alive():
    sotjit.install(backend="eager")
    layer, x = Decorated(), paddle.randn([2, 4])
    layer(x)
    argument, model = weakref.ref(x), weakref.ref(layer)
    del x
    gc.collect()
    assert argument() is None
    del layer
    gc.collect()
    assert model() is None
