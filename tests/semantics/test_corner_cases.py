"""Places where a simplification in the tracer would silently give another answer than eager."""

import collections
import itertools
import re
import weakref

import numpy as np
import paddle
import pytest
from support.case_values import Box, attempt, ramp, vec
from support.tracing import jit

import sotjit
from sotjit.diagnostics.comparison import Comparison

CASES = {}


def calls(*make_arguments):
    """Register a function with the arguments of its successive calls."""

    def register(fn):
        CASES[fn.__name__] = fn, make_arguments or [lambda: ()]
        return fn

    return register


def numbers(*values):
    return calls(*(lambda value=value: (value,) for value in values))


def tensors(*values, dtype="float32"):
    return calls(*(lambda value=value: (paddle.to_tensor(value, dtype),) for value in values))


@tensors(1, -1)
def fill_value_is_data(value):
    return 1 if paddle.full_like(vec(), value).sum() > 0 else -1


@tensors(3, 5, dtype="int64")
def constant_written_in_place(count):
    total = paddle.zeros([], "int64")
    total.add_(count)
    return paddle.arange(total).shape[0]


@calls(*(lambda n=n: (ramp(n, n + 1),) for n in (2, 3, 4)))
def sizes_through_numpy(x):
    rows, columns = paddle.shape(x).numpy()
    return rows, rows + columns, rows // 2, rows / columns, x.reshape([rows * columns])


@numbers(0, 1, 5, 100_000, 2**24 + 1)
def constants_keep_their_dtype(n):
    small = paddle.to_tensor(n, "int32")
    casts = [paddle.full([1], n, dtype).astype("int64").item() for dtype in ("bool", "float32")]
    return casts, (small * small).item()


@calls()
def generators_see_what_they_fill():
    unique, positions = [], {}
    unique.extend(v for v in [1, 1, 2] if v not in unique)
    positions.update((key, len(positions)) for key in "ab")
    return unique, positions


@calls(lambda: ({1: 2},))
def equal_keys_of_other_types(table):
    table[True] = table[1.0] + 1
    return [(type(key), value) for key, value in table.items()]


def box_and_reference():
    box = Box(item=Box())
    return box, weakref.ref(box.item)


@calls(box_and_reference)
def dropping_the_last_reference(box, reference):
    box.item = None
    return reference() is None


@calls()
def map_goes_on_after_an_error():
    results = map(lambda v: 6 // v, [0, 2])
    return attempt(ZeroDivisionError, next, results, message=False), next(results, "end")


@calls()
def polyfills_reject_bad_input():
    negative = lambda: list(itertools.islice([1], -1))
    return attempt(ValueError, negative), attempt(ValueError, itertools.combinations, [1], -1)


@calls()
def odd_arguments():
    return hasattr(Box, "{0}"), attempt(re.error, re.compile, "(")


@calls()
def numpy_writes_to_a_positional_output():
    array = np.ones(2)
    before = paddle.to_tensor(array)
    np.cumsum(array.copy(), 0, None, array)
    return before, array


@numbers(1, 2, 2**40)
def number_too_large_for_its_tensor(n):
    return vec(dtype="int32") + n


@calls()
def order_of_a_set():
    return list({1, 2}.union([40, 8, 16, 32]))


@calls()
def sentinel_as_the_last_item():
    seen = 0
    for _ in (0, object()):
        sotjit.psdb.breakgraph()
        seen += 1
    return seen


@calls(lambda: ({"a": 1, "b": 2},))
def dict_shrinks_across_a_break(table):
    try:
        for key in table:
            del table[key]
            sotjit.psdb.breakgraph()
    except RuntimeError as error:
        return str(error), table


@calls(lambda: ([5, 4, 3],))
def zipped_list_shrinks_across_a_break(items):
    seen = []
    for pair in zip(range(3), items):
        sotjit.psdb.breakgraph()
        seen.append(pair)
        del items[:1]
    return seen


@pytest.mark.parametrize("name", CASES)
def test_a_corner_case_equals_eager(name):
    fn, make_arguments = CASES[name]
    sotjit.reset()
    compiled = jit(lambda x, *args: (x + 1, fn(*args)))
    for make in make_arguments:
        expected = fn(*make())
        assert Comparison().difference(compiled(vec(), *make())[1], expected, name) is None
    assert sotjit.stats().graphs >= 1 and sotjit.stats().fallbacks == 0


def test_a_map_that_has_not_started_is_still_one_after_a_break():
    def run(x):
        numbers = map(float, [1, 2])
        return (x * 2).sum().item(), type(numbers), numbers.__next__()

    with sotjit.record() as report:
        assert jit(run)(paddle.ones([2])) == (4.0, map, 1.0)
    assert len(report.graphs) == 1 and "a map object that outlives" in str(report)


def test_a_field_that_is_new_on_each_read_is_not_taken_for_another_threads_change():
    def run(x, tasks):
        return tasks.pop().__name__, x * 2

    tasks, compiled = [[].append, [].extend], jit(run)
    with sotjit.record() as report:
        assert [compiled(vec(), tasks)[0] for _ in range(2)] == ["extend", "append"]
    assert not tasks and report.graphs and not report.breaks


def test_an_ordered_dict_whose_length_and_items_disagree_is_left_to_python():
    def run(x, table):
        return x * 2, [*table]

    table = collections.OrderedDict(a=1)
    dict.__setitem__(table, "b", 2)
    with sotjit.record() as report:
        assert jit(run)(vec(), table)[1] == ["a"]
    assert len(report.graphs) == 1 and "length and items disagree" in str(report)
