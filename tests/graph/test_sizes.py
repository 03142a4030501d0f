import hypothesis
from hypothesis import strategies

from sotjit.graph import sizes

A, B = sizes.symbol("s0", 5, low=2), sizes.symbol("s1", -3)
TREES = strategies.recursive(
    strategies.sampled_from([A, B, -2, 0, 1, 2, 3]),
    lambda inner: strategies.tuples(
        strategies.sampled_from(["add", "sub", "mul", "floordiv", "mod", "min", "max"]),
        inner,
        inner,
    ),
)


def evaluate(tree, values):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    return sizes.apply(tree[0], *(evaluate(part, values) for part in tree[1:]))


@hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    strategies.tuples(strategies.sampled_from(["add", *sizes.COMPARISONS]), TREES, TREES),
    strategies.integers(2, 40),
    strategies.integers(-40, 40),
)
def test_simplifying_keeps_pythons_meaning(tree, a, b):
    try:
        expected, simplified = evaluate(tree, {A: a, B: b}), evaluate(tree, {})
    except ZeroDivisionError:
        hypothesis.reject()
    assert sizes.substitute(simplified, {A: a, B: b}) == expected
    assert eval(repr(simplified), {"s0": a, "s1": b}) == expected


def test_an_equation_loses_what_its_sides_share():
    n = sizes.symbol("n", 4, low=1)
    assert sizes.cancel(A + 3, B + 3) == (A, B)
    assert sizes.cancel(8 * A * n + 1, 512 * n + 1) == (A, 64)
    maybe_zero = sizes.symbol("z", 4, low=0)
    assert sizes.cancel(A * maybe_zero, 2 * maybe_zero) == (A * maybe_zero, 2 * maybe_zero)


def test_equal_sizes_have_one_form():
    assert (A + 1) * B - B == B * A
    assert (4 * A * B) // (2 * B) == 2 * A
    assert ((A + 1) * (B + 2) * 6) // (2 * A + 2) == 3 * B + 6
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4
    assert sizes.apply("gt", A * A, 3) is True
