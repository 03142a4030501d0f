"""A decorated Layer is the user's Layer: each program gives the same with and without sotjit."""

import abc
import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.versions import needs_paddle_3_3

import sotjit

X = paddle.to_tensor([[0.5, -1.0, 2.0]])


class Base(nn.Layer):
    def forward(self, x):
        return self.shift(x)

    def shift(self, x):
        return x + 1


def new_class():
    class Net(Base):
        scale, calls = 1.0, 0

        def __init__(self):
            super().__init__()
            paddle.seed(0)
            self.fc = nn.Linear(3, 3)

        def forward(self, x):
            return super().forward(self.fc(x)) * self.scale

        def shift(self, x):
            return super().shift(x) * 2

        def encode(self, x):
            return self.fc(x) * self.scale

        @classmethod
        def set_scale(cls, value):
            cls.scale = value
            return cls

    return Net


def a_class_method_gets_the_class(jit):
    net = jit((cls := new_class())())
    return net(X), net.set_scale(3.0) is cls, cls.scale, net(X), net.encode(X)


def its_class_is_patched(jit):
    cls = new_class()
    cls.encode = lambda self, x: self.fc(x) - 1
    net, found = jit(cls()), []
    for owner in (cls, type(net), net.__class__):
        for name, value in [
            ("scale", 5.0),
            ("forward", lambda self, x: x * 7),
            ("shift", lambda self, x: x - 3),
            ("encode", lambda self, x: x / 2),
            ("__call__", lambda self, x: self.forward(x) + 9),
        ]:
            with mock.patch.object(owner, name, value):
                found += net(X), net.encode(X), cls()(X)
            found += net(X), net.encode(X)
    return found, sorted(vars(cls))


def its_class_gains_and_loses_methods(jit):
    net = jit((cls := new_class())())
    type(net).twice = classmethod(lambda cls: cls.set_scale(2.0))
    type(net).calls += 1
    del type(net).shift, cls.encode
    net.twice()
    return net(X), hasattr(net, "encode"), cls.calls, cls.scale


def its_class_is_replaced(jit):
    net = jit(new_class()())
    before = net(X)

    class Wider(net.__class__):
        def forward(self, x):
            return super().forward(x) + 4

    net.__class__ = Wider
    return before, net(X), net.forward(X), isinstance(net, Wider)


def its_class_compares_as_the_users(jit):
    net = jit((cls := new_class())())
    kind = type(net)
    facts = kind == cls, {cls: 1}[kind], net.__class__ is cls, isinstance(cls(), kind), repr(kind)
    facts += tuple(str(inspect.signature(each)) for each in (kind, net, net.__call__))
    return net(X), facts, kind.__bases__ == (Base,), type(kind()) is cls, issubclass(cls, kind)


def methods_see_the_real_class(jit):
    class Net(Base):
        def forward(self, x):
            type(self).last = "forward"
            return super(type(self), self).forward(x) * (type(self) is Net)

        def shift(self, x):
            return super(type(self), self).shift(x) * 2

        def is_exact(self):
            return type(self) is Net

        def train(self):
            self.was_trained = True
            super(type(self), self).train()

    net = jit(Net())
    net.train()
    outer = jit(lambda x: (net(x), net.shift(x), net.is_exact()))
    return net(X), net.forward(X), net.shift(X), net.is_exact(), outer(X), Net.last, net.was_trained


def no_class_is_registered(jit):
    seen = []

    class Meta(abc.ABCMeta):
        def __init__(cls, *args):
            super().__init__(*args)
            seen.append(cls.__name__)

    class Registered(Base, metaclass=Meta):
        def __init_subclass__(cls, *, key=None):
            seen.append(key)

    net = jit(Registered())
    return net(X), seen, isinstance(net, Registered), isinstance(Base(), Registered)


def hooks_get_the_layer_that_was_called(jit):
    plain, seen = new_class()(), []
    names = {layer: name for name, layer in plain.named_sublayers(include_self=True)}
    plain.register_forward_pre_hook(lambda layer, _: seen.append((layer is net, names[layer])))
    net = jit(plain)
    net.register_forward_post_hook(lambda layer, _, y: y * layer.scale + (layer is net))
    return net(X), net(X), nn.Sequential(net)(X), jit(nn.Sequential(net))(X), seen


def weight_norm_comes_and_goes(jit):
    net = jit(new_class()().fc)
    nn.utils.weight_norm(net)
    with paddle.no_grad():
        before = net(X)
    nn.utils.remove_weight_norm(net)
    return before, net(X), len(net.parameters())


def slots_are_shared_and_the_finalizer_runs_once(jit):
    log = []

    class Net(nn.Layer):
        __slots__ = ("gain",)

        def forward(self, x):
            return x * self.gain

        def __del__(self):
            log.append("gone")

    plain = Net()
    plain.gain = 2.0
    net = jit(plain)
    net.gain += 1
    y = net(X)
    del net, plain
    gc.collect()
    return y, log


def copies_are_apart(jit):
    net = jit(new_class()())
    net.names = {net: "root"}
    shallow, deep = copy.copy(net), copy.deepcopy(net)
    shallow.scale, deep.scale = 2.0, 3.0
    return net(X), shallow(X), deep(X), shallow.fc is net.fc, next(iter(deep.names)) is deep


def numbers(value):
    if isinstance(value, list | tuple):
        return [numbers(each) for each in value]
    return np.round(value.tolist(), 4).tolist() if isinstance(value, paddle.Tensor) else value


@pytest.mark.parametrize(
    "program",
    [
        a_class_method_gets_the_class,
        its_class_is_patched,
        its_class_gains_and_loses_methods,
        its_class_is_replaced,
        its_class_compares_as_the_users,
        methods_see_the_real_class,
        no_class_is_registered,
        hooks_get_the_layer_that_was_called,
        weight_norm_comes_and_goes,
        slots_are_shared_and_the_finalizer_runs_once,
        copies_are_apart,
    ],
)
def test_it_is_as_in_eager(program):
    sotjit.reset()
    expected = numbers(program(lambda target: target))
    with sotjit.record() as report:
        assert numbers(program(sotjit.symbolic_translate(backend="eager"))) == expected
    assert report.graphs and not report.fallbacks and not report.breaks, str(report)


def test_walking_it_needs_no_break():
    net = sotjit.symbolic_translate(new_class()())
    report = sotjit.explain(lambda x: (net.eval(), net(x) * len(net.parameters()))[1], X)
    assert len(report.graphs) == 1 and not report.breaks


def test_it_goes_with_its_last_reference():
    net = sotjit.symbolic_translate(new_class()(), backend="eager")
    net.register_forward_post_hook(lambda *_: None)
    net(X), net.encode(X)
    weight = weakref.ref(net.fc.weight)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()


def test_it_can_be_pickled_with_its_class_and_references_to_it():
    needs_paddle_3_3("pickling of tensors")
    net = sotjit.symbolic_translate(Base())
    net.names = {net: "root"}
    other, cls = pickle.loads(pickle.dumps((net, type(net))))
    assert cls is Base and other.names[other] == "root"
    assert len(sotjit.explain(other, X).graphs) == 1


@pytest.mark.parametrize("is_installed", [False, True])
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("full_graph", [None, False, True])
def test_it_is_converted_and_saved(full_graph, is_inner, is_installed, tmp_path, request):
    if is_installed:
        sotjit.install()
        request.addfinalizer(sotjit.uninstall)
    cls = new_class()
    expected, net = (cls()(X) + 1).numpy(), sotjit.symbolic_translate(cls(), backend="eager")
    net.register_forward_post_hook(lambda layer, inputs, y: y + 1)
    net = nn.Sequential(net) if is_inner else net
    if full_graph is not None:
        net = paddle.jit.to_static(net, full_graph=full_graph, backend=None)
    np.testing.assert_allclose(net(X), expected, 1e-5)
    paddle.jit.save(net, str(tmp_path / "net"), [InputSpec([None, 3])])
    plain = cls()
    plain.register_forward_post_hook(lambda layer, inputs, y: y + 1)
    plain = nn.Sequential(plain) if is_inner else plain
    if full_graph is not None:
        plain = paddle.jit.to_static(plain, full_graph=full_graph, backend=None)
    paddle.jit.save(plain, str(tmp_path / "plain"), [InputSpec([None, 3])])
    ours, theirs = (paddle.jit.load(str(tmp_path / name))(X) for name in ("net", "plain"))
    np.testing.assert_allclose(ours, theirs, 1e-5)
    np.testing.assert_allclose(net(X), expected, 1e-5)
