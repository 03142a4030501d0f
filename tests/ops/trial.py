"""Runs one drawn call in eager and compiled, and compares all that can be seen of it."""

import numpy as np
import paddle
from ops.drawing import Draw, Operand
from ops.samples import SAMPLES

import sotjit
from sotjit.graph.ir import leaves, map_leaves


def tensors_in(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, paddle.Tensor)]


def describing(function, *args):
    """With what the traced code sees of the results."""
    results = function(*args)
    return results, [(y.dtype, y.stop_gradient, y.shape) for y in tensors_in(results)]


def observe(version, function, args, grad_enabled):
    """What the call and a backward pass give or raise, by name."""
    args = map_leaves(lambda leaf: leaf.make() if isinstance(leaf, Operand) else leaf, args)
    inputs, seen = tensors_in(args), {}
    paddle.seed(1)
    try:
        with paddle.set_grad_enabled(grad_enabled):
            results, seen["as traced"] = version(function, *args)
    except sotjit.InternalError:
        raise
    except Exception as error:
        return {"error": type(error)}
    outputs = tensors_in(results)
    seen["others"] = map_leaves(lambda x: None if isinstance(x, paddle.Tensor) else x, results)
    seen["flags"] = [(y.dtype, y.stop_gradient, y.is_leaf, y.shape) for y in outputs]
    if not all(x.size for x in inputs + outputs):  # Paddle then often gives arbitrary values.
        return seen
    seen["aliases"] = [[y is x or y._is_shared_buffer_with(x) for x in inputs] for y in outputs]
    seen["next draw"] = paddle.rand([1]).item()
    seen |= {f"result {k}": y.numpy() for k, y in enumerate(outputs)}
    seen |= {f"input {k}": x.numpy() for k, x in enumerate(inputs)}
    tracked = [y for y in outputs if not y.stop_gradient and y.dtype.name in ("FLOAT32", "FLOAT64")]
    if tracked:
        weights = np.random.default_rng(0).standard_normal
        try:
            sum(
                (y * paddle.to_tensor(weights(y.shape), y.dtype)).sum().astype("float64")
                for y in tracked
            ).backward()
        except Exception:
            return seen | {"backward fails": True}
        seen |= {
            f"gradient {k}": x.grad.numpy() for k, x in enumerate(inputs) if x.grad is not None
        }
    return seen


def assert_same(got, expected):
    assert got.keys() == expected.keys(), f"{list(got)} for {list(expected)}"
    for key, wanted in expected.items():
        if not isinstance(wanted, np.ndarray):
            assert got[key] == wanted, f"{key}: {got[key]} for {wanted}"
            continue
        assert (got[key].shape, got[key].dtype) == (wanted.shape, wanted.dtype), key
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got[key], wanted, key)
            continue
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got[key], wanted, 1e-4, 2e-5 * scale, err_msg=key)


def calls(name, seed):
    """The variants of a seed, which share one function so that they share its translations."""
    function = SAMPLES[name](Draw(seed))[0]
    for draw in (Draw(seed, variant) for variant in range(3)):
        yield function, SAMPLES[name](draw)[1:], draw.grad_enabled


def trial(name, seed, backend):
    """Gives the report of the compiled runs."""
    sotjit.reset()
    compiled = sotjit.symbolic_translate(
        describing, backend=backend, dynamic=Draw(seed).dynamic or None
    )
    with sotjit.record() as report:
        for call in calls(name, seed):
            expected = observe(describing, *call)
            try:
                assert_same(observe(compiled, *call), expected)
            except Exception as error:
                error.add_note(f"{name}, seed {seed}: {map_leaves(brief, call[1])}, grad {call[2]}")
                raise
    return report


def brief(leaf):
    if not isinstance(leaf, Operand):
        return leaf
    return f"{leaf.data.dtype}{leaf.shape}{' grad' * leaf.grad} {leaf.layout}"
