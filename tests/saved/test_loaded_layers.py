"""A Layer from `paddle.jit.load` under the decorator."""

import numpy as np
import paddle
import pytest
from paddle import nn
from saved.exporting import assert_close, normal, save, small

import sotjit


class Partly(nn.Layer):
    """Its gradients stop in each way that a program can say."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Linear(4, 4)
        self.last.weight.stop_gradient = True

    def forward(self, x):
        y = nn.functional.dropout(self.norm(self.first(x)), training=self.training)
        cut = y * y
        cut.stop_gradient = True
        left, right = (self.last(y) + cut + y.detach().sin()).split(2, 1)
        return left * right, x.argmax(1)


def fine_tune(folder, decorate):
    layer = paddle.jit.load(f"{folder}/inference")
    layer.train()
    optimizer, seen = paddle.optimizer.SGD(0.05, parameters=layer.parameters()), []
    loss_of = decorate(lambda x: layer(x * 2)[0].square().mean())
    for batch in (2, 5, 3):
        x = paddle.to_tensor(normal(batch, 3), stop_gradient=False)
        (loss := loss_of(x)).backward()
        seen += [loss, x.grad, *(p.grad for p in layer.parameters() if p.grad is not None)]
        seen = [np.array(each) for each in seen]
        optimizer.step()
        optimizer.clear_grad()
    return seen + [p.numpy() for p in layer.parameters()]


def test_fine_tuning_inside_a_larger_function(tmp_path):
    save(Partly(), tmp_path, [None, 3])
    expected = fine_tune(tmp_path, lambda function: function)
    sotjit.reset()
    assert_close(fine_tune(tmp_path, sotjit.symbolic_translate(full_graph=True)), expected)
    assert sotjit.stats().graphs == 2 and sotjit.stats().native_ops > 24


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_the_outputs_have_paddles_flags(tmp_path, trains, grad_enabled):
    layer = paddle.jit.load(f"{small(tmp_path)}/inference")
    layer.train() if trains else layer.eval()
    x = paddle.to_tensor(normal(2, 3, 4, 6))
    sotjit.reset()
    with paddle.set_grad_enabled(grad_enabled):
        expected, got = layer(x), sotjit.symbolic_translate(layer, full_graph=True)(x)
    assert type(got) is type(expected)
    assert [(y.stop_gradient, y.is_leaf) for y in got] == [
        (y.stop_gradient, y.is_leaf) for y in expected
    ]
    assert_close([y.numpy() for y in got], [y.numpy() for y in expected])
    assert sotjit.stats().native_ops > 15


def test_a_loop_in_the_program_breaks_the_graph_as_in_python(tmp_path):
    class Halving(nn.Layer):
        def forward(self, x):
            while x.abs().max() > 1:
                x = x / 2
            return x + 1

    layer = paddle.jit.load(f"{save(Halving(), tmp_path, [None])}/inference")
    x = paddle.to_tensor([9.0, -1.0])
    report = sotjit.explain(layer, x)
    assert report.result.tolist() == layer(x).tolist() == [1.5625, 0.9375]
    assert len(report.graphs) >= 3 and not report.fallbacks


def test_other_inputs_go_to_paddle_and_are_reported(tmp_path):
    layer, x = paddle.jit.load(f"{small(tmp_path)}/inference"), normal(1, 3, 4, 4)
    report = sotjit.explain(layer, x)
    assert_close([y.numpy() for y in report.result], [y.numpy() for y in layer(x)])
    assert "a loaded Layer with inputs other" in (report.breaks + report.fallbacks)[0].reason
