"""Functions with `functools.lru_cache`."""

import functools
import itertools

import paddle
import pytest
from support.tracing import jit

import sotjit
from sotjit.cpython._objects import MISSING
from sotjit.cpython.lru_caches import cached_result

CALLS = [
    *(((x,), {}) for x in (1, 1.0, True, "a", (1,), None)),
    *[((), {}), ((1, 2), {}), ((1.0, 2), {}), ((1,), {"b": 2}), ((1,), {"b": 2.0})],
    *[((), {"a": 1, "b": 2}), ((), {"b": 2, "a": 1})],
]


@pytest.mark.parametrize("maxsize", [None, 0, 1, 8])
@pytest.mark.parametrize("typed", [False, True])
def test_looking_into_a_cache_foretells_the_call_and_counts_nothing(maxsize, typed):
    for first, (args, kwargs) in itertools.product(CALLS, CALLS):
        cached = functools.lru_cache(maxsize, typed)(lambda *args, **kwargs: [])
        stored = cached(*first[0], **first[1])
        found = cached_result(cached, tuple(kwargs), *args, *kwargs.values())
        assert cached.cache_info()[:2] == (0, 1)
        assert found is (stored if cached(*args, **kwargs) is stored else MISSING)


def history(decorate, keys, **options):
    """All that can be seen of a cache, after each call with a row of keys."""
    computed, seen = [], []

    @functools.lru_cache(**options)
    def table(key, scale=1):
        computed.append(key)
        if key < 0:
            raise KeyError(key)
        return paddle.full([2], key * scale + len(computed), "float32")

    @decorate
    def use(x, keys):
        for key in keys:
            try:
                x = x + table(key, scale=2)
            except KeyError:
                x = -x
        return x

    for row in keys:
        result = use(paddle.ones([2]), row).tolist() if row else table.cache_clear()
        seen.append((result, table.cache_info(), computed.copy()))
    return seen


@pytest.mark.parametrize(
    "keys, options",
    [
        ([(1, 2, 1), (1, 2, 1)], {"maxsize": None}),
        ([(1, 2), (2, 1), (3, 1), (2, 1), (1, 2)], {"maxsize": 2}),
        ([(1,), (1.0,), (1,), (1.0,)], {"typed": True}),
        ([(1,), (1.0,)], {"typed": False}),
        ([(1,), (1,), (), (1,), (1,)], {}),
        ([(1, -1)] * 7 + [(1, 1)], {}),
    ],
    ids="hits eviction typed untyped cleared raising".split(),
)
def test_counts_and_entries_are_eagers_and_hits_need_no_break(keys, options):
    reports = []

    def decorate(function):
        def call(*args):
            with sotjit.record() as report:
                reports.append(report)
                return fast(*args)

        fast = jit(function)
        return call

    sotjit.reset()
    assert history(decorate, keys, **options) == history(lambda f: f, keys, **options)
    assert "lru_cache has no result" in reports[0].breaks[0].reason
    assert not reports[-1].breaks and not any(report.fallbacks for report in reports)


class Model(paddle.nn.Layer):
    @functools.cache  # noqa: B019
    def mask(self, shape, dtype):
        return [paddle.ones(shape, dtype).tril()]

    def forward(self, x):
        held = self.mask((len(x), len(x)), x.dtype)
        return x * held[0], held


def test_a_cached_method_gives_the_same_object_for_each_size_in_one_graph():
    model = Model()
    inputs = [paddle.rand([n, n]) for n in range(2, 8)]
    expected, fast = [model(x) for x in inputs], jit(model)
    with sotjit.record() as report:
        for x, (product, held) in zip(inputs, expected):
            actual = fast(x)
            assert actual[0].equal_all(product) and actual[1] is held
    assert (len(report.graphs), len(report.breaks)) == (3, 0)


def test_repeated_calls_each_count_their_hit():
    scale = functools.cache(lambda name: len(name))

    def block(x):
        return (x * scale("ab") + 1).abs() - x

    fast = sotjit.symbolic_translate(
        lambda x: [x := block(x) for _ in range(6)][-1], backend="eager", full_graph=True
    )
    assert [fast(paddle.ones([1])).item() for _ in range(3)] == [7] * 3
    assert scale.cache_info()[:2] == (17, 1)


def test_an_argument_with_its_own_hash_is_left_to_cpython():
    class Key:
        def __hash__(self):
            hashed.append(self)
            return 0

    hashed, key, cached = [], Key(), functools.cache(lambda key: 2)
    cached(key)
    report = sotjit.explain(jit(lambda x: x * cached(key)), paddle.ones([1]))
    assert (len(hashed), len(report.breaks), report.result.item()) == (2, 1, 2)


@pytest.mark.parametrize("key_of", [id, lambda points: (id(points), 0, "all")])
def test_a_dict_that_is_keyed_by_id_serves_every_object_with_one_translation(key_of):
    objects = [[] for _ in range(40)]
    cache = {key_of(each): paddle.full([2], k) for k, each in enumerate(objects[:5])}

    @jit
    def scaled(points, x):
        if key_of(points) not in cache:
            cache[key_of(points)] = -x
        return cache[key_of(points)] * x

    sotjit.reset()
    x = paddle.ones([2])
    assert [scaled(each, x).tolist() for each in objects[:5]] == [[k, k] for k in range(5)]
    assert (sotjit.stats().translations, sotjit.stats().breaks) == (1, 0)
    for each in objects[5:]:
        assert scaled(each, x).tolist() == cache[key_of(each)].tolist() == [-1, -1]
    assert sotjit.stats().translations < 10


def sized_history(decorate, make, sizes=(2, 4, 6, 8, 4, 10, 2, 12)):
    """The results and the cache's counts after each call. `make` gives the two functions."""
    cached, use = make()
    use = decorate(use)
    return [(repr(use(paddle.arange(n))), cached.cache_info()) for n in sizes]


def compare_sized(make, **options):
    sotjit.reset()
    with sotjit.record() as report:
        assert sized_history(jit, make, **options) == sized_history(lambda f: f, make, **options)
    assert not report.fallbacks
    return report


@pytest.mark.parametrize("maxsize", [None, 0, 2])
def test_a_pure_function_of_sizes_is_inlined_and_its_cache_is_eagers(maxsize):
    def make():
        order = [1, 0]

        @functools.lru_cache(maxsize)
        def plan(shape, parts):
            if shape[0] % parts:
                raise ValueError(shape)
            return [shape[0] // parts, parts], order, {"scale": 0.5}, None

        def use(x):
            fixed = plan((6,), parts=3)[0]
            sizes, axes, options, _ = plan(tuple(x.shape), parts=2)
            y = x.reshape(sizes).transpose(axes) * options["scale"]
            return y * plan((6,), parts=3)[0][1] + fixed[0]

        return plan, use

    report = compare_sized(make)
    assert len(report.graphs) <= 3 and not report.breaks


def reads_a_changing_global():
    state = {"gain": 1}
    cached = functools.cache(lambda n: n * state["gain"])

    def use(x):
        state["gain"] += 1
        return x * cached(len(x))

    return cached, use


def meets_its_own_entry():
    state = {"gain": 1}
    cached = functools.cache(lambda n: n * state["gain"])

    def use(x):
        state["gain"] = 1
        y = x * cached(len(x))
        state["gain"] = 2
        return y + cached(len(x) if len(x) < 7 else len(x) + 100) + cached(max(len(x), 9))

    return cached, use


def meets_an_equal_key():
    cached = functools.cache(lambda n, k: n * k)
    return cached, lambda x: (x * cached(len(x), 1), cached(len(x), 1.0))


def changes_the_result():
    cached = functools.cache(lambda n: [n])

    def use(x):
        cached(len(x)).append(1)
        return x * len(cached(len(x)))

    return cached, use


def changes_an_entry_by_another_name():
    cached = functools.cache(lambda n: [n])
    held = cached(8)

    def use(x):
        held[0] += 1
        return x * cached(len(x))[0]

    return cached, use


def keeps_the_result():
    cached, kept = functools.cache(lambda n: [n]), []

    def use(x):
        kept.append(cached(len(x)))
        return x + 1, [each is kept[-1] for each in kept]

    return cached, use


def compares_identities():
    cached = functools.cache(lambda n: (n, [n]))
    return cached, lambda x: (x + 1, cached(len(x)) is cached(len(x)))


def has_an_effect():
    log = []
    cached = functools.cache(lambda n: log.append(n) or n)
    return cached, lambda x: (x * cached(len(x)), log.copy())


def reads_the_gradient_mode():
    cached = functools.cache(lambda n: n * paddle.is_grad_enabled())

    def use(x):
        with paddle.no_grad():
            return x + cached(len(x))

    return cached, use


def recurses():
    cached = functools.cache(lambda n: n if n < 2 else cached(n - 1) + cached(n - 2))
    return cached, lambda x: x * cached(len(x))


def raises():
    cached = functools.cache(lambda n: 12 // (n - 6))

    def use(x):
        try:
            return x * cached(len(x))
        except ZeroDivisionError:
            return -x

    return cached, use


@pytest.mark.parametrize(
    "make",
    [
        meets_its_own_entry,
        meets_an_equal_key,
        changes_the_result,
        keeps_the_result,
        compares_identities,
        has_an_effect,
        reads_the_gradient_mode,
        recurses,
        raises,
    ],
)
def test_a_call_is_left_to_the_cache_where_inlining_would_show(make):
    report = compare_sized(make)
    assert any("lru_cache has no result" in each.reason for each in report.breaks)


@pytest.mark.parametrize("make", [reads_a_changing_global, changes_an_entry_by_another_name])
def test_a_hit_that_differs_from_the_inlined_result_fails_a_guard(make):
    report = compare_sized(make)
    assert any("has cached only what it computes" in each.guard for each in report.recompiles)


def test_a_function_that_would_be_translated_for_each_size_is_looked_up():
    total = functools.cache(lambda n: sum([k for k in range(n) if k % 3]))
    expected = [total(n) for n in range(2, 14)]
    sotjit.reset()
    fast = jit(lambda x: x * total(len(x)))
    with sotjit.record() as report:
        assert [fast(paddle.ones([n]))[0].item() for n in range(2, 14)] == expected
    assert len(report.graphs) <= 5 and not report.breaks
