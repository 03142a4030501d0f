"""The pir backend gives eager's results and gradients, and uses Paddle's executor for them."""

import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sotjit
from sotjit.backends import selection
from sotjit.backends.pir import program
from sotjit.config import Options
from sotjit.graph.ir import Graph, Meta, Node, Var
from sotjit.graph.ops import OPS


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The programs that the executor has run."""
    sotjit.reset()
    paddle.seed(0)
    seen, call = [], program.StaticProgram.__call__
    monkeypatch.setattr(program.StaticProgram, "__call__", lambda *a: seen.append(a[0]) or call(*a))
    return seen


def jit(fn):
    return sotjit.symbolic_translate(fn, backend="pir", full_graph=True)


def leaf(*shape, dtype="float32"):
    tensor = paddle.randn(shape, dtype)
    tensor.stop_gradient = False
    return tensor


def assert_close(got, want):
    assert len(got) == len(want)
    for a, b in zip(got, want):
        assert (a.shape, a.dtype, a.stop_gradient) == (b.shape, b.dtype, b.stop_gradient)
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5)


def with_gradients(fn, *args):
    result = fn(*args)
    return [result, *paddle.grad((result * result).sum(), args)]


ORDINARY = {
    "mlp": (lambda x, w, b: F.gelu(F.linear(x, w, b)).mean(1), [(4, 6), (6, 3), (3,)]),
    "operators": (lambda x, y: (2 - x) * y / 3 + x**2 - 1 / (y * y + 1), [(4, 3), (3,)]),
    "attention": (lambda q, k: F.softmax(q @ k.transpose([0, 2, 1])) @ k, [(2, 3, 4)] * 2),
    "lists": (lambda x, y: paddle.concat([x, y, x], 1).split(3, 1)[1].tanh(), [(2, 3)] * 2),
    "norm": (lambda x, w, b: F.layer_norm(x, [5], w, b), [(3, 5), (5,), (5,)]),
    "conv": (lambda x, w: F.max_pool2d(F.relu(F.conv2d(x, w)), 2), [(1, 2, 6, 6), (3, 2, 3, 3)]),
    "where": (lambda x, y: paddle.where(x > 0, x, y).reshape([-1]).sum(), [(2, 3)] * 2),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_graph_is_one_forward_and_one_backward_program(name, runs):
    fn, shapes = ORDINARY[name]
    compiled = jit(fn)
    for _ in range(2):
        args = [leaf(*shape) for shape in shapes]
        assert_close(with_gradients(compiled, *args), with_gradients(fn, *args))
    assert (len(runs), len(set(runs)), sotjit.stats().eager_ops) == (4, 2, 0)


def test_results_of_two_calls_do_not_share_memory():
    compiled, x = jit(lambda x: x + 1), paddle.zeros([3])
    first, second = compiled(x), compiled(x + 1)
    assert (x.tolist(), first.tolist(), second.tolist()) == ([0] * 3, [1] * 3, [2] * 3)


def test_strided_inputs_are_read_and_left_as_they_are():
    x = paddle.randn([4, 6]).T[1:]
    assert_close([jit(lambda x: x.exp() + 1)(x)], [x.exp() + 1])
    assert not x.is_contiguous()


def test_sizes_may_change(runs):
    fn = lambda x: (x.reshape([x.shape[0], 2, 2]) * x.shape[0]).sum(1)
    compiled = jit(fn)
    for rows in (2, 3, 5, 3):
        x = leaf(rows, 4)
        assert_close(with_gradients(compiled, x), with_gradients(fn, x))
    assert (sotjit.stats().graphs, len(runs)) == (2, 8)


def test_views_that_escape_and_writes_stay_eager(runs):
    def fn(x):
        y = x * 2
        y.T.add_(paddle.ones([1]))
        return y.exp(), x.reshape([-1])

    x = paddle.zeros([2, 2])
    result, view = jit(fn)(x)
    view[0] = 7
    assert_close([result], [paddle.ones([2, 2]).exp()])
    assert x[0, 0] == 7 and runs


def test_random_ops_draw_as_in_eager(runs):
    fn = lambda x: F.dropout(x * 2, 0.5) + paddle.rand([8])
    x, results = leaf(8), []
    for version in (fn, jit(fn)):
        paddle.seed(3)
        results.append(with_gradients(version, x))
    assert_close(*results)
    assert runs


def test_ops_take_their_arguments_as_eager_got_them():
    fn = lambda x: (x.argmax(), paddle.argmin(x, 1, True), x.max(), x.sum(1, "float64"))
    x = paddle.randn([3, 4])
    assert_close(jit(fn)(x), fn(x))


def test_numbers_keep_their_precision():
    fn = lambda x, n: (paddle.scale(x, 0.1) + 0.3, n * 3 + (2**40 + 1), n / 2)
    args = paddle.randn([4], "float64"), paddle.arange(4)
    assert [y.tolist() for y in jit(fn)(*args)] == [y.tolist() for y in fn(*args)]


def test_gradients_reach_outputs_and_go_to_higher_orders():
    def fn(x):
        hidden = x.tanh()
        return hidden, (hidden * x).sum()

    def gradients(version):
        hidden, loss = version(x)
        first = paddle.grad(loss, [hidden, x], create_graph=True)
        return [*first, *paddle.grad(first[1].sum(), x)]

    x = leaf(5)
    assert_close(gradients(jit(fn)), gradients(fn))


@pytest.mark.parametrize("fn", [paddle.exp, paddle.acos, F.silu, lambda x: x.maximum(0.1 - x)])
def test_second_derivatives_that_eager_composes(fn):
    def second(version):
        (first,) = paddle.grad((version(x) ** 2).sum(), x, create_graph=True)
        return paddle.grad((first**2).sum(), x)

    x = paddle.to_tensor([-0.5, 0.3], stop_gradient=False)
    assert_close(second(jit(lambda x: fn(x))), second(fn))


def test_overwriting_fails_only_where_eager_fails():
    x, y = leaf(3), paddle.ones([3])
    added, multiplied = jit(lambda x, y: x + y)(x, y), jit(lambda x, y: x * y)(x, y)
    y.add_(y)
    added.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="inplace"):
        multiplied.sum().backward()


def test_other_threads_stay_eager_while_programs_are_built():
    done, kinds = threading.Event(), set()

    def watch():
        while not done.wait(0.0005):
            kinds.add(type(paddle.ones([1]) + 1))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        for size in range(2, 8):
            sotjit.reset()
            jit(lambda x: x.sin() * 2)(leaf(size))
    finally:
        done.set()
        thread.join()
    assert kinds == {paddle.Tensor} and paddle.in_dynamic_mode()


@pytest.mark.parametrize("backend", ["auto", "pir"])
@pytest.mark.parametrize("device", ["cpu", "gpu:0"])
def test_only_tensors_on_the_cpu_are_compiled(backend, device):
    """A program would fetch the others to the CPU. An eager call keeps their place."""
    x, y = (Var(name, Meta((2,), "float32", device=device)) for name in "xy")
    graph = Graph(
        [x], [], [Node("exp", paddle._C_ops.exp, (x,), {}, {"x": x}, (y,), op=OPS["exp"])], [y]
    )
    compiled = selection.compile_graph(graph, Options(backend))
    assert compiled.run(paddle.zeros([2]))[0].tolist() == [1, 1]
    assert len(compiled.groups) == (device == "cpu")
