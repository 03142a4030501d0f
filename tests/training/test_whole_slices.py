"""A slice that covers its tensor is the same variable to autograd, and a leaf refuses writes."""

import paddle
import pytest

import sotjit


def leaf(*numbers):
    return paddle.to_tensor(numbers, "float32", stop_gradient=False)


def plain(value):
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return value.tolist() if isinstance(value, paddle.Tensor) else value


def follows(program):
    sotjit.reset()
    with sotjit.record() as report:
        found = program(sotjit.symbolic_translate)
    assert plain(found) == plain(program(lambda function: function))
    assert report.graphs
    return {each.reason for each in report.breaks if "whole tensor" in each.reason}


def differentiated(a, b):
    part = a[:2]
    return paddle.grad((a * a).sum() + (part * b[:2]).sum(), part)


def written(a, b):
    h = a * 2
    h[:2].add_(b[:2] * 3)
    (h.sum() + b.sum()).backward()


def read_after_a_write(a, b):
    part = (h := a * 2)[:2]
    h.add_(b * 3)
    (part.sum() + b.sum()).backward()


def frozen(a, b):
    part = (h := a * 2)[:2]
    part.stop_gradient = True
    (h.sum() + (part * b[:2]).sum()).backward()
    return a.grad


def thawed(a, b):
    part = (h := a.detach() * 2)[:2]
    part.stop_gradient = False
    return paddle.grad((h * b).sum() + part.sum(), part)


def cut_without_gradients(a, b):
    with paddle.no_grad():
        part = a[:2]
    (part * b[:2]).sum().backward()


def asked_for_its_gradient(a, b):
    ((part := a[:2]) * b[:2]).sum().backward()
    return part.grad


def cleared(a, b):
    ((part := a[:][:2]) * b[:2]).sum().backward()
    part.clear_gradient()


def frozen_behind_two_slices(a, b):
    part = (h := a * 2)[:2][:]
    h.stop_gradient = True
    ((part * b[:2]).sum() + a.sum()).backward()


def asked_for_its_flag(a, b):
    part = (h := a.detach() * 2)[:2]
    h.add_(b)
    return b * (1 if part.stop_gradient else 2)


@pytest.mark.parametrize(
    "fn",
    [
        differentiated,
        written,
        read_after_a_write,
        frozen,
        thawed,
        cut_without_gradients,
        asked_for_its_gradient,
        cleared,
        frozen_behind_two_slices,
        asked_for_its_flag,
    ],
)
@pytest.mark.parametrize("lengths", [(2, 2), (4, 3, 2, 5)])
def test_a_slice_that_the_function_takes(fn, lengths):
    def program(jit):
        compiled, seen = jit(fn), []
        for length in lengths:
            a, b = leaf(*range(1, length + 1)), leaf(*range(length))
            seen += compiled(a, b), a.grad, b.grad
        return seen

    assert follows(program)


def test_an_ordinary_use_needs_no_break():
    def program(jit):
        table = leaf(1, 2, 3, 4)
        step = jit(lambda x: (table[: len(x)] * x).sum().backward())
        for length in (2, 3, 4, 2):
            step(paddle.ones([length]))
        return table.grad

    assert not follows(program)


@pytest.mark.parametrize("first", [0, 1])
def test_both_names_are_passed(first):
    def program(jit):
        slope, x = jit(lambda x, y: paddle.grad((x * 2 * y).sum(), x)), leaf(1, 2)
        return [slope(x, y) for y in [leaf(3, 4), x[:], leaf(5, 6)][first:]]

    assert follows(program)


def test_a_step_gets_a_slice_of_its_parameter():
    def program(jit):
        table = paddle.create_parameter([4], "float32")
        table.set_value(paddle.ones([4]))
        optimizer, seen = paddle.optimizer.SGD(0.5, [table]), []

        @jit
        def step(part):
            part.sum().backward()
            optimizer.step()
            optimizer.clear_grad()

        for length in (4, 4, 4, 3, 4, 4):
            step(table[:length])
            seen.append(table.clone())
        return seen

    assert follows(program)


def test_a_refused_write_to_a_leaf_is_made_once():
    def program(jit):
        grow, x, seen = jit(lambda x, step: x.add_(step * 2)), leaf(1, 2), []
        grow(x * 1, paddle.ones([2]))
        for _ in range(3):
            with pytest.raises(ValueError, match="Leaf"):
                grow(x, paddle.ones([2]))
            seen.append(x.clone())
        return seen

    follows(program)
