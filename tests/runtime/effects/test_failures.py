"""A graph that fails after a write, and state that changes behind a fragment."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle.amp.auto_cast import amp_state

import sotjit


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("view", [lambda x: x[:2], lambda x: x.detach(), lambda x: x[:, 1]])
def test_a_failed_graph_has_not_read_its_own_write_by_another_name(backend, view):
    table, log = paddle.ones([5, 2]), []

    @sotjit.symbolic_translate(backend=backend)
    def step(cache, window, ids):
        log.append(window.sum())
        cache[0] = 9.0
        return F.embedding(ids, table)

    with sotjit.record() as report:
        step(paddle.zeros([3, 2]), view(paddle.zeros([3, 2])), paddle.to_tensor([1]))
    assert len(report.graphs) == 1 and not report.breaks
    cache = paddle.zeros([3, 2])
    with pytest.raises(ValueError):
        step(cache, view(cache), paddle.to_tensor([99]))
    assert log == [0, 0] and cache[0].tolist() == [9, 9]


def test_disjoint_views_of_one_buffer_need_no_break():
    @sotjit.symbolic_translate(backend="eager", full_graph=True)
    def step(keys, values, ids):
        total = values.sum()
        keys[0] = 9.0
        return F.embedding(ids, values) + total

    with sotjit.record() as report:
        step(*paddle.zeros([2, 3, 2]).unbind(), paddle.to_tensor([1]))
        buffer = paddle.zeros([2, 3, 2])
        step(buffer[0], buffer[1], paddle.to_tensor([1]))
    assert len(report.graphs) == 1 and not report.breaks


def test_new_bases_are_seen():
    class One:
        def value(self):
            return 1

    class Two:
        def value(self):
            return 2

    class Middle(One):
        pass

    class Leaf(Middle):
        def value(self):
            return super().value() * 10

    @sotjit.symbolic_translate(backend="eager")
    def fn(x, item):
        return x + item.value() + 100 * isinstance(item, Two) + 1000 * issubclass(Leaf, One)

    assert [fn(paddle.zeros([]), Leaf()) for _ in range(4)] == [1010] * 4
    Middle.__bases__ = (Two,)
    assert fn(paddle.zeros([]), Leaf()) == 120
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_amp_state_shows_an_open_auto_cast():
    def fn(x):
        with paddle.amp.auto_cast(False, level="O2"):
            inside = amp_state()
            x = x + 1
        return x, inside, amp_state()

    x = paddle.ones([2])
    assert sotjit.symbolic_translate(fn, full_graph=True)(x)[1:] == fn(x)[1:]
