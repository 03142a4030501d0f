import types

import paddle
import pytest
from support.tracing import jit, same

import sotjit
from sotjit.diagnostics import recompile_reasons
from sotjit.diagnostics.recompile_reasons import HINTS, SMALL_SIZE, TESTED_SIZE, folded, sort_guards
from sotjit.guards.sources import Aspect

X = paddle.ones([2])
TRICKY = "a.shape == [1] is None"  # Text that looks like a guard.


def doubled(x):
    return x * 2


def scaled(k):
    return X * k


def summed(self):
    return X.sum(self.axis)


def keyed(p):
    return {0.5 * p: X * 2}


def unless_three(n):
    return X * 2 if n == 3 else X


def unless_long(x):
    return x if x.shape[0] > 5 else x * 2


def looped(n):
    return [X * 2 for _ in range(n)]


def stacked(items):
    return paddle.stack(items)


def by_text(s):
    return X * 2 if s == TRICKY else X * 3


def by_rows(x):
    return x.unbind()


def with_default(d):
    return X * d.get("k", 2)


def converted(f):
    return X * f(2)


def shaped(*shapes):
    return [paddle.ones(shape) for shape in shapes]


def holding(**values):
    return types.SimpleNamespace(**values)


@pytest.mark.parametrize(
    ("fn", "values", "expected", "aspect"),
    [
        (doubled, shaped([8, 4], [8, 5]), ("x.shape[1] == 4", "4", "5"), Aspect.SIZE),
        (doubled, shaped([8, 4], [8]), ("x.shape == [8, 4]", "[8, 4]", "[8]"), Aspect.RANK),
        (doubled, shaped([8], [9], [7, 7]), ("len(x.shape) == 1", "1", "2"), Aspect.RANK),
        (doubled, shaped([8], [9], [1]), ("x.shape[0] >= 2", None, "1"), SMALL_SIZE),
        (unless_long, shaped([2], [3], [9]), ("not (x.shape[0] > 5)", None, "9"), TESTED_SIZE),
        (
            doubled,
            [X, X.astype("int64")],
            ("x.dtype is paddle.float32", "paddle.float32", "paddle.int64"),
            Aspect.DTYPE,
        ),
        (scaled, [2, X], ("type(k) is int", "int", "Tensor"), Aspect.TYPE),
        (
            summed,
            [holding(axis=None), holding(axis=0)],
            ("self.axis is None", "None", "0"),
            Aspect.FLAG,
        ),
        (keyed, [0.25, 0.5, 2.0], ("0.5 * p == 0.25", "0.25", "1.0"), Aspect.VALUE),
        (unless_three, [1, 2, 3], ("not (n == 3)", None, "3"), Aspect.VALUE),
        (looped, [1, 2, 3], ("len(range(n)) <= 2", None, "3"), Aspect.LENGTH),
        (stacked, [[X], [X, X]], ("len(items) == 1", "1", "2"), Aspect.LENGTH),
        (by_rows, shaped([2], [3], [4]), ("x.shape[0] == 3", "3", "4"), Aspect.NEEDED_SIZE),
        (with_default, [{}, {"k": 1}], ("'k' not in d", None, "<dict object>"), Aspect.PRESENCE),
        (converted, [abs, float], ("f is abs", "abs", "float"), Aspect.IDENTITY),
        (by_text, [TRICKY, ""], (f"s == {TRICKY!r}", repr(TRICKY), "''"), Aspect.VALUE),
    ],
)
def test_a_failed_guard_reads_in_the_users_terms(fn, values, expected, aspect):
    sotjit.reset()
    with sotjit.record() as report:
        for value in values:
            jit(fn)(value)
    last = report.recompiles[-1]
    assert (last.guard, last.old, last.new) == expected
    assert last.hint == HINTS.get(aspect, aspect)


def test_the_end_of_a_loop_with_a_break_is_named_as_such():
    def fn(x):
        for _ in range(3):
            x = x * 2
            sotjit.psdb.breakgraph()
        return x

    (recompile,) = sotjit.explain(jit(fn), X).recompiles
    assert (recompile.new, recompile.hint) == ("the loop ends", recompile_reasons.LOOP_END)


def test_a_dtype_after_a_break_is_not_blamed_on_the_call():
    def fn(x):
        for dtype in ("float32", "int64", "float32"):
            x = x.astype(dtype)
            sotjit.psdb.breakgraph()
            x = x + 1

    hints = [each.hint for each in sotjit.explain(jit(fn), X).recompiles]
    assert recompile_reasons.AFTER_BREAK in hints


def test_guards_on_the_users_values_are_told_from_the_rest():
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.w, self.a = self.create_parameter([2]), holding(b=2)

        def forward(self, x, key):
            return paddle.nn.functional.relu(self.w * self.a.b * x) * len(key)

    net = Net()
    report = sotjit.explain(jit(net), X, "__dict__")
    assert same(report.result, net(X, "__dict__"))
    guards = sort_guards(report.fragments[0].guards)
    wanted = ["x.shape[0] == 2", "key == '__dict__'", "self.a.b == 2"]
    assert [text for text in guards.notable if text in wanted] == wanted
    assert not [text for text in guards.notable if text.startswith("Tensor.")]
    assert "self.w.shape[0] == 2" in guards.on_parameters
    assert {"type(self.w) is EagerParamBase", "len(args) == 2"} <= set(guards.routine)


def test_guards_on_a_stack_of_layers_are_folded():
    axes = [f"x.shape[{axis}] == 2" for axis in range(3)]
    layers = [f"self.layers.{k}.rate == {0.5 if k == 3 else 0.1}" for k in range(5)]
    assert folded([*axes, *layers]) == [*axes, "self.layers.*.rate == 0.1 (4 times)", layers[3]]
