"""Random training steps, in which a random part of the ops has no lowering, follow eager.

SOTJIT_FUZZ_EXAMPLES sets the number of seeds.
"""

import os
import random

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from training.following import follows
from training.mixed_programs import ONCE_DIFFERENTIABLE, TWICE_DIFFERENTIABLE, UNPRUNED

from sotjit.graph.ops import OPS
from sotjit.prims.lowerings.registry import RULES

VIEWS = [
    "{a}.T.T",
    "{a}.reshape([-1, 2, 2]).reshape([-1, 4])",
    "paddle.split({a}, 2, 1)[1].tile([1, 2])",
]


def source(draw):
    higher, names = draw.random() < 0.5, ["x"]
    ops = [op for op in TWICE_DIFFERENTIABLE if "interrupt" not in op] + UNPRUNED + VIEWS * 2
    ops += [] if higher else ONCE_DIFFERENTIABLE * 2
    lines = ["x = batch[:, :4] * 1", "c0 = batch[:, 1:]", "x.stop_gradient = False"]
    for k in range(7):
        expression = draw.choice(ops).format(a=names[-1], b=draw.choice(names), w="w", v="v")
        if higher and k == 4:
            expression = f"paddle.grad({names[-1]}.sin(), x, create_graph=True)[0] * {names[-1]}"
        lines.append(f"t{k} = {expression}")
        names.append(f"t{k}")
    lines.append("loss = (F.linear(t6, w, v).tanh() - 1).square().mean()")
    lines += "loss.backward()", "optimizer.step()", "optimizer.clear_grad()"
    lines.append(f"return loss, {', '.join(draw.sample(names, 2))}")
    return "\n    ".join(["def step(batch):", *lines])


@pytest.mark.parametrize("seed", range(int(os.environ.get("SOTJIT_FUZZ_EXAMPLES", 4))))
def test_a_step_follows_eager(seed, monkeypatch):
    draw = random.Random(seed)
    print(text := source(draw))
    for name in sorted(RULES.keys() & OPS.keys()):
        if OPS[name].has_results and draw.random() < 0.25:
            monkeypatch.delitem(RULES, name)

    def build(jit):
        layer = nn.Linear(4, 4)
        optimizer = paddle.optimizer.SGD(0.1, layer.parameters())
        names = dict(paddle=paddle, F=F, w=layer.weight, v=layer.bias, optimizer=optimizer)
        exec(text, names)
        return jit(names["step"]), layer

    follows(build, steps=3, eager_ops=None, tolerance=1e-3)
