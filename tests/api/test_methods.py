"""A decorated Layer's own methods are compiled, and those that only drive it stay in Python."""

import copy
import pickle
import weakref

import paddle
import pytest
from paddle import nn
from support.tracing import ops, same
from support.versions import needs_paddle_3_3

import sotjit


def sample_outside(model, x):
    return model(x)


class Base(nn.Layer):
    def decode(self, z):
        return self.decoder(z)


class Coder(Base):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 3), nn.Linear(3, 4)

    def forward(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self.encoder(x).tanh() * getattr(self, "scale", 2.0)

    def decode(self, z):
        return super().decode(z) + 1

    @paddle.no_grad()
    def encode_all(self, xs):
        return [self.encode(x) for x in xs]

    def distance(self, a, b):
        return (a - b).square().mean()

    def from_nothing(self):
        return self.decoder(paddle.ones([1, 3]))

    def describe(self, prefix):
        return f"{prefix} {paddle.ones([2]).shape}"

    def prepare(self, x):
        return x * 0.5

    def step(self, x):
        return self(self.prepare(x))

    def generate(self, x):
        for _ in range(3):
            x = self.step(x)
        return x

    def handed_on(self, x):
        return sample_outside(self, x - 1)


@pytest.fixture
def models():
    sotjit.reset()
    model = Coder()
    return model, sotjit.symbolic_translate(model, backend="eager")


X, Z = paddle.ones([2, 4]), paddle.ones([2, 3])
FORWARD = ["linear", "tanh", "multiply", "linear", "add"]


@pytest.mark.parametrize(
    ("name", "args", "captured"),
    [
        ("forward", [X], FORWARD),
        ("encode", [X], FORWARD[:3]),
        ("decode", [Z], FORWARD[3:]),
        ("distance", [X, X * 3], ["subtract", "square", "mean"]),
        ("from_nothing", [], ["full", "linear"]),
        ("generate", [X], FORWARD),
        ("handed_on", [X], FORWARD),
    ],
)
def test_a_method_is_one_graph_and_a_driver_adds_none(models, name, args, captured):
    model, fast = models
    with sotjit.record() as report, paddle.no_grad():
        for _ in range(2):
            assert same(getattr(fast, name)(*args), getattr(model, name)(*args))
    assert ops(report) == [captured] and len(report.fragments) == 1


def test_a_method_may_have_a_decorator_and_a_list(models):
    model, fast = models
    with sotjit.record() as report:
        results = fast.encode_all([X, X * 2])
    assert all(map(same, results, model.encode_all([X, X * 2]))) and results[0].stop_gradient
    assert ops(report) == [FORWARD[:3] * 2]


def test_a_method_that_meets_no_tensor_is_left_alone(models):
    model, fast = models
    assert fast.describe("a") == model.describe("a")
    assert sotjit.stats().translations == 0


def test_a_method_joins_the_graph_of_its_caller(models):
    model, fast = models
    outer = sotjit.symbolic_translate(lambda x: fast.encode(x) + 1, full_graph=True)
    with sotjit.record() as report:
        assert same(outer(X), model.encode(X) + 1)
    assert ops(report) == [[*FORWARD[:3], "add"]]


def test_a_replaced_method_is_seen(models, monkeypatch):
    model, fast = models
    fast.encode(X)
    monkeypatch.setattr(Coder, "encode", lambda self, x: self.encoder(x) - 5)
    assert same(fast.encode(X), model.encoder(X) - 5)
    assert type(fast).encode is Coder.encode
    model.encode = lambda x: "its own"
    assert fast.encode(X) == "its own"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_methods_of_its_own(models, clone):
    if clone is not copy.deepcopy:
        needs_paddle_3_3("pickling of tensors")
    model, fast = models
    fast.encode(X)
    other = clone(fast)
    other.scale = 4.0
    with sotjit.record() as report:
        assert same(other.encode(X), model.encode(X) * 2)
    assert len(report.graphs) == 1


class Chores(Coder):
    def for_serving(self):
        self.encoder.weight.stop_gradient = True
        return self.eval()

    def as_list(self, x):
        return self.encoder(x).tanh().tolist()

    @classmethod
    def another(cls):
        return cls()


def test_a_method_is_bound_to_the_decorated_layer():
    fast = sotjit.symbolic_translate(Chores(), backend="eager")
    assert fast.for_serving() is fast and fast.encode.__self__ is fast
    with sotjit.record() as report:
        assert same(weakref.WeakMethod(fast.encode)()(X), fast.encoder(X).tanh() * 2)
    assert ops(report) == [FORWARD[:3]]


def test_a_method_can_be_decorated_with_other_options(models):
    model, fast = models
    report = sotjit.explain(sotjit.symbolic_translate(fast.encode, full_graph=True), X)
    assert same(report.result, model.encode(X)) and ops(report) == [FORWARD[:3]]


def test_full_graph_is_no_claim_about_other_methods():
    model = Chores()
    fast = sotjit.symbolic_translate(model, backend="eager", full_graph=True)
    with sotjit.record() as report:
        assert fast.as_list(X) == model.as_list(X)
    assert ops(report) == [FORWARD[:2]] and len(report.breaks) == 1


def test_a_new_instance_of_its_class_is_a_plain_layer():
    sotjit.reset()
    fast = sotjit.symbolic_translate(Chores())

    class Shifted(type(fast)):
        pass

    assert type(Shifted()) is Shifted and Shifted.__bases__[0] is Chores
    assert type(fast.another()) is Chores
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    part = sotjit.symbolic_translate(model)[:2]
    assert same(part(X), model[:2](X)) and sotjit.stats().translations == 0
    reference = weakref.ref(part)
    del part
    assert reference() is None


def test_a_slice_of_a_decorated_layer_can_be_pickled():
    needs_paddle_3_3("pickling of tensors")
    part = sotjit.symbolic_translate(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.ReLU()))[:2]
    assert same(pickle.loads(pickle.dumps(part))(X), part(X))


class Branching(Coder):
    def forward(self, x):
        return self.encode(x) + 1 if x.sum() > 0 else self.encode(x) - 1

    def encode(self, x):
        if x.mean() > 0:
            x = x * 3
        return self.encoder(x)


@pytest.mark.parametrize("full_graph", [False, True])
def test_paddles_to_static_takes_a_decorated_layer(full_graph):
    model = Branching()
    expected, fast = (
        [(model(x), model.encode(x)) for x in (X, -X)],
        sotjit.symbolic_translate(model),
    )
    functions = [paddle.jit.to_static(f, full_graph=full_graph) for f in (fast, fast.encode)]
    for x, results in zip((X, -X), expected):
        assert all(same(function(x), y) for function, y in zip(functions, results))


def test_an_export_keeps_the_branches_of_its_methods(tmp_path):
    model, path = Branching(), str(tmp_path / "model")
    expected = [model(X), model(-X)]
    paddle.jit.save(sotjit.symbolic_translate(model), path, [paddle.static.InputSpec([None, 4])])
    assert all(map(same, map(paddle.jit.load(path), (X, -X)), expected))
