"""A size stays a symbol when it passes through a tensor, a NumPy array or a list."""

import numpy as np
import paddle
import pytest

import sotjit

shape = paddle.shape


def run(function, inputs, backend="eager", **options):
    """Compare each call with eager. Returns the report, and its count of graphs after each call."""
    sotjit.reset()
    fast, counts = sotjit.symbolic_translate(function, backend=backend, **options), []
    with sotjit.record() as report:
        for args in inputs:
            actual, expected = fast(*args), function(*args)
            assert type(actual) is type(expected) and actual.dtype == expected.dtype
            assert list(actual.shape) == list(expected.shape)
            assert actual.tolist() == expected.tolist()
            counts.append(len(report.graphs))
    assert not report.fallbacks
    return report, counts


def matrices():
    return [(paddle.rand([2 * k, 2 * k + 3]),) for k in range(2, 10)]


def last_row(x):
    """A tensor that depends only on a size, in a way that has no formula."""
    return paddle.arange(len(x)).max()


THROUGH = {
    "int": lambda x: x.reshape([int(x.shape[1]), int(shape(x)[0])]) + 1,
    "product": lambda x: x.reshape([int(shape(x).prod())]) + 1,
    "sum": lambda x: paddle.ones([shape(x).sum().item()]),
    "extrema": lambda x: paddle.ones([int(shape(x).max()), int(shape(x).min())]),
    "numpy list": lambda x: x.reshape(shape(x).numpy().tolist()[::-1]) + 1,
    "numpy index": lambda x: x.reshape([shape(x).numpy()[-1], -1]) + 1,
    "numpy scalar": lambda x: paddle.ones([int(shape(x)[1].numpy()), shape(x)[0].numpy().item()]),
    "numpy product": lambda x: x.reshape([np.prod(shape(x).numpy())]) + 1,
    "array": lambda x: paddle.ones((np.array(x.shape) // np.array([2, 1]))[::-1].tolist()),
    "array layout": lambda x: x * len(a := np.array(x.shape)) * a.shape[0] * a.ndim,
    "array of floats": lambda x: paddle.ones(np.ceil(np.array(x.shape) / 3).astype(int).tolist()),
    "array test": lambda x: x + 1 if (np.array(x.shape) > 1).all() else x,
    "array to tensor": lambda x: paddle.to_tensor(np.array(x.shape, dtype="int32")) * 2,
    "array returned": lambda x: np.asarray(np.array((x + 1).shape) * 2),
    "arange": lambda x: paddle.arange(last_row(x) + 1, dtype="float32") * 2,
}


@pytest.mark.parametrize("name", THROUGH)
def test_the_second_translation_serves_all_sizes(name):
    report, counts = run(THROUGH[name], matrices())
    assert counts[-1] == counts[1] and len(report.recompiles) == 1 and not report.breaks


def test_a_table_as_long_as_the_largest_position_is_native_for_all_grids():
    def rotary(x):
        positions = paddle.arange(x.shape[0] * x.shape[1]) % x.shape[1]
        table = paddle.arange(positions.max() + 1, dtype="float32") * 0.5
        return table[positions] + x.flatten()

    report, counts = run(rotary, matrices(), backend="native")
    assert counts[-1] == 2 and not report.breaks
    assert "arange" not in str(report.recompiles)


@pytest.mark.parametrize(
    "function",
    [lambda x: paddle.ones([int(last_row(x))]), lambda x: x[: last_row(x)] * 2],
    ids=["int", "slice"],
)
def test_a_number_with_no_formula_breaks_the_graph_once_it_keeps_changing(function):
    report, counts = run(function, matrices())
    assert counts[-1] == counts[4] and report.breaks
    report, counts = run(function, matrices(), full_graph=True)
    assert counts[-1] == len(counts)


def test_a_branch_on_an_array_follows_its_elements():
    def scaled(x):
        return x * 2 if (np.array(x.shape) % 2 == 0).any() else x * 3

    sizes = (2, 3), (4, 5), (3, 5), (6, 7), (7, 9), (5, 8), (9, 11)
    report, counts = run(scaled, [(paddle.rand(each),) for each in sizes])
    assert counts == [1, 2, 3, 3, 3, 4, 4] and not report.breaks


def test_an_array_of_ints_that_outgrow_int64_is_translated_again():
    def halved(x, n):
        return x * float((np.array([n, 1]) // 2).tolist()[0] % 7)

    _, counts = run(halved, [(paddle.ones([1]), n) for n in (3, 5, 9, 2**64 + 5, 11)])
    assert counts == [1, 2, 2, 3, 3]


def find(x, tokens):
    try:
        at = tokens.index(7, 1)
    except ValueError:
        at = -1
    return x * at + tokens.count(7) + (9 in tokens)


def test_searching_a_list_of_changing_length_needs_no_translation_for_each():
    rows = [[7, *range(10, 10 + n), *[7] * n] for n in range(1, 8)]
    report, counts = run(find, [(paddle.ones([2]), row) for row in rows])
    assert counts[-1] == 2 and not report.breaks


def test_a_search_sees_absent_items_other_types_and_the_calls_own_changes():
    def appending(x, tokens, alias):
        alias.append(9)
        y = find(x, tokens)
        alias.pop()
        return y

    rows = [[1, 7], [1, 2, 7], [7], [], [9, 7, 7, 9], [0, 7.0, True], [0, np.int64(7)], (3, 9, 7)]
    x = paddle.ones([2])
    run(find, [(x, row) for row in rows])
    run(appending, [(x, row, alias) for row in rows[:3] for alias in ([], row)])
