"""The builder needs no tracer, runs no op that has a record, and runs the others on real data."""

import dataclasses
import functools
import threading

import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops
from support.case_values import ramp
from support.tracing import same

import sotjit
from sotjit.backends import selection
from sotjit.config import Options
from sotjit.graph import dry_run, eager_probe, sizes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.calls import CallContext
from sotjit.graph.dry_run import DryRun
from sotjit.graph.ir import Meta
from sotjit.graph.ops import OPS, registry
from sotjit.graph.result_inference import Fails, NeedsData, NotCapturable
from sotjit.graph.schema import NO_SCHEMA
from sotjit.graph.shape_inference import WrongSchema
from sotjit.paddle_compat import generator

CPU, STACKED = paddle.CPUPlace(), paddle.nn.GRU(3, 3, 2, dropout=0.5)


@pytest.fixture
def ran(monkeypatch):
    """The names of the ops that are run while tracing. It takes away the schemas of a few."""
    for name in ("trace", "increment", "warprnnt"):
        monkeypatch.delitem(OPS, name, raising=False)
    registry.schema_of.cache_clear()
    names, call = [], eager_probe.call
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    monkeypatch.setattr(
        eager_probe, "call", lambda node, *rest: names.append(node.name) or call(node, *rest)
    )
    sotjit.reset()
    yield names
    registry.schema_of.cache_clear()


def building(**options):
    builder = GraphBuilder(Assumptions(), **options)
    return builder, lambda target, *args: builder.call(target, args, {}, CallContext())


def test_a_graph_from_calls_alone_serves_other_sizes(ran):
    (builder, call), rows = building(), sizes.symbol("rows", 5, low=2)
    x, weight = builder.input(Meta((rows, 6), "float32")), builder.input(Meta((6, 4), "float32"))
    shape = call(_C_ops.shape64, x)
    y = call(
        _C_ops.reshape,
        call(_C_ops.matmul, x, weight),
        [call(paddle.Tensor._getitem_dygraph, shape, (0,)), 2, -1],
    )
    graph = builder.finish([call(_C_ops.relu, y).var])
    assert graph.outputs[0].meta.shape == (rows, 2, 2) and not ran
    (result,) = selection.compile_graph(graph, Options()).run(ramp(9, 6), ramp(6, 4), 9)
    assert same(result, paddle.nn.functional.relu(ramp(9, 6) @ ramp(6, 4)).reshape([9, 2, 2]))


def test_what_a_rule_needs_of_the_symbols_is_assumed():
    (builder, call), (m, n) = building(), (sizes.symbol(name, 3, low=2) for name in "mn")
    call(_C_ops.add, *(builder.input(Meta((size,), "float32")) for size in (m, n)))
    assert builder.assumptions.simplify(m) == builder.assumptions.simplify(n)
    assert list(builder.assumptions.outcomes.values()) == [True]


@pytest.fixture
def bincount_without_rule(monkeypatch):
    monkeypatch.setitem(OPS, "bincount", dataclasses.replace(NO_SCHEMA, sized_by_data=True))
    registry.schema_of.cache_clear()
    yield
    registry.schema_of.cache_clear()


def test_each_kind_of_call_that_cannot_be_a_node(bincount_without_rule):
    builder, call = building()
    x, count = (
        builder.input(Meta((2, 3), "float32"), ramp(2, 3)),
        builder.input(Meta((1,), "int64")),
    )
    with pytest.raises(Fails) as failure:
        call(_C_ops.matmul, x, x)
    assert isinstance(failure.value.__cause__, ValueError)
    with pytest.raises(NeedsData):
        call(_C_ops.reshape, x, [count])
    with pytest.raises(NotCapturable):
        call(_C_ops.gumbel_softmax, x, 1.0, False, 7)
    with pytest.raises(NotCapturable):
        call(_C_ops.bincount, count, None, 0)  # It has no rule, and there is no data to run it on.
    assert not builder.nodes


def test_the_self_check_notices_a_wrong_record(monkeypatch):
    def wrong(x):
        return x.sum()

    monkeypatch.setitem(OPS, "wrong", OPS["sin"])
    builder, call = building(checks=True)
    with pytest.raises(WrongSchema):
        call(wrong, builder.input(Meta((2, 3), "float32"), ramp(2, 3)))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.filterwarnings("ignore:When training")
def test_models_are_traced_without_running_an_op(ran, training):
    image = paddle.vision.models.mobilenet_v3_small(num_classes=4, scale=0.35), ramp(2, 3, 32, 32)
    text = paddle.nn.TransformerEncoderLayer(16, 2, 32), ramp(2, 5, 16)
    for model, x in (image, text):
        model.train() if training else model.eval()
        sotjit.symbolic_translate(model, backend="eager", full_graph=True, dynamic=True)(x)
    assert sotjit.stats().graphs == 2 and not ran


@pytest.fixture
def probe(ran, monkeypatch):
    """What `paddle.trace`, which has no record, is given while tracing."""
    seen, run = [], eager_probe.run

    def noting(node, data):
        seen.extend(x.numpy() for x in data.values() if node.name == "trace")
        return run(node, data)

    monkeypatch.setattr(eager_probe, "run", noting)
    return seen


def through_a_view(x):
    y = x * 2
    row = y[0]
    paddle.trace(y)
    row.add_(x[1])
    return y


def before_a_write(x):
    y = x + 1
    z = y.exp()
    y.scale_(3.0)
    return z + y.T


def written_input(x):
    x[1:] = 7.0
    return x[:2]


def gradient(x):
    x = x * 1
    x.stop_gradient = False
    (slope,) = paddle.grad((x @ x).tanh(), x, create_graph=True)
    return paddle.grad(slope.square(), x)[0]


@pytest.mark.parametrize("make", [through_a_view, before_a_write, written_input, gradient])
def test_an_op_without_a_record_runs_on_the_data_of_the_call(probe, make):
    fn, x = lambda x: paddle.trace(make(x)), ramp(3, 3) / 9
    assert same(sotjit.symbolic_translate(fn, full_graph=True)(x.clone()), fn(x.clone()))
    assert same(paddle.to_tensor(probe[-1]), make(x.clone()))


def test_only_what_it_depends_on_runs_and_only_once(ran):
    def fn(x):
        y = (x @ x).tanh()
        return x.cos(), paddle.trace(y), paddle.trace(y.sin())

    sotjit.symbolic_translate(fn, full_graph=True)(ramp(3, 3))
    assert ran == ["matmul", "tanh", "trace", "sin", "trace"]


def test_a_result_that_only_a_later_node_reads_is_not_computed_again(ran):
    def fn(x):
        y = x @ x
        first, second = y.tanh(), y.sin()
        del y
        return paddle.trace(first), paddle.trace(second)

    sotjit.symbolic_translate(fn, full_graph=True)(ramp(3, 3))
    assert ran == ["matmul", "tanh", "trace", "sin", "trace"]


def test_the_random_ops_before_it_leave_the_stream_alone(probe):
    def fn(x):
        return paddle.trace(F.dropout(x)[paddle.randperm(3)] + paddle.randint(5, 7, [3]).float())

    results = []
    for version in (fn, sotjit.symbolic_translate(fn, full_graph=True)):
        paddle.seed(3)
        results.append([version(paddle.ones([3, 3])).item(), paddle.rand([1]).item()])
    assert results[0] == results[1] and set(probe[0].ravel()) <= {5, 6, 7, 8}


@pytest.mark.parametrize(
    ("draw", "breaks"),
    [
        (F.dropout, 0),
        (lambda x: paddle.rand(x.shape), 0),
        (lambda x: paddle.randn(x.shape), 0),
        (lambda x: x.clone().uniform_(), 0),
        (lambda x: x.clone().normal_(), 0),
        (lambda x: _C_ops.truncated_gaussian_random([3, 3], 0, 1, 0, -2, 2, x.dtype, CPU), 0),
        (lambda x: STACKED(x[None])[0][0], 0),
        (paddle.bernoulli, 1),
    ],
)
def test_the_generator_is_never_switched_under_another_thread(ran, monkeypatch, draw, breaks):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    monkeypatch.delattr(generator, "_spare_state")
    fn, results = lambda x: paddle.trace(draw(x)), []
    for version in (fn, sotjit.symbolic_translate(fn, backend="eager")):
        paddle.seed(3)
        results.append([version(paddle.ones([3, 3]) / 2).item(), paddle.rand([1]).item()])
    assert results[0] == results[1] and sotjit.stats().breaks == breaks


def test_a_backward_pass_through_it_gets_real_lengths(ran):
    """The kernel of `warprnnt`, which has no record, does not survive lengths of zero."""
    labels = paddle.to_tensor([[1, 2]], "int32")
    lengths = [paddle.to_tensor([n], "int32") for n in (4, 2)]

    def fn(x):
        return paddle.grad(F.rnnt_loss(F.dropout(x, 0.1), labels, *lengths), x)[0]

    results = []
    for version in (fn, sotjit.symbolic_translate(fn, full_graph=True)):
        paddle.seed(3)
        results.append(version(ramp(1, 4, 3, 3, grad=True)))
    assert same(*results) and "gradients" in ran


def test_no_op_runs_on_what_was_overwritten_through_another_input(ran):
    def fn(written, ids, x):
        written.clip_(0, 1)
        return paddle.geometric.segment_sum(x, ids)

    ids = paddle.to_tensor([0, 1, 1000])
    result = sotjit.symbolic_translate(fn, backend="eager")(ids, ids[:], paddle.ones([3, 1]))
    assert result.tolist() == [[1], [2]] and "segment_pool" not in ran


def test_a_dry_run_does_not_keep_the_activations(ran, monkeypatch):
    most, keep = [0], DryRun.keep

    def keeping(self, var, data):
        keep(self, var, data)
        most[0] = max(most[0], len(self.snapshots))

    def fn(x):
        for offset in range(30):
            x = x + paddle.trace(x.sin().cos().tanh(), offset)
        return x

    monkeypatch.setattr(dry_run, "MAX_SNAPSHOT_BYTES", 0)
    monkeypatch.setattr(DryRun, "keep", keeping)
    sotjit.symbolic_translate(fn, backend="eager", dynamic=False)(ramp(30, 30))
    assert 0 < most[0] <= dry_run.MAX_SNAPSHOTS and ran.count("sin") == 30


def test_tracing_changes_no_tensor_and_draws_nothing(ran, monkeypatch):
    def fn(x, mean, variance):
        x.add_(paddle.rand([4, 3]))
        y = paddle.nn.functional.batch_norm(x, mean, variance, training=True)
        return paddle.cumsum_(x, 0), paddle.increment(mean[:1]), y[y > 0], x.T.contiguous()

    def backend(graph):
        seen.append([[x.tolist(), x.inplace_version] for x in tensors] + [paddle.rand([1]).item()])
        return sotjit.backends.eager.compile_graph(graph).run

    tensors, seen = [ramp(4, 3), paddle.zeros([3]), paddle.ones([3])], []
    paddle.seed(0)
    backend(sotjit.graph.ir.Graph())
    paddle.seed(0)
    monkeypatch.delattr(paddle, "set_rng_state")
    sotjit.symbolic_translate(fn, backend=backend, full_graph=True)(*tensors)
    assert seen[1] == seen[0] and {"add_", "batch_norm", "increment_"} <= set(ran)


def test_a_long_chain_of_examples_needs_no_deep_stack(ran, bincount_without_rule):
    builder, call = building()
    x = builder.input(Meta((2,), "int64"), paddle.to_tensor([0, 1]))
    x = functools.reduce(lambda x, _: call(_C_ops.abs, x), range(5000), x)
    assert call(_C_ops.bincount, x, None, 0).var.meta.shape == (None,) and len(ran) == 5001


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: paddle.eye((x * 0 + 3).mean()).shape,
        lambda x: bool(paddle.to_tensor(3, "int32") < 2**32),
        lambda x: bool(paddle.to_tensor(2**24 + 1) > float(2**24)),
        lambda x: int((paddle.to_tensor(2**24 + 3) - float(2**24)).astype("int64")),
        lambda x: bool(paddle.to_tensor(2**24 + 5) == paddle.to_tensor(2**24 + 4, "float32")),
        lambda x: paddle.sum(x, -1, True).shape,
    ],
)
def test_what_python_learns_of_a_tensor_is_eagers(ran, fn):
    assert sotjit.symbolic_translate(fn)(ramp(2, 3)) == fn(ramp(2, 3))
    assert (sotjit.stats().graphs > 0, sotjit.stats().fallbacks) == (True, 0)


def test_an_int_where_eager_wants_a_float_gives_eagers_error():
    with pytest.raises(ValueError, match="InvalidArgument"):
        sotjit.symbolic_translate(lambda x: paddle.isclose(x, x, atol=0))(ramp(3))
