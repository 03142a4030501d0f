"""Decorated functions and Layers work with the rest of Python and Paddle."""

import copy
import inspect
import json
import pickle
import warnings

import numpy as np
import paddle
import pytest
from support.versions import needs_paddle_3_3

import sotjit


class Net(paddle.nn.Layer):
    """A small model."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = paddle.nn.Linear(4, 3), paddle.nn.BatchNorm1D(3)

    def forward(self, x):
        return paddle.tanh(self.norm(self.fc(x)))


class WithDecoratedForward(Net):
    @sotjit.symbolic_translate
    def forward(self, x):
        return paddle.tanh(self.norm(self.fc(x)))


def with_forward_replaced():
    net = Net()
    net.forward = sotjit.symbolic_translate(net.forward)
    return net


@sotjit.symbolic_translate
def double(x: paddle.Tensor, *, by: int = 2) -> paddle.Tensor:
    """Twice x."""
    return x * by


def triple(x):
    return x * 3


MODELS = {
    "layer": lambda: sotjit.symbolic_translate(Net()),
    "method": WithDecoratedForward,
    "bound method": with_forward_replaced,
    "sublayer": lambda: paddle.nn.Sequential(sotjit.symbolic_translate(Net())),
}
X = paddle.to_tensor(np.random.default_rng(0).normal(size=[5, 4]).astype("float32"))


@pytest.fixture(params=MODELS)
def model(request):
    sotjit.reset()
    model = MODELS[request.param]()
    model.eval()
    model(X)
    return model


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compiled_and_has_weights_of_its_own(model, clone):
    if clone is not copy.deepcopy:
        needs_paddle_3_3("pickling of tensors")
    before, twin = model(X), clone(model)
    sotjit.reset()
    assert_close(twin(X), before)
    assert sotjit.stats().graphs == 1
    twin.parameters()[0].set_value(paddle.zeros([4, 3]))
    assert_close(twin(X), paddle.zeros([5, 3]))
    assert_close(model(X), before)


def test_its_state_loads_into_a_plain_layer(model, tmp_path):
    paddle.save(model.state_dict(), str(tmp_path / "weights"))
    plain = paddle.nn.Sequential(Net()) if isinstance(model, paddle.nn.Sequential) else Net()
    assert plain.set_state_dict(paddle.load(str(tmp_path / "weights"))) == ([], [])
    plain.eval()
    assert_close(plain(X), model(X))


def test_jit_save_exports_it_and_leaves_it_working(model, tmp_path):
    before = model(X)
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 4])])
    assert_close(paddle.jit.load(str(tmp_path / "model"))(X), before)
    with sotjit.record() as report:
        assert_close(model(X), before)
    assert not report.breaks and not report.fallbacks


@pytest.mark.filterwarnings("ignore:.*jit.save")
def test_jit_save_exports_a_function(tmp_path):
    translated = sotjit.symbolic_translate(triple)
    paddle.jit.save(translated, str(tmp_path / "function"), [paddle.static.InputSpec([None, 4])])
    assert_close(paddle.jit.load(str(tmp_path / "function"))(X), X * 3)


def test_summary_sees_its_layers(model, capsys):
    assert paddle.summary(model, (5, 4)) == paddle.summary(Net(), (5, 4))
    assert capsys.readouterr().out.count("[5, 3]") >= 6


def test_modes_and_hooks_are_shared_with_the_original():
    plain = Net()
    model = sotjit.symbolic_translate(plain)
    training = model(X)
    model.eval()
    assert not plain.training and not np.allclose(model(X), training)
    assert_close(model(X), plain(X))
    unhooked = model(X)
    handle = model.register_forward_post_hook(lambda layer, inputs, output: output + 1)
    assert_close(model(X), unhooked + 1)
    handle.remove()
    assert_close(model(X), unhooked)
    model.train()
    assert_close(model(X), training)


def test_a_layer_looks_like_the_original_which_stays_plain():
    plain = Net()
    model = sotjit.symbolic_translate(plain)
    assert isinstance(model, Net) and repr(model) == repr(plain) and model.__doc__ == Net.__doc__
    assert all(a is b for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    sotjit.reset()
    plain(X)
    assert sotjit.stats().translations == 0


def test_a_function_keeps_its_name_signature_and_docstring():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert inspect.signature(double) == inspect.signature(double.__wrapped__)
    assert list(inspect.signature(WithDecoratedForward().forward).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(double)) is double and copy.deepcopy(double) is double


def test_an_untested_paddle_gets_one_warning_and_right_results(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "3.99.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(sotjit.symbolic_translate(lambda x: x + 1)(X), X + 1)
    (warning,) = caught
    assert "3.99.0" in str(warning.message) and warning.filename == __file__


def test_fragments_appear_in_the_profiler_with_no_recompile(model, tmp_path):
    model(X)  # BatchNorm1D changes an attribute of its own in its first call.
    profiler = paddle.profiler.Profiler(on_trace_ready=lambda profiler: None)
    with sotjit.record() as report, profiler:
        model(X)
    profiler.export(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (name,) = [event["name"] for event in events if event.get("name", "").startswith("sotjit")]
    assert ".forward (test_interop.py:" in name
    assert not report.fragments
