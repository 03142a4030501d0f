"""Runs one drawn call in eager and compiled, and compares all that can be seen of it."""

import numpy as np
import paddle
from ops.drawing import Draw, Operand
from ops.samples import SAMPLES

import sotjit
from sotjit.graph.ir import leaves, map_leaves
from sotjit.graph.ops import OPS
from sotjit.graph.schema import Splits


def tensors_in(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, paddle.Tensor)]


def describing(function, copies, *args):
    """With what the traced code sees of the results. A view is native only if it is copied."""
    results = function(*args)
    if copies:
        results = [y.clone() for y in tensors_in(results)] or results
    return results, [(y.dtype, y.stop_gradient, y.shape) for y in tensors_in(results)]


def observe(version, function, args, grad_enabled, change=None):
    """What the call and a backward pass give or raise, by name. `change` comes between the two."""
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
    floats = [paddle.as_real(y) if y.is_complex() else y for y in outputs]
    tracked = [y for y in floats if not y.stop_gradient and y.dtype.name in ("FLOAT32", "FLOAT64")]
    if tracked:
        weights = np.random.default_rng(0).standard_normal
        terms = [(y * paddle.to_tensor(weights(y.shape), y.dtype)).sum() for y in tracked]
        loss = sum(term.astype("float64") for term in terms)
        if change:
            change(inputs + outputs)
        try:
            loss.backward()
        except Exception as error:
            return seen | {"refused" if "inplace" in str(error) else "backward fails": True}
        seen |= {
            f"gradient {k}": x.grad.numpy() for k, x in enumerate(inputs) if x.grad is not None
        }
    return seen


def assert_same(got, expected, by_element):
    """Other ops than those `by_element` may add up in another order."""
    if "backward fails" in expected:  # Some of Paddle's kernels fail on valid operands.
        got, expected = (
            {
                k: v
                for k, v in x.items()
                if "gradient" not in k and k not in ("backward fails", "refused")
            }
            for x in (got, expected)
        )
    inputs = [data for key, data in expected.items() if key.startswith("input")]
    assert got.keys() == expected.keys(), (
        f"only one has {got.keys() ^ expected.keys()}, and eager has {list(expected)[-1]}"
    )
    for key, wanted in expected.items():
        if not isinstance(wanted, np.ndarray):
            assert got[key] == wanted, f"{key}: {got[key]} for {wanted}"
            continue
        assert (got[key].shape, got[key].dtype) == (wanted.shape, wanted.dtype), key
        if wanted.dtype.kind not in "fc":
            np.testing.assert_array_equal(got[key], wanted, key)
            continue
        terms = [
            np.abs(x[np.isfinite(x)]).max(initial=1) for x in (wanted, *inputs) if x.dtype != bool
        ]
        found = got[key]
        if not by_element and any(
            np.isinf(x).any() for x in (*inputs, wanted)
        ):  # The order decides between NaN and infinity.
            found, wanted = (np.where(np.isfinite(x), x, np.nan) for x in (found, wanted))
        slack = 1e-5 if by_element and "result" in key else 2e-5 * max(terms)
        np.testing.assert_allclose(found, wanted, 1e-4, slack, err_msg=key)


def overwriting(position):
    """Marks one tensor as changed in place. Of a strided one, only some ops keep a copy."""

    def change(tensors):
        if (tensor := tensors[position % len(tensors)]).is_contiguous():
            tensor._bump_inplace_version()

    return change


def calls(name, seed):
    """The variants of a seed, which share one function so that they share its translations."""
    function = SAMPLES[name](Draw(seed))[0]
    for draw in (Draw(seed, variant) for variant in range(3)):
        change = overwriting(seed) if draw.variant == 2 else None
        yield function, (draw.copies, *SAMPLES[name](draw)[1:]), draw.grad_enabled, change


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
                assert_same(
                    observe(compiled, *call), expected, OPS[name].splits is Splits.POINTWISE
                )
            except Exception as error:
                error.add_note(f"{name}, seed {seed}: {map_leaves(brief, call[1])}, grad {call[2]}")
                raise
    return report


def brief(leaf):
    if not isinstance(leaf, Operand):
        return leaf
    return f"{leaf.data.dtype}{leaf.shape}{' grad' * leaf.grad} {leaf.layout}"
