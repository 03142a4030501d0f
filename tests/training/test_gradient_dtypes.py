"""A gradient has its tensor's dtype and precision, also if a compiled result has another."""

import numpy as np
import paddle
import pytest

import sotjit


def gradients(jit, result_dtype, is_leaf, create_graph):
    leaves = [
        paddle.to_tensor([1 / 3, 1 / 7], dtype, stop_gradient=False)
        for dtype in ("float32", "float64")
    ]
    x, y = leaves if is_leaf else [leaf * 1 for leaf in leaves]
    result = jit(lambda x, y: (x * x).astype(result_dtype) + (y * y * y).astype(result_dtype))(x, y)
    if create_graph:
        first = paddle.grad(result, leaves, create_graph=True)
        return [*first, *paddle.grad([each * each for each in first], leaves)]
    result.backward()
    return [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("result_dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("create_graph", [False, True])
def test_mixed_dtypes(backend, result_dtype, is_leaf, create_graph):
    sotjit.reset()
    case = result_dtype, is_leaf, create_graph
    found = gradients(sotjit.symbolic_translate(backend=backend, full_graph=True), *case)
    for gradient, expected in zip(found, gradients(lambda f: f, *case), strict=True):
        assert gradient.dtype == expected.dtype
        tolerance = 1e-12 if expected.dtype == paddle.float64 else 1e-5
        np.testing.assert_allclose(gradient.numpy(), expected.numpy(), rtol=tolerance)
