"""A backend that was written for commit c5e7dc5 gets the graph that it got then."""

import paddle
import paddle.nn.functional as F
import pytest

import sotjit
from sotjit.backends import eager
from sotjit.graph.ir import Graph, Meta, Node, Var


def interpreting(graph):
    """A backend that knows nothing of sotjit but the graph's attributes."""

    def run(*arguments):
        values = dict(zip([*graph.inputs, *graph.symbols], arguments, strict=True))

        def real(arg):
            if isinstance(arg, list | tuple):
                return type(arg)(map(real, arg))
            return values[arg] if isinstance(arg, Var) or arg in graph.symbols else arg

        for node in graph.nodes:
            kwargs = {key: real(arg) for key, arg in node.kwargs.items()}
            with paddle.set_grad_enabled(node.grad_enabled):
                result = node.target(*real(node.args), **kwargs)
            results = result if isinstance(result, list | tuple) else [result]
            values.update(zip(node.outputs, results, strict=True))
        return [values[var] for var in graph.outputs]

    return run


def replaying(graph):
    return eager.compile_graph(graph).run


def graph_of(function, *args, **options):
    graphs = []
    backend = lambda graph: graphs.append(graph) or replaying(graph)
    sotjit.symbolic_translate(function, backend=backend, **options)(*args)
    (graph,) = graphs
    return graph


@pytest.mark.parametrize("backend", [interpreting, replaying])
def test_it_runs_at_symbolic_sizes_and_with_gradients(backend):
    layer = paddle.nn.Linear(4, 6)

    def function(x):
        left, right = layer(x).chunk(2, axis=1)
        return (F.softmax(left) * right).reshape([x.shape[0], 1, -1]), x.sum(axis=0)

    def observe(version, rows):
        layer.clear_gradients()
        first, second = version(paddle.linspace(0, 1, rows * 4).reshape([rows, 4]))
        first.sum().backward()
        return first.tolist(), second.tolist(), layer.weight.grad.tolist()

    sotjit.reset()
    translated = sotjit.symbolic_translate(function, backend=backend, full_graph=True)
    for rows in (2, 3, 5):
        assert observe(translated, rows) == observe(function, rows)
    assert sotjit.stats().graphs == 2


def test_the_graph_says_what_goes_in_and_out():
    weight = paddle.create_parameter([4, 3], "float32")
    graph = graph_of(lambda x: paddle.matmul(x, weight), paddle.ones([2, 4]))
    (node,), (result,), (parameter,) = graph.nodes, graph.outputs, graph.parameters
    assert isinstance(graph, Graph) and isinstance(node, Node) and isinstance(result, Var)
    assert graph.grad_enabled and graph.symbols == []
    assert node.inputs == graph.inputs and node.inputs[1] is parameter
    assert node.outputs == (result,) and result.meta == Meta((2, 3), "float32", False, "cpu")
    meta = graph.inputs[0].meta
    assert (meta.shape, meta.dtype) == ((2, 4), "float32")
    assert (meta.stop_gradient, meta.device) == (True, "cpu")
    assert f"{result.name}: float32[2, 3] = matmul(" in str(graph)
    assert node.name == "matmul" and node.params["y"] is parameter
    assert node.params["transpose_y"] is False


def test_a_size_is_a_number_a_symbol_or_none():
    graph = graph_of(lambda x: x.nonzero(), paddle.ones([5, 1]), dynamic=True)
    (rows,) = graph.symbols
    assert graph.inputs[0].meta.shape == (rows, 1) and rows.hint == 5
    assert graph.outputs[0].meta.shape[0] is None


def test_a_node_says_what_its_call_does_besides_computing():
    def function(x, index):
        x.scale_(2.0)
        with paddle.no_grad():
            noise = paddle.rand([2])
        return x.reshape([1, 2]), paddle.gather(x, index), noise.tanh()

    graph = graph_of(function, paddle.ones([2]), paddle.to_tensor([0]))
    write, draw, view, gather, plain = graph.nodes
    assert write.writes == (graph.inputs[0],) and view.views and gather.fallible
    assert draw.random and not draw.grad_enabled and plain.grad_enabled
    assert not (plain.writes or plain.views or plain.random or plain.fallible)


def test_a_node_has_its_line_and_its_marks():
    def function(x):
        with sotjit.shard_guard(index=1, stage=2), sotjit.fp16_guard():
            y = sotjit.shard(paddle.tanh, ((2,),))(x)
        return y.exp()

    marked, plain = graph_of(function, paddle.ones([2])).nodes
    assert (plain.filename, plain.lineno) == (__file__, function.__code__.co_firstlineno + 3)
    assert (marked.index, marked.stage, plain.index, plain.stage) == (1, 2, None, None)
    marks = marked.marks
    assert (marks.device_index, marks.stage, marks.half, marks.strategy) == (1, 2, True, ((2,),))
