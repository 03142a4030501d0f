"""Random graphs of ops equal eager, with gradients. SOTJIT_FUZZ_EXAMPLES sets how many to try."""

import os

import hypothesis
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import strategies as st
from support.native_comparison import assert_close, floats, outcome, tensors
from support.peaks import peak_of

import sotjit

EXAMPLES = int(os.environ.get("SOTJIT_FUZZ_EXAMPLES") or 0)

# Each takes two earlier tensors, an axis of the first and a small number. An op that eager refuses
# is left out. They are smooth or exact, so that rounding cannot flip a result.
OPS = [
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {y} * {n}",
    "{x} / (1 + {y} * {y})",
    "paddle.tanh({x})",
    "paddle.sin({x} * {n})",
    "F.gelu({x})",
    "F.silu({x}) * {y}",
    "F.relu({x})",
    "F.sigmoid({x}.astype('float64')).astype({x}.dtype)",
    "paddle.where({x} > 0.123, {x} - 0.123, ({x} - 0.123) * {y})",
    "{x}.sum({a})",
    "{x}.mean({a}, keepdim=True)",
    "{x}.sum([0, -1], keepdim=True) / 8",
    "{x}.mean()",
    "{x} - {x}.detach().max({a}, keepdim=True)",
    "F.softmax({x}, {a})",
    "F.log_softmax({x}, {a})",
    "{x} * paddle.rsqrt(({x} * {x}).mean({a}, keepdim=True) + 0.5)",
    "F.layer_norm({x}, {x}.shape[-1:], epsilon=0.5)",
    "{x}.moveaxis({a}, -1)",
    "{x}.moveaxis({a}, 0)",
    "{x}.flatten({a})",
    "{x}.flatten(0, {a})",
    "{x}.reshape([*{x}.shape[:-1], 2, -1])",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.unsqueeze({a})",
    "{x}.expand([2, *{x}.shape])",
    "{x}.tile([2])",
    "{x}.flip({a})",
    "{x}.roll({n}, {a})",
    "{x}[(slice(None),) * {a} + (slice({n}, None),)]",
    "{x}[(slice(None),) * {a} + (slice(None, None, 2),)]",
    "{x}[(slice(None),) * {a} + ({n} - 1,)]",
    "paddle.multiply(*{x}.chunk(2, {a}))",
    "paddle.concat([{x}, {y}], {a})",
    "paddle.concat([{x} * 2, {x}], {a})",
    "paddle.stack([{x}, {y}], {a})",
    "F.pad({x}, [{n}, 1] * {x}.ndim, value=0.5)",
    "{x}.gather(paddle.arange(5) % {x}.shape[{a}], {a})",
    "{x}.tril({n} - 1)",
    "{x} @ {y}.mT / 8",
    "{x}.mT @ {y} / 8",
    "F.softmax({x} @ {y}.mT * 0.1) @ {y}",
    "F.conv2d({x}, paddle.sin(paddle.arange(36.0 * {x}.shape[1])).reshape([4, -1, 3, 3])"
    ".astype({x}.dtype) / 4, padding=1, stride={n} + 1)",
    "F.avg_pool2d({x}, 2, 1, 1)",
    "F.dropout({x}, 0.25)",
    "F.interpolate({x}, scale_factor=2, mode=['nearest', 'bilinear'][{n} % 2])",
    "F.instance_norm({x}, eps=0.5)",
    "{x} * ({y}.detach() > 0.123).any(-1, keepdim=True).astype({x}.dtype)",
    "{x}.take_along_axis(paddle.ones_like({x}, 'int64') % {x}.shape[{a}], {a})",
    "{x}.repeat_interleave(2, {a})",
    "paddle.stack([row @ {y}.reshape([{x}.shape[-1], -1])[:, :5] / 8 for row in {x}[:3].clone()])",
    "{x}.detach()",
    "{x}.clone()",
    "paddle.cumsum({x}, {a}) / 8",
    "paddle.cumprod({x}.tanh(), {a})",
    "{x}.add_({y})",
    "{x}.scale_(0.5)",
    "{x}.__setitem__({n}, {y}.mean()) or {x}",
    "{x}.__setitem__((..., slice({n}, None, 2)), 1.5) or {x}",
]
LENGTHS = st.sampled_from([1, 2, 3, 4, 7, 8, 16, 19, 64, 130, 512])
STEP = st.tuples(st.sampled_from(OPS), *[st.integers(0, 5)] * 3, st.integers(0, 2))


def write_function(steps, returned, arrays):
    """Source text of the steps that eager accepts."""
    scope = {"paddle": paddle, "F": F} | {
        f"v{k}": paddle.to_tensor(a) for k, a in enumerate(arrays)
    }
    names, lines = [f"v{k}" for k in range(len(arrays))], []
    for op, first, second, axis, number in steps:
        x, y = (names[-1 - back % len(names)] for back in (first // 2, second))
        text = op.format(x=x, y=y, a=axis % max(scope[x].ndim, 1), n=number)
        if max(scope[x].size, scope[y].size) ** 2 > 2**22 and scope[x].shape != scope[y].shape:
            text = op.format(x=x, y=x, a=axis % max(scope[x].ndim, 1), n=number)
        if scope[x].ndim == 0 and ("{a}" in op or "F.pad" in op):  # These can crash Paddle.
            continue
        try:
            result = eval(text, scope)
        except Exception:
            continue
        if 0 < result.size <= 2**18 and result.ndim <= 5:
            names.append(f"v{len(names)}")
            scope[names[-1]] = result
            lines.append(f"{names[-1]} = {text}")
    results = ", ".join(names[-1 - back % len(names)] for back in (0, *returned))
    return "\n    ".join(["def function(v0, v1, v2):", *lines, f"return [{results}]"])


def searching(examples):
    return hypothesis.settings(
        max_examples=EXAMPLES or examples,
        derandomize=not EXAMPLES,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@searching(40)
@hypothesis.given(
    shape=st.lists(LENGTHS, min_size=1, max_size=4).filter(lambda shape: np.prod(shape) < 2**17),
    steps=st.lists(STEP, min_size=4, max_size=14),
    returned=st.lists(st.integers(1, 8), max_size=2),
    dtype=st.sampled_from(["float32", "float32", "float64"]),
    grad=st.booleans(),
    dynamic=st.booleans(),
)
def test_a_random_graph_equals_eager(shape, steps, returned, dtype, grad, dynamic):
    def arrays(shape):
        return [
            floats(*each, dtype=dtype, seed=k) for k, each in enumerate([shape, shape, shape[-1:]])
        ]

    source, scope = write_function(steps, returned, arrays(shape)), {"paddle": paddle, "F": F}
    hypothesis.note(source)
    exec(source, scope)
    sotjit.reset()
    compiled = sotjit.symbolic_translate(scope["function"], backend="native", dynamic=dynamic)
    for each in [shape, [n + 2 * (n > 1) for n in shape]][: 1 + dynamic]:
        try:
            expected = outcome(scope["function"], arrays(each), grad)
        except Exception:  # Such as a write to a tensor that a gradient needs.
            return
        assert_close(outcome(compiled, arrays(each), grad), expected, tolerance=1e-3)


@searching(3)
@hypothesis.given(
    steps=st.lists(STEP, min_size=2, max_size=6),
    join=st.sampled_from([sum, lambda parts: paddle.stack([part.mean() for part in parts])]),
    grad=st.booleans(),
    dynamic=st.booleans(),
)
def test_a_random_loop_takes_no_more_memory_than_in_eager(steps, join, grad, dynamic):
    arrays = [floats(*shape, seed=k) for k, shape in enumerate([(512, 512), (512, 512), (512,)])]
    source, scope = write_function(steps, (), arrays), {"paddle": paddle, "F": F}
    hypothesis.note(source)
    exec(source, scope)
    body = scope["function"]

    def loop(x, y, z):
        return join(body(x + turn, y * 1, z * 1)[0] for turn in range(40))

    def job(function):
        result = function(*tensors(arrays, grad))
        if not result.stop_gradient:
            result.sum().backward()

    try:
        eager = peak_of(lambda: job(loop))
    except Exception:  # Such as a write to a tensor that a gradient needs.
        return
    sotjit.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOTJIT_SELF_CHECK", "0")
        compiled = sotjit.symbolic_translate(loop, backend="native", dynamic=dynamic)
        job(compiled)
    assert peak_of(lambda: job(compiled)) < 1.25 * eager + 24
