"""The kernels for small matrices agree with NumPy, for each vector width and layout."""

import numpy as np
import paddle
import pytest
from paddle import linalg
from support.kernel_harness import MACHINES
from support.native_comparison import check, floats, native

from sotjit.backends.native.kernels import linalg as kernels
from sotjit.backends.native.kernels import tasks
from sotjit.prims.lowerings.linalg import Triangle

NAMES = "float32", "float64", "threads", "NEON tiles", "symbolic", "traced large"


@pytest.fixture(params=NAMES)
def machine(request, monkeypatch):
    monkeypatch.setattr(tasks, "_CYCLES_PER_THREAD", 1)
    return MACHINES[request.param]


def definite(*shape, dtype="float32"):
    x = floats(*shape, shape[-1], dtype=dtype)
    return x @ x.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1], dtype=dtype)


def by_columns(x):
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)


@pytest.mark.parametrize("order, sides", [(1, 1), (4, 2), (16, 16), (17, 70), (83, 3)])
@pytest.mark.parametrize("layout", [np.asarray, by_columns])
def test_factorisations_and_solutions(order, sides, layout, machine):
    def result(kernel, *operands, like, **keywords):
        out = layout(np.full(like.shape, np.nan, machine.dtype))
        machine.run(kernel, *map(layout, operands), out, **keywords)
        np.testing.assert_allclose(out, like, *[1e-4 if out.itemsize == 4 else 1e-11] * 2)

    a, b = definite(5, order, dtype=machine.dtype), floats(5, order, sides, dtype=machine.dtype)
    for upper, half in ((True, np.triu(a)), (False, np.tril(a))):
        factor = np.linalg.cholesky(a, upper=upper)
        result(kernels.cholesky, half, like=factor, attrs=Triangle(upper))
        result(kernels.substitute, a, b, like=np.linalg.solve(half, b), attrs=Triangle(upper))
    shuffled = a[:, ::-1].copy()
    result(kernels.solve, shuffled, b, like=np.linalg.solve(shuffled, b))
    result(kernels.determinant, shuffled, like=np.linalg.det(shuffled)[:, None, None])


@pytest.mark.parametrize(
    "function, order, eager_ops",
    [(linalg.inv, 96, 0), (linalg.inv, 129, 1), (lambda x: linalg.solve(x, x[0] * 2), 129, 0)],
)
def test_large_matrices_are_left_to_paddle(function, order, eager_ops):
    check(lambda x: function(x * 2) + 1, definite(order), grad=False, eager_ops=eager_ops)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv, lambda x: linalg.solve(x, x)])
def test_one_singular_matrix_in_a_batch_gives_eagers_error(function):
    compiled, x = native(function), paddle.to_tensor(definite(3, 2))
    compiled(x)
    x[1] = paddle.to_tensor([[1.0, 2.0], [2.0, 4.0]])
    with pytest.raises(ValueError) as expected:
        function(x)
    with pytest.raises(ValueError) as got:
        compiled(x)
    assert str(got.value) == str(expected.value)


def test_a_tiny_determinant_zeroes_the_gradient_of_the_batch_as_in_eager():
    check(linalg.det, definite(2, 3) * np.float32([1, 1e-3])[:, None, None])
