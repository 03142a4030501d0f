"""Objects and tensors are freed when eager frees them, as far as the program can tell."""

import collections
import sys
import types
import weakref

import paddle
import pytest
from paddle import nn

import sotjit
from sotjit.directives import graph_breaks

jit = sotjit.symbolic_translate(backend="eager")
freed = []


class Plain:
    pass


class Buffer:
    def __del__(self):
        freed.append(1)


def with_finalize():
    weakref.finalize(made := Plain(), freed.append, 1)
    return made


def watched_tensor():
    weakref.finalize(made := paddle.ones([1]), freed.append, 1)
    return made


def started_generator():
    def generator():
        try:
            yield
        finally:
            freed.append(1)

    next(made := generator())
    return made


def nested():
    return {"k": [(1, types.SimpleNamespace(buffer=Buffer()))]}


class Slotted:
    __slots__ = ("item",)


def holding(owner, item):
    owner.item = item
    return owner


def assign(owner):
    owner.item = None


def delete(owner):
    del owner.item


def replace_first(items):
    items[0] = 1


def delete_slice(items):
    del items[:1]


def pop_and_delete(items):
    item = items.pop()
    before = len(freed)
    del item
    assert before == 0


def rebind_cell(cell):
    cell.cell_contents = None


MAKERS = [Buffer, with_finalize, watched_tensor, started_generator, nested]
DROPS = {
    "clear": (lambda x: [x], list.clear),
    "pop": (lambda x: [x], list.pop),
    "pop and del": (lambda x: [x], pop_and_delete),
    "item": (lambda x: [x], replace_first),
    "slice": (lambda x: [x, 2], delete_slice),
    "eviction": (lambda x: collections.deque([x], 1), lambda items: items.append(1)),
    "eviction left": (lambda x: collections.deque([x], 1), lambda items: items.appendleft(1)),
    "dict.clear": (lambda x: {"k": x}, dict.clear),
    "dict.update": (lambda x: {"k": x}, lambda items: items.update(k=1)),
    "attribute": (lambda x: holding(Plain(), x), assign),
    "del attribute": (lambda x: holding(Plain(), x), delete),
    "slot": (lambda x: holding(Slotted(), x), assign),
    "cell": (types.CellType, rebind_cell),
    "class": (lambda x: type("Owner", (), {"item": x}), assign),
    "layer": (lambda x: holding(nn.Layer(), [x]), assign),
}


@pytest.mark.parametrize("name", DROPS)
def test_a_finalizer_runs_at_the_mutation_that_drops_its_object(name):
    hold, drop = DROPS[name]

    @jit
    def fn(x, holder):
        x = x + len(freed)
        drop(holder)
        return x + 10 * len(freed)

    for make in (Plain, *MAKERS):  # The first translation has met no finalizer.
        freed.clear()
        holder = hold(make())  # An assertion would keep its parts.
        assert fn(paddle.zeros([]), holder) == (0 if make is Plain else 10), make
    assert sotjit.stats().graphs >= 3 and not sotjit.stats().fallbacks


def deletes(x, item):
    before = len(freed)
    del item
    return x + before + 10 * len(freed)


def rebinds(x, item):
    x, item = x + len(freed), None
    return x + 10 * len(freed) + (item is not None)


@pytest.mark.parametrize("fn", [deletes, rebinds])
def test_a_temporary_argument_goes_when_the_function_drops_it(fn):
    fn = jit(fn)
    for make in (Plain, *MAKERS):
        expected = 0 if make is Plain else 10
        freed.clear()
        positional = fn(paddle.zeros([]), make())
        freed.clear()
        named = fn(paddle.zeros([]), item=make())
        assert positional == named == expected, make
    assert sotjit.stats().graphs >= 3 and not sotjit.stats().fallbacks


def test_an_argument_that_the_caller_keeps_needs_no_break():
    kept, fn = Buffer(), jit(deletes)
    freed.clear()
    with sotjit.record() as report:
        result = fn(paddle.zeros([]), kept)
    assert result == 0 and len(report.graphs) == 1 and not report.breaks


def test_a_local_goes_when_its_frame_returns():
    def use(x):
        buffer = Buffer()  # noqa: F841
        return x + len(freed)

    def fn(x):
        x = use(x)
        Buffer()
        return x + 10 * len(freed)

    freed.clear()
    assert jit(fn)(paddle.zeros([])) == 20
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_a_weak_reference_dies_with_its_variable():
    def fn(x):
        item = Plain()
        reference = weakref.ref(item)
        sotjit.psdb.breakgraph()
        del item
        return x + (reference() is None)

    assert jit(fn)(paddle.zeros([])) == 1
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_a_file_is_flushed_when_it_is_dropped(tmp_path):
    @sotjit.symbolic_translate(backend="eager", full_graph=True)
    def fn(x, files):
        files.clear()
        return x + 1

    files = [open(tmp_path / "log", "w")]
    files[0].write("text")
    with pytest.warns(ResourceWarning):
        fn(paddle.zeros([]), files)
    assert (tmp_path / "log").read_text() == "text"


LAYERS = 8


def grow(old, key):
    return paddle.concat([old, key])


def in_a_list(cache, key):
    for k in range(LAYERS):
        cache.items[k] = grow(cache.items[k], key)


def in_a_dict(cache, key):
    for k in range(LAYERS):
        cache.table[k] = (grow(cache.table[k][0], key),)


def in_attributes(cache, key):
    for layer in cache.layers:
        layer.keys = grow(layer.keys, key)


def in_a_tuple(cache, key):
    for k in range(LAYERS):
        cache.row = (*cache.row[:k], grow(cache.row[k], key), *cache.row[k + 1 :])


CACHES = {
    in_a_list: lambda tensors: {"items": tensors},
    in_a_dict: lambda tensors: {"table": dict(enumerate(zip(tensors)))},
    in_attributes: lambda tensors: {"layers": [types.SimpleNamespace(keys=x) for x in tensors]},
    in_a_tuple: lambda tensors: {"row": tuple(tensors)},
}


def new_cache(decode, length):
    tensors = [paddle.ones([length]) for _ in range(LAYERS)]
    return types.SimpleNamespace(**CACHES[decode](tensors)), [*map(weakref.ref, tensors)]


@pytest.mark.parametrize("decode", CACHES)
def test_a_large_cache_is_not_held_twice(decode, meanwhile, monkeypatch):
    monkeypatch.setattr(graph_breaks, "MAX_HELD_BYTES", 2**12)
    fn, key = sotjit.symbolic_translate(decode, backend="eager", dynamic=True), paddle.ones([1])
    with sotjit.record() as report:
        fn(new_cache(decode, 8)[0], key)
    assert len(report.graphs) == 1 and not report.breaks

    (cache, old), alive = new_cache(decode, 2**10), [LAYERS]
    meanwhile += [lambda: alive.append(sum(each() is not None for each in old))] * LAYERS
    fn(cache, key)
    assert max(a - b for a, b in zip(alive, [*alive[1:], 0])) <= LAYERS // 4


def test_a_large_argument_goes_when_the_function_drops_it(meanwhile, monkeypatch):
    monkeypatch.setattr(graph_breaks, "MAX_HELD_BYTES", 2**12)
    watched, alive = [], []

    def make():
        watched.append(weakref.ref(made := paddle.ones([2**12])))
        return made

    @jit
    def fn(x):
        total = x.sum()
        del x
        return paddle.ones([2**12]) * total

    meanwhile += [lambda: alive.append(watched[0]() is not None)] * 2
    result = fn(make())
    assert result[0] == 2**12 and alive == [True, False]
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_a_callee_finds_plain_data_in_its_callers_frame():
    query = sotjit.disable(lambda name: sys._getframe(1).f_locals[name])

    @jit
    def fn(x):
        wanted = [1, {"k": 2}]  # noqa: F841
        return x + 1, query("wanted")

    assert fn(paddle.zeros([]))[1] == [1, {"k": 2}]
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


@pytest.mark.parametrize("depth", [0, 2])
def test_a_finalizer_inside_a_dropped_layer_runs(depth):
    @jit
    def fn(x, models):
        models.clear()
        return x + len(freed)

    models = [nn.Layer()]
    models[0].log = Buffer()
    for _ in range(depth):
        models[0] = nn.Sequential(models[0])
    freed.clear()
    assert fn(paddle.zeros([]), models) == 1
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_the_variables_of_a_frame_go_in_order():
    def named(name):
        weakref.finalize(made := Plain(), freed.append, name)
        return made

    def passed(x, first, second):
        return x + 1

    def made(x):
        first, second = make("a"), make("b")  # noqa: F841
        return x + 1

    make = sotjit.disable(named)
    freed.clear()
    jit(passed)(paddle.zeros([]), named("a"), named("b"))
    jit(made)(paddle.zeros([]))
    assert freed == ["a", "b", "a", "b"]
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks
