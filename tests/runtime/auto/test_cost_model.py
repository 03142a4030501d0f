"""`--auto` expects a block that repeats to be compiled once, and counts the weights it reads."""

import paddle
import pytest
from paddle import nn
from support.auto_runs import under_auto, used

from sotjit.runtime.auto import cost_model


class Block(nn.Layer):
    def __init__(self, width, next_width):
        super().__init__()
        self.linear = nn.Linear(width, next_width)

    def forward(self, x):
        return (self.linear(x).tanh() * 0.5 + 1).sqrt()


def whole_graphs(widths, steps):
    model = nn.Sequential(*map(Block, widths, widths[1:]))

    @paddle.no_grad()
    def program():
        for _ in range(steps):
            model(paddle.ones([1, widths[0]]))

    graphs = (info.graph for info in used(under_auto(program, now=False)[1]))
    return sum(len(graph.nodes) >= 5 * len(model) for graph in graphs)


def test_a_model_of_equal_layers_is_traced_sooner():
    assert whole_graphs([8] * 301, 200) == 1
    assert whole_graphs(range(8, 309), 200) == 0


def test_a_product_costs_what_its_weight_does():
    weight, rows = paddle.create_parameter([100, 50], "float32"), paddle.ones([3, 100])
    assert cost_model.of_product([rows, weight]) == pytest.approx(5000 * 0.32e-9)
    assert cost_model.of_product([rows.astype("int64"), weight]) == 0  # As in a lookup.
    assert cost_model.of_product([weight, rows]) == cost_model.of_product([rows]) == 0
