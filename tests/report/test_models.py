import html
import inspect
import logging

import paddle
import paddle.nn.functional as F
import pytest
from support.tracing import jit

import sotjit
from sotjit.backends.native.runtime import frozen
from sotjit.report import page, repeats


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = paddle.nn.Linear(8, 16), paddle.nn.Linear(16, 8)

    def forward(self, x):
        for _ in range(5):
            x = paddle.tanh(x) * 0.5
        return x + self.down(F.silu(self.up(x)))


class Stack(paddle.nn.Layer):
    def __init__(self, depth):
        super().__init__()
        self.blocks = paddle.nn.LayerList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.sum(-1)


def explained(model, x, **options):
    with paddle.no_grad():
        return sotjit.explain(sotjit.symbolic_translate(model.eval(), **options), x)


def test_a_frozen_graph_has_as_many_kernels_as_its_program_has_steps(monkeypatch):
    loaded, load = [], frozen.load
    monkeypatch.setattr(frozen, "load", lambda program: loaded.append(program) or load(program))
    report = explained(paddle.vision.models.resnet18(), paddle.ones([1, 3, 32, 32]), freeze=True)
    (info,), (_prologue, program, *_) = report.fragments, loaded
    assert f"fused into {len(program.labels)} kernels, 0 eager" in str(report)
    convolutions = [number for node, number in info.kernels().items() if node.name == "conv2d"]
    assert len(convolutions) == len(set(convolutions)) == 20
    assert all("conv" in program.labels[number - 1] for number in convolutions)


@pytest.mark.parametrize("freeze", [False, True])
def test_layers_that_are_replayed_or_read_from_the_disk_are_reported_alike(freeze, caplog):
    caplog.set_level(logging.INFO, "sotjit.kernels")
    model, x, seen = Stack(60), paddle.ones([2, 8]), []
    for _ in range(2):
        caplog.clear()
        (info,) = explained(model, x, freeze=freeze).fragments
        kernels = info.kernels()
        seen.append([(x.name, x.lineno, kernels[x]) for x in info.graph.nodes])
    assert "loaded a segment" in caplog.text and seen[0] == seen[1]
    products = [kernel for name, _, kernel in seen[1] if name.startswith("linear")]
    assert len(products) == 120 and products == sorted(set(products))
    first = Block.forward.__code__.co_firstlineno
    assert [line - first for _, line, _ in seen[1][:-1]] == ([2] * 10 + [3] * 4) * 60
    assert {(__file__, first + offset) for offset in (1, 2, 3)} <= set(info.lines)


class Nested(paddle.nn.Layer):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return paddle.tanh(self.inner(x) if self.inner else x) * 2


def test_a_replayed_op_keeps_its_line_if_its_first_callers_were_on_that_line_too():
    def fn(x):
        x = paddle.sin(outer(outer(x + 1))) + paddle.sin(x * 2) + paddle.sin(x * 3)
        return paddle.sin(outer.inner(x))

    outer, first = Nested(Nested()), fn.__code__.co_firstlineno
    (graph,) = sotjit.explain(jit(fn), paddle.ones([2])).graphs
    lines = lambda name: [node.lineno for node in graph.nodes if node.name == name]
    assert lines("tanh") == [Nested.forward.__code__.co_firstlineno + 1] * 5
    assert lines("sin") == [first + 1] * 3 + [first + 2]


def test_inputs_and_sizes_have_the_users_names():
    def fn(batch):
        return model(batch["<b>"])

    model = Stack(1)
    translated = sotjit.symbolic_translate(fn, backend="eager", dynamic=True)
    report = sotjit.explain(translated, {"<b>": paddle.ones([2, 8])})
    for name in ("x0 = batch['<b>']", "s0 = batch['<b>'].shape[0]", "model.blocks.0.up.weight"):
        assert name in str(report) and name in html.unescape(page.render(report.fragments))
    assert "['<b>']" not in page.render(report.fragments)


class Wrapped(paddle.nn.Layer):
    scale = 2

    @paddle.no_grad()
    def run(self, x):
        return x * self.scale * len(inspect.signature(Nested.forward).parameters)


def test_the_owner_of_a_wrapped_method_is_self_and_a_librarys_constants_are_routine():
    report = sotjit.explain(jit(Wrapped().run), paddle.ones([2]))
    assert "self.scale == 2" in str(report) and "CO_VARARGS" not in str(report)
    assert "inspect.CO_VARARGS == 4" in report.guards


@pytest.mark.parametrize(("seconds", "is_shown"), [(0.1, False), (8.0, True)])
def test_the_text_has_the_graph_of_a_recompile_only_if_it_costs_much(seconds, is_shown):
    sotjit.reset()
    translated = sotjit.symbolic_translate(lambda x: x + 1, backend="eager")
    with sotjit.record() as report:
        for dtype in ("float32", "int64"):
            translated(paddle.ones([2], dtype))
    report.fragments[1].seconds = seconds
    assert "Graph 1," in str(report) and ("Graph 2," in str(report)) == is_shown


def test_repeated_layers_are_shown_once():
    few, many = (explained(Stack(n), paddle.ones([2, 8]), backend="eager") for n in (10, 90))
    nodes = many.graphs[0].nodes
    layers, last = repeats.fold(nodes, ())
    assert (layers.times, layers.period, layers.body[0].times, last) == (90, 14, 5, nodes[-1])
    assert "90 times, 14 ops each:" in str(many) and "5 times, 2 ops each:" in str(many)
    assert len(page.render(many.fragments)) < 1.05 * len(page.render(few.fragments))


def test_a_layer_that_differs_is_not_folded_away():
    model = Stack(7)
    model.blocks[3].up, model.blocks[3].down = paddle.nn.Linear(8, 4), paddle.nn.Linear(4, 8)
    (graph,) = explained(model, paddle.ones([2, 8]), backend="eager").graphs
    rows = [part for _, part in repeats.rows(repeats.fold(graph.nodes, ()))]
    assert graph.nodes[3 * 14 + 10] in rows and len(rows) < len(graph.nodes) / 2


def test_the_page_stays_small_when_nothing_repeats():
    def growing(x, items):
        for _ in range(150):
            x = paddle.concat([x, x[:1]])
        return sum(items, x)

    sotjit.reset()
    translated = sotjit.symbolic_translate(growing, backend="eager")
    with sotjit.record() as report:
        for length in range(12):
            translated(paddle.ones([2]), [1] * length)
    shown = page.render(report.fragments)
    assert len(report.graphs) == 12 and len(shown.encode()) < 1e6
    assert "<svg" in shown and "leaves out the drawing" in shown


class Own(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x)


def test_an_op_of_paddles_layer_has_the_users_line_even_if_earlier_calls_had_none():
    model = paddle.nn.Sequential(*(paddle.nn.Linear(8, 8) for _ in range(5)), Own())
    (graph,) = explained(model, paddle.ones([2, 8]), backend="eager").graphs
    *earlier, last = [(node.filename, node.lineno) for node in graph.nodes]
    assert last == (__file__, Own.forward.__code__.co_firstlineno + 1)
    assert len(earlier) == 5 and len(set(earlier)) == 1
