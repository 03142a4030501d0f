"""Runs a function eagerly and natively, and compares results and gradients."""

import numpy as np
import paddle

import sotjit

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -7.0, 30.0], "float32")


def floats(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def integers(high, *shape, low=0, dtype="int64"):
    return np.asarray(np.random.default_rng(shape).integers(low, high, shape), dtype)


def native(function, **options):
    return sotjit.symbolic_translate(function, backend="native", full_graph=True, **options)


def tensors(arrays, grad):
    return [paddle.to_tensor(a, stop_gradient=not (grad and a.dtype.kind == "f")) for a in arrays]


def outcome(function, arrays, grad, parameters=()):
    """The results, the inputs afterwards, and the gradients of a weighted sum of the results."""
    paddle.seed(3)
    inputs = tensors(arrays, grad)
    results = function(*inputs)
    results = list(results) if isinstance(results, list | tuple) else [results]
    seen = [t.numpy() for t in results + inputs] + [np.array([t.stop_gradient for t in results])]
    terms = [
        (result * paddle.to_tensor(floats(*result.shape, seed=9 + k)).astype(result.dtype)).sum()
        for k, result in enumerate(results)
        if not result.stop_gradient and result.is_floating_point()
    ]
    if terms:
        sum(term.astype("float64") for term in terms).backward()
        seen += [None if t.grad is None else t.grad.numpy() for t in [*inputs, *parameters]]
        for parameter in parameters:
            parameter.clear_gradient(set_to_zero=False)
    return seen


def assert_close(got, expected, tolerance=2e-5):
    assert len(got) == len(expected)
    for number, (a, b) in enumerate(zip(got, expected)):
        if a is None or b is None:
            assert a is b, f"item {number}"
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"item {number}"
        if a.dtype.kind != "f":
            np.testing.assert_array_equal(a, b, f"item {number}")
            continue
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, tolerance, tolerance * scale, err_msg=f"item {number}")


def check(function, *arrays, grad=True, eager_ops=0, tolerance=2e-5, parameters=(), **options):
    """`eager_ops` is how many nodes must be left as eager calls, or None for any number."""
    sotjit.reset()
    compiled = native(function, **options)
    expected = outcome(function, arrays, grad, parameters)
    assert_close(outcome(compiled, arrays, grad, parameters), expected, tolerance)
    if eager_ops is not None:
        assert sotjit.stats().eager_ops == eager_ops
        assert sotjit.stats().native_ops > 0
