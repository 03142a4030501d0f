"""`is_contiguous`, `view`, `data` and `cpu` of a tensor."""

import paddle
import pytest
from support.tracing import check, jit

import sotjit

VIEWS = {
    "itself": lambda y: y,
    "reshaped": lambda y: y.reshape([-1]).unsqueeze(0).detach(),
    "transposed": lambda y: y.transpose([1, 0]),
    "transposed twice": lambda y: y.T.T,
    "rows": lambda y: y[1:],
    "columns": lambda y: y[:, 1:],
    "one row turned": lambda y: y[:1].T,
    "a part": lambda y: y.split(2, axis=1)[1],
    "reshaped copy": lambda y: y.T.reshape([-1]),
    "made contiguous": lambda y: y.T.contiguous(),
    "computed": lambda y: y.T * 2,
    "cloned": lambda y: y.T.clone(),
    "cast": lambda y: y.T.cast("float64"),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_is_contiguous_of_a_result_is_eagers(view):
    check(lambda x: (y := view(x + 1), y.is_contiguous()), paddle.rand([3, 4]))


def test_is_contiguous_of_an_input_is_guarded():
    fast, x = jit(lambda x: x + x.is_contiguous()), paddle.zeros([2, 2])
    with sotjit.record() as report:
        assert [fast(each).sum().item() for each in (x, x.T, x, x.T)] == [4, 0, 4, 0]
    assert (len(report.graphs), len(report.breaks)) == (2, 0)


def test_is_contiguous_after_a_change_through_another_name_is_eagers():
    def in_place(x):
        y = x + 1
        alias = y.detach()
        y.transpose_([1, 0])
        return alias.is_contiguous()

    def compacted(x):
        y = (x + 1).T
        alias = y.detach()
        y.contiguous()
        return alias.is_contiguous()

    for function in (in_place, compacted):
        check(function, paddle.rand([2, 2]), breaks=1)


def test_is_contiguous_does_not_go_by_one_value_of_a_symbol():
    def head(x):
        return (x + 1)[:, :3].is_contiguous()

    fast, inputs = jit(head), [paddle.ones([2, n]) for n in (5, 4, 3, 2)]
    with sotjit.record() as report:
        assert list(map(fast, inputs)) == list(map(head, inputs)) == [False, False, True, True]
    assert report.breaks


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_data_shares_memory_and_has_no_history(backend):
    def update(weight):
        y = (weight * 2).cpu()
        weight.data.scale_(3.0)
        return y.data, y.data.stop_gradient, weight.cpu() is weight

    check(update, paddle.create_parameter([3], "float32"), backend=backend)


def test_assigning_to_data_is_left_to_paddle():
    def assign(x):
        x.data = x + 1
        return x * 2

    check(assign, paddle.ones([2]), graphs=2, breaks=1)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_view_fails_where_the_strides_make_eagers_fail(view):
    def flat(x):
        try:
            return view(x + 1).view([-1]) * 2
        except ValueError:
            return None

    expected = flat(x := paddle.rand([3, 4]))
    with sotjit.record() as report:
        found = sotjit.symbolic_translate(flat)(x)
    assert found is None if expected is None else found.equal_all(expected)
    assert bool(report.breaks) == (expected is None)


@pytest.mark.parametrize(
    "view, is_sure",
    [
        (lambda y: y[0].view([-1]), True),
        (lambda y: y[1:].view([-1]), True),
        (lambda y: y[:, -1].view([len(y), -1]), True),
        (lambda y: y[:, :2].view([len(y), -1]), True),
        (lambda y: y.split(2, -1)[0].view([*y.shape[:2], 2, -1]), True),
        (lambda y: y.transpose([1, 0, 2]).view(y.shape), False),
        (lambda y: y[:, :3].view([-1]), False),
        (lambda y: y[::2].view([-1, 4]), False),
    ],
)
def test_view_fails_at_the_sizes_at_which_eagers_does(view, is_sure):
    def attempt(x):
        try:
            return view(x + 1) * 2
        except ValueError:
            return x

    compiled = sotjit.symbolic_translate(attempt, dynamic=True)
    with sotjit.record() as report:
        for sizes in ((2, 2), (3, 3), (2, 5), (5, 4)):
            assert compiled(x := paddle.rand([*sizes, 4])).equal_all(attempt(x))
    assert bool(report.breaks) != is_sure
