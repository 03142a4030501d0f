"""Graph breaks: the result is eager's, and the code on both sides is captured."""

import contextlib
import inspect
import sys
import traceback
import warnings

import numpy as np
import paddle
import pytest
from paddle.jit.sot import psdb as paddles_psdb
from paddle.jit.sot.utils import paddle_api_config
from support.case_values import Box, vec
from support.tracing import check, jit, ops, same

import sotjit
import sotjit.testing
from sotjit import psdb
from sotjit.directives import markers


@pytest.fixture
def breaking_to_tensor(monkeypatch):
    monkeypatch.setattr(markers.BREAKING, "members", {})
    sotjit.add_break_graph_function(paddle.to_tensor)


def branch(x):
    if x.sum() > 0:
        return x + 1
    return x * 2


@pytest.mark.parametrize("backend", ["eager", "pir", "native"])
def test_a_branch_on_a_tensor_gives_two_graphs_and_one_break(backend):
    report = check(branch, vec(), graphs=2, breaks=1, backend=backend)
    assert ops(report) == [["sum", "greater_than"], ["add"]]
    assert report.breaks[0].lineno == branch.__code__.co_firstlineno + 1


def test_a_later_call_takes_the_other_side_of_a_branch():
    sotjit.reset()
    with sotjit.record() as report:
        for value in (1.0, -1.0, 2.0, -2.0):
            x = paddle.to_tensor(value)
            assert same(jit(branch)(x), branch(x))
    assert ops(report) == [["sum", "greater_than"], ["add"], ["multiply"]]


class Gated(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.alpha = self.create_parameter(
            [1], default_initializer=paddle.nn.initializer.Constant(1)
        )

    def forward(self, x, written=None):
        if written is not None:
            written.scale_(-1)
        return x * self.alpha if self.alpha else x + 1


def test_a_branch_on_a_parameter_is_guarded_until_it_changes_sides():
    layer, x = Gated(), vec()
    sotjit.reset()
    compiled, breaks = jit(layer), []
    for alpha in (1.0, 0.5, 0.0, -1.0, 2.0):
        layer.alpha.set_value(paddle.to_tensor([alpha]))
        assert same(compiled(x), layer(x))
        breaks.append(sotjit.stats().breaks)
    assert breaks == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("alias", [lambda x: x, paddle.Tensor.detach])
def test_a_branch_on_a_parameter_sees_an_earlier_write(alias):
    layer, x = Gated(), vec()
    compiled = jit(layer)
    with paddle.no_grad():
        assert same(compiled(x, paddle.ones([1])), x)
        assert same(compiled(x, alias(layer.alpha)), x + 1)


def test_not_of_a_tensor_is_a_real_bool():
    assert check(lambda x: not x.sum(), vec(), breaks=1).result is False


def test_functions_without_arguments_or_tensors():
    check(lambda: paddle.ones([2]) * 3)
    check(lambda a, b: divmod(a, b), 7, 2, graphs=0)


def test_print_of_a_tensor(capsys):
    def fn(x):
        y = x + 1
        print(y)
        return y * 2

    assert ops(check(fn, vec(), graphs=2, breaks=1)) == [["add"], ["multiply"]]
    assert capsys.readouterr().out == f"{vec() + 1}\n" * 4


def test_numpy_and_item():
    def fn(x):
        total = np.sum((x + 1).numpy())
        return x * float(total) + (x * 2).max().item()

    report = check(fn, vec(), graphs=3, breaks=3)
    assert ops(report) == [["add"], ["multiply", "multiply", "max"], ["add"]]


def test_clear_gradient():
    def fn(x):
        y = x * 2
        x.clear_gradient()
        return y + 1

    check(fn, vec(grad=True))
    check(fn, vec(grad=True), graphs=2, breaks=1, backend="pir")


def with_three(a, b, c):
    return a * b + c


@pytest.mark.parametrize(
    ("fn", "captured", "breaks"),
    [
        (lambda x: (x + 1) * paddle.to_tensor(2.0) - x, [["add"], ["multiply", "subtract"]], 1),
        (lambda x: with_three(x, x + 1, paddle.to_tensor(2.0)), [["add"], ["multiply", "add"]], 1),
        (
            lambda x: (
                x * paddle.to_tensor(paddle.to_tensor(paddle.to_tensor(paddle.to_tensor(2.0))))
            ),
            [["multiply"]],
            4,
        ),
        (lambda x: paddle.add(x * 2, paddle.to_tensor(2.0)), [["multiply"], ["add"]], 1),
        (
            lambda x: (x * 2 + paddle.to_tensor(1.0)) / paddle.to_tensor(2.0),
            [["multiply"], ["add"], ["divide"]],
            2,
        ),
    ],
    ids=["mid-expression", "last argument", "nested", "argument of an op", "after a resume"],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_registered_function_breaks(breaking_to_tensor, fn, captured, breaks):
    assert ops(check(fn, vec(), graphs=len(captured), breaks=breaks)) == captured


def test_registering_a_wrapped_function_leaves_others_of_its_decorator_alone(monkeypatch):
    monkeypatch.setattr(markers.BREAKING, "members", {})
    sotjit.add_break_graph_function(paddle.mean)
    check(lambda x: paddle.nn.functional.layer_norm(x[None], 3), vec())
    check(lambda x: paddle.mean(x + 1), vec(), breaks=1)


def test_paddles_own_markers_are_honoured(monkeypatch):
    def listed(x):
        return x.numpy().sum()

    marked = paddle.jit.not_to_static(lambda x: x * (2 if psdb.in_sot() else 3))
    monkeypatch.setattr(paddle_api_config, "break_graph_functions", {listed})
    assert ops(check(lambda x: marked(x + 1) - 1, vec(), graphs=2, breaks=1)) == [
        ["add"],
        ["subtract"],
    ]
    assert (
        "listed asks for a break" in sotjit.explain(lambda x: listed(x + 1), vec()).breaks[0].reason
    )


def test_a_conditional_argument_with_the_callable_on_the_stack():
    def fn(x, y):
        return with_three(x * 2, y[:3] if x.sum() > 0 else y[1:], c=1)

    assert ops(check(fn, vec(), vec(1, 2, 3, 4), graphs=2, breaks=1))[1] == [
        "getitem",
        "multiply",
        "add",
    ]


@pytest.mark.parametrize("module", [psdb, paddles_psdb])
def test_breakgraph_in_a_helper_method_of_a_layer(module):
    class Net(paddle.nn.Layer):
        def helper(self, x):
            x = x + 1
            module.breakgraph()
            return x * 2

        def forward(self, x):
            return self.helper(x - 1) / 2

    report = check(Net().forward, vec(), graphs=2, breaks=1)
    assert ops(report) == [["subtract", "add"], ["multiply", "divide"]]


def test_a_generator_breaks_only_if_it_escapes_half_run():
    def produce(x):
        yield x + 1
        yield x + 2

    def total(items):
        return sum(items)

    def escapes(x):
        stream = produce(x * 2)
        first = next(stream)
        return first, np.fromiter(map(len, stream), int)

    check(lambda x: total(produce(x)), vec())
    check(lambda x: [t * 2 for t in produce(x)], vec())
    report = sotjit.explain(escapes, vec())
    assert same(report.result[0], vec() * 2 + 1) and report.result[1].tolist() == [3]
    assert ops(report)[0] == ["multiply"]
    assert any("generator" in found.reason for found in report.breaks)


def test_an_unstarted_generator_goes_into_an_untraceable_call():
    def fn(x):
        y = x * 2
        return y + float(np.fromiter((k * k for k in range(3)), float).sum())

    assert ops(check(fn, vec(), graphs=2, breaks=2)) == [["multiply"], ["add"]]


def test_a_break_five_calls_deep_resumes_every_frame_in_one_graph():
    def fifth(x):
        return x * x.sum().item()

    def wrap(inner):
        namespace = {"inner": inner}
        exec("def outer(x): return inner(x + 1) * 2", namespace)
        return namespace["outer"]

    report = check(wrap(wrap(wrap(wrap(fifth)))), vec(), graphs=2, breaks=1)
    assert ops(report) == [["add"] * 4 + ["sum"], ["multiply"] * 5]


def test_breaks_in_try_except_finally_and_with():
    def fn(x, log):
        try:
            with paddle.no_grad(), contextlib.suppress(KeyError):
                x = x + 1
                psdb.breakgraph()
                x = x * 2
            int("x" * int(x[0].item()))
        except ValueError:
            x = x - 1
            log.append(repr(sys.exception()))
            x = x / 2
        finally:
            psdb.breakgraph()
            x = -x
        return x, sys.exception()

    sotjit.reset()
    report = sotjit.testing.assert_results_with_side_effects(jit(fn), vec(grad=True), [])
    captured = [name for graph in ops(report) for name in graph]
    assert captured == ["add", "multiply", "getitem", "subtract", "divide", "scale"]
    assert not report.fallbacks


def test_a_break_in_a_comprehension_with_a_closure():
    def fn(x):
        gain = 2
        return [int((t * gain).sum().item()) + gain for t in (x, x + 1)], x * gain

    report = sotjit.explain(fn, vec())
    assert report.result[0] == fn(vec())[0]
    assert ops(report) == [["add", "multiply", "sum"], ["multiply", "sum"], ["multiply"]]


@pytest.mark.parametrize("loop", ["range", "while", "enumerate"])
def test_a_long_loop_of_breaks_has_constant_depth_and_few_translations(loop):
    depths = set()

    @sotjit.disable
    def note_depth():
        frame, depth = sys._getframe(), 0
        while frame:
            frame, depth = frame.f_back, depth + 1
        depths.add(depth)

    def over_range(x, turns):
        total = 0.0
        for i in range(turns):
            x = x * 0.5 + i
            total += x.sum().item()
            note_depth()
        return x, total

    def with_while(x, turns):
        i = 0
        while i < turns:
            x, i = x * 0.5 + i, i + 1
            if x.sum() > 7:
                note_depth()
        return x, i

    def over_enumerate(x, turns):
        for i, gain in enumerate([0.5, 0.25] * (turns // 2)):
            x = x * gain + i
            note_depth()
        return x, i

    fn = {"range": over_range, "while": with_while, "enumerate": over_enumerate}[loop]
    turns = 50_000 if loop == "range" else 2_000
    sotjit.reset()
    x, number = jit(fn)(vec(), turns)
    assert len(depths) == 1
    assert sotjit.stats().translations <= 8 and sotjit.stats().fallbacks == 0
    expected = fn(vec(), turns)
    assert same(x, expected[0]) and number == pytest.approx(expected[1])


def test_mutations_are_replayed_in_order():
    count = 0

    def fn(x, items, table, box):
        nonlocal count
        global WRITTEN
        items.append(1)
        items.insert(0, items.pop())
        del table["a"]
        table["a"] = box.value = WRITTEN = x * 2
        count += 1
        return x + 1

    check(fn, vec(), [5], {"a": 1, "b": 2}, Box(), graphs=2)  # The second sees that `count` varies.
    assert count == 4 and same(WRITTEN, vec() * 2)


def test_cpython_sees_the_frames_that_eager_would():
    def inner(x):
        hidden = x + 1
        warnings.warn("look up", stacklevel=2)
        stack = [(entry.name, entry.lineno) for entry in traceback.extract_stack()[-2:]]
        return sorted(locals()), stack, hidden * 2

    def outer(x):
        return inner(x * 3)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = sotjit.explain(outer, vec())
        assert report.result[:2] == outer(vec())[:2]
    assert {found.lineno for found in caught} == {inspect.getsourcelines(outer)[1] + 1}
    assert len(caught) == 2 and ops(report) == [["multiply", "add"], ["multiply"]]


def test_fallback_gives_up_one_frame_only():
    def inner(x):
        x = x + 1
        psdb.fallback()
        return x * 2

    report = check(lambda x: inner(x) - 1, vec(), graphs=2, fallbacks=1)
    assert ops(report) == [["add"], ["subtract"]]


def test_super_and_handlers_work_in_a_frame_that_fell_back():
    class Base:
        def run(self, x):
            return x + 1

    class Child(Base):
        def run(self, x):
            try:
                psdb.fallback()
                return [super().run(x)][1]
            except IndexError:
                return (lambda: self)(), super().run(x)

    child = Child()
    report = sotjit.explain(child.run, vec())
    assert report.result[0] is child and same(report.result[1], vec() + 1)
    assert len(report.fallbacks) == 1


def test_psdb_checks():
    def breaks(x):
        return int(x.sum().item())

    def falls_back(x):
        psdb.fallback()

    assert jit(lambda: (psdb.in_sot(), paddles_psdb.in_sot()))() == (True, True)
    assert jit(psdb.check_no_fallback(breaks))(vec()) == 2
    sotjit.reset()
    with pytest.raises(sotjit.GraphBreakError, match="item"):
        jit(psdb.check_no_breakgraph(breaks))(vec())
    with pytest.raises(sotjit.GraphBreakError, match="fallback"):
        jit(psdb.check_no_fallback(falls_back))(vec())
    with pytest.raises(AssertionError):
        jit(lambda x: psdb.assert_true(x.shape[0] == 2))(vec())


def test_psdb_print_does_not_break(capsys):
    check(lambda x: psdb.print("sum", (x + 1).sum()) or x * 2, vec())
    assert capsys.readouterr().out == f"sum {(vec() + 1).sum()!s}\n" * 4


@pytest.mark.parametrize(
    "use",
    [
        lambda i, v, seen, table: table["rates"][i],
        lambda i, v, seen, table: max(seen[-2:]),
        lambda i, v, seen, table: sum(seen) + seen[0],
        lambda i, v, seen, table: table.setdefault(f"step {i}", v),
    ],
)
def test_a_loop_of_breaks_may_index_and_grow_containers(use):
    def fn(x, table):
        seen, total = [], 0.0
        for i in range(40):
            seen.append((x * i).sum().item())
            total += use(i, seen[-1], seen, table)
        return total

    sotjit.reset()
    assert jit(fn)(vec(), {"rates": [0.5, 2.0] * 20}) == fn(vec(), {"rates": [0.5, 2.0] * 20})
    assert sotjit.stats().translations <= 8 and sotjit.stats().fallbacks == 0
