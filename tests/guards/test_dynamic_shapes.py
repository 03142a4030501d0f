"""Sizes and numbers that change become symbols, and the shape rules hold for other sizes too."""

import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.case_values import ramp, vec
from support.tracing import jit, same
from support.versions import needs_paddle_3_3

import sotjit
from sotjit.graph import sizes
from sotjit.graph.ir import Var, leaves, map_leaves


def checking(graph):
    """A backend that fails if a result's shape is not the one that the graph promises."""

    def run(*values):
        known = dict(zip([*graph.inputs, *graph.symbols], values))
        numbers = {symbol: known[symbol] for symbol in graph.symbols}
        real = lambda a: known[a] if isinstance(a, Var) else sizes.substitute(a, numbers)
        for node in graph.nodes:
            args, kwargs = map_leaves(real, (node.args, node.kwargs))
            for var, result in zip(node.outputs, leaves(node.target(*args, **kwargs))):
                known[var] = result
                if (
                    var
                    and None not in var.meta.shape
                    and list(map(real, var.meta.shape)) != result.shape
                ):
                    raise sotjit.InternalError(f"{node} gave {result.shape}")
        return [known[var] for var in graph.outputs]

    return run


KERNEL = paddle.ones([4, 3, 3, 3])
OPS = {
    "broadcast": lambda x: x * x[:, :1, :, :1] + x.mean(0),
    "reductions": lambda x: (x.sum([1, -1], keepdim=True), x.argmax(2), x.max(), x.logsumexp(0)),
    "matmul": lambda x: (x @ x.transpose([0, 1, 3, 2]), paddle.einsum("bchw,bcvw->bhv", x, x)),
    "reshape": lambda x: (x.reshape([x.shape[0], -1]), x.reshape([0, 3, -1]), x.flatten(1, 2)),
    "view methods": lambda x: x.view(x.size(0), -1, x.size(-1)).permute(2, 0, 1).unsqueeze(-1),
    "slices": lambda x: (x[1:], x[..., :-1], x[:, :, ::2], x[..., ::-1], x[-1, None, :, 2:99]),
    "slices by size": lambda x: (x[..., : x.shape[-1] // 2], x[x.shape[0] - 1]),
    "indexing": lambda x: (
        x[:, [0, 2]],
        x[:, paddle.to_tensor([[1]])],
        x.index_select(x.argmax(1)[0, 0], 1),
    ),
    "joining": lambda x: (paddle.concat([x, x[1:]]), paddle.stack([x, x], -1), x.split([1, -1], 2)),
    "repeating": lambda x: (
        x.tile([2, 1]),
        x[:, :1].expand([-1, 5, -1, -1]),
        x.repeat_interleave(2, 2),
    ),
    "creation": lambda x: (paddle.arange(1, x.shape[2], 2), paddle.full(x.shape[2:], x.shape[0])),
    "shape tensors": lambda x: (paddle.zeros(paddle.shape(x)[2:]), x[: paddle.shape(x)[0] - 1]),
    "branch on numel": lambda x: x + 1 if x.numel() == 0 else x[: paddle.shape(x)[0] // 2],
    "to_tensor": lambda x: paddle.to_tensor([x.shape[0], 2]) / x.size,
    "convolution": lambda x: (
        F.conv2d(x, KERNEL, stride=2, padding=1),
        F.conv2d(x, KERNEL, padding="SAME"),
    ),
    "transposed": lambda x: F.conv2d_transpose(x, KERNEL.transpose([1, 0, 2, 3]), stride=2),
    "pooling": lambda x: (F.max_pool2d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, 2)),
    "resizing": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x[..., 1:], paddle.shape(x)[2:]),
    ),
    "padding": lambda x: (F.pad(x, [1, 2, 0, 1], mode="reflect"), F.pad(x, [0, 1] * 4)),
    "norms": lambda x: (F.group_norm(x, 3), F.softmax(x, 2), F.normalize(x), x.tril().cumsum(1)),
    "losses": lambda x: F.cross_entropy(x.flatten(0, 2), x.flatten(0, 2).argmax(1)),
    "grids": lambda x: paddle.meshgrid(x[0, 0, 0], x[0, 0, :, 0]),
    "sorting": lambda x: (x.topk(2), x.argsort(2), x.take_along_axis(x.argsort(2), 2)),
    "by data": lambda x: (x[x > 3].sum() + 1, paddle.nonzero(x > 2) * 2, paddle.unique(x).mean()),
}


@pytest.mark.parametrize("name", OPS)
def test_one_translation_serves_all_sizes(name):
    if name == "view methods":
        needs_paddle_3_3("`size()`")
    OPS[name](ramp(3, 3, 5, 5))  # Some wrappers warn once, and note that they have.
    sotjit.reset()
    rng, fn = random.Random(0), lambda x: OPS[name](x)
    compiled = sotjit.symbolic_translate(fn, backend=checking, dynamic=True, full_graph=True)
    for _ in range(6):
        x = ramp(rng.randint(3, 6), 3, rng.randint(5, 12), rng.randint(5, 12))
        assert all(map(same, leaves(cast(compiled(x))), leaves(cast(fn(x)))))
    assert sotjit.stats().translations == 1


def cast(tree):
    return map_leaves(lambda tensor: tensor.astype("float32"), tree)


def test_thirty_batch_sizes_and_lengths_through_a_transformer():
    layer = paddle.nn.TransformerEncoderLayer(16, 2, 32)
    model = paddle.nn.TransformerEncoder(layer, 2)
    model.eval()
    sotjit.reset()
    compiled = sotjit.symbolic_translate(model)
    with paddle.no_grad():
        for batch in range(2, 7):
            for length in range(2, 8):
                x = paddle.randn([batch, length, 16])
                assert same(compiled(x), model(x))
    assert sotjit.stats().translations <= 3 and sotjit.stats().breaks == 0


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_step_counter_and_a_learning_rate(backend):
    def update(x, step, rate):
        return x - rate * x / (1 - 0.9**step), f"step {step}: {rate:.3f}", np.sqrt(step)

    sotjit.reset()
    compiled = sotjit.symbolic_translate(update, backend=backend)
    for step in range(1, 201):
        actual, expected = (fn(vec(), step, 0.1 / step) for fn in (compiled, update))
        assert same(actual[0], expected[0]) and actual[1:] == expected[1:]
    assert sotjit.stats().translations == 2


@pytest.mark.parametrize(("dynamic", "translations"), [(None, 2), (True, 1), (False, 4)])
def test_the_dynamic_option(dynamic, translations):
    sotjit.reset()
    compiled = sotjit.symbolic_translate(lambda x: x * x.shape[0], dynamic=dynamic)
    assert all(same(compiled(ramp(n)), ramp(n) * n) for n in (2, 3, 4, 5))
    assert sotjit.stats().translations == translations


def test_a_branch_on_a_size_becomes_a_guard():
    fn = lambda x: x + 1 if x.shape[0] > 4 else x - 1
    sotjit.reset()
    with sotjit.record() as report:
        assert all(same(jit(fn)(ramp(n)), fn(ramp(n))) for n in (2, 3, 4, 5, 6, 7, 3))
    assert len(report.graphs) == 3 and "x.shape[0] > 4" in report.recompiles[-1].guard


def test_a_size_that_depends_on_data_breaks_only_where_python_needs_it():
    report = sotjit.explain(lambda x: [0] * (x[x > 0] * 2).shape[0], vec())
    assert report.result == [0, 0] and "depends on a tensor's data" in report.breaks[0].reason


@pytest.mark.parametrize(
    ("op", "translations"),
    [(paddle.var, 2), (lambda x: x.clone().zero_(), 2), (lambda x: paddle.diag(x) * 2, 2)],
)
def test_an_op_without_a_shape_rule_stops_being_specialised(op, translations):
    sotjit.reset()
    compiled = sotjit.symbolic_translate(lambda x: op(x))
    assert all(same(compiled(ramp(n)), op(ramp(n))) for n in range(2, 10))
    assert sotjit.stats().translations == sotjit.stats().graphs == translations


def test_a_number_that_is_used_twice_in_each_step():
    def fn(x, rate):
        for _ in range(300):
            rate = rate * 0.5 + rate * 0.5
        return x * np.sqrt(rate)

    sotjit.reset()
    assert all(same(jit(fn)(vec(), rate), fn(vec(), rate)) for rate in (1.0, 2.0, 3.0))
    assert sotjit.stats().translations == 2


def test_tensors_that_pass_through_one_closure_variable_keep_their_own_sizes():
    def total(batch):
        return paddle.add_n([batch[key].sum() for key in batch])

    def fn(batches, mode):
        return [total(batch) * len(mode) for batch in batches]

    compiled, batches = jit(fn), [{"x": paddle.ones([n])} for n in (3, 4, 5)]
    with sotjit.record() as report:
        for mode in [], [1]:
            assert [x.item() for x in compiled(batches, mode)] == [n * len(mode) for n in (3, 4, 5)]
    assert [[x.meta.shape for x in g.inputs] for g in report.graphs] == [[(3,), (4,), (5,)]] * 2


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_a_window_that_is_higher_than_its_image_fixes_no_size(pool):
    fn = lambda x: pool(x * 2, [3, 2])
    sotjit.reset()
    compiled = sotjit.symbolic_translate(fn, backend="native")
    for width in 8, 10, 13, 20:
        x = paddle.randn([1, 4, 2, width])
        np.testing.assert_allclose(compiled(x), fn(x), atol=1e-6, strict=True)
    assert (sotjit.stats().translations, sotjit.stats().eager_ops) == (2, 0)
