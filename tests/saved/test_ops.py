"""Drawn calls of each op, as static programs with open sizes, against Paddle's executor."""

import dataclasses
import itertools

import numpy as np
import paddle
import pytest
from ops.drawing import Draw, Operand
from ops.samples import SAMPLES
from saved.exporting import check, normal, save, static_mode

import sotjit
from sotjit.graph.ir import Meta, leaves, map_leaves
from sotjit.graph.ops import registry
from sotjit.graph.ops.shape_env import Declined, ShapeEnv
from sotjit.prims.lowerings.registry import RULES

# Their samples call methods that only eager tensors have, crash Paddle in static mode,
# or are not valid there with an open first axis. The last six are in no program: Paddle's
# ops are converted to them, which test_quantized.py and test_suppression.py check.
LEFT_OUT = """
    clone detach empty empty_like ones ones_like rnn unbind unstack view_shape zeros zeros_like
    fill_diagonal fill_diagonal_tensor multiplex assertion matrix_power baddbmm fold unpool unpool3d
    tensor_unfold hsigmoid_loss
    abs_max_scale quantize_symmetric dequantize_symmetric
    padded_nms padded_multiclass_nms3 padded_matrix_nms
"""


def program_of(function, args):
    feed = {}

    def declared(leaf):
        if not isinstance(leaf, Operand):
            return leaf
        name = f"x{len(feed)}"
        feed[name] = np.asarray(leaf.data).reshape(leaf.shape)
        shape = (
            [None, *leaf.shape[1:]] if len(leaf.shape) > 1 and len(feed) == 1 else list(leaf.shape)
        )
        return paddle.static.data(name, shape, leaf.data.dtype)

    with paddle.static.program_guard(program := paddle.static.Program(), paddle.static.Program()):
        results = leaves(function(*map_leaves(declared, args)))
        return program, feed, [x for x in results if isinstance(x, paddle.pir.Value)]


def compare(name, seed):
    """Whether there was anything to compare: many drawn calls are not valid in a program."""
    function, *args = SAMPLES[name](Draw(seed))
    operands = [leaf for leaf in leaves(args) if isinstance(leaf, Operand)]
    if not all(x.data.size and np.isfinite(x.data).all() for x in operands):
        return False
    with static_mode():
        try:
            program, feed, outputs = program_of(function, args)
            paddle.seed(1)
            expected = paddle.static.Executor("cpu").run(program, feed, outputs)
        except Exception:
            return False
        program, feed, outputs = program_of(function, args)
    if not outputs or not all(x.size for x in expected):
        return False
    model = sotjit.load(program, fetch_list=outputs)
    paddle.seed(1)
    for found, wanted in zip(model(*(feed[x] for x in model.input_names)), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"seed {seed}"
        found, wanted = found.astype(complex), wanted.astype(complex)
        slack = 2e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(found.real, wanted.real, 1e-4, slack, err_msg=f"seed {seed}")
    return True


@pytest.mark.parametrize("name", [x for x in SAMPLES if x in RULES and x not in LEFT_OUT.split()])
def test_a_program_gives_what_paddles_executor_does(name):
    sotjit.reset()
    compared = (seed for seed in range(40) if compare(name, seed))
    assert list(itertools.islice(compared, 2))
    assert sotjit.stats().fallbacks == 0


@pytest.mark.parametrize("has_rule", [True, False])
def test_an_op_that_no_rule_covers_leaves_sizes_open(has_rule, tmp_path, monkeypatch, empty_cache):
    def function(x):
        return (x.sin().flip([1]) + x).mean(2)

    def declines(env: ShapeEnv, x: Meta, axis: list[int]) -> Meta:
        raise Declined

    flip = dataclasses.replace(registry.OPS["flip"], rule=declines if has_rule else None)
    schema_of = registry.schema_of
    monkeypatch.setattr(registry, "schema_of", lambda x: flip if x == "flip" else schema_of(x))
    folder = save(function, tmp_path, [None, None, 3])
    calls = [[normal(*shape, 3)] for shape in ((2, 5), (3, 7), (4, 9))]
    stats = check(folder, *calls)
    assert (stats.translations, stats.eager_ops) == (2, 1)
    assert check(folder, *calls, full_graph=True).translations == 3
