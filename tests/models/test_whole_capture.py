"""Paddle's own models and layers are one graph each, in training and in evaluation."""

import paddle
import pytest
from paddle import nn
from paddle.vision import models
from support.tracing import same

import sotjit
from sotjit.graph.ir import leaves

FAMILIES = {
    "LeNet": [2, 1, 28, 28],
    **dict.fromkeys(("alexnet", "googlenet"), [1, 3, 224, 224]),
    "inception_v3": [2, 3, 75, 75],
    **dict.fromkeys(
        """densenet121 mobilenet_v1 mobilenet_v2 mobilenet_v3_small resnet18 shufflenet_v2_x0_25
        squeezenet1_1 vgg11""".split(),
        [2, 3, 32, 32],
    ),
}
LAYERS = {
    "Transformer": lambda: (nn.Transformer(8, 2, 1, 1, 16), 2),
    "MultiHeadAttention": lambda: (nn.MultiHeadAttention(8, 2, dropout=0.1), 1),
    "LSTM": lambda: (nn.LSTM(8, 4, 2, direction="bidirect", dropout=0.1), 1),
    "GRU": lambda: (nn.GRU(8, 4), 1),
    "SimpleRNN": lambda: (nn.SimpleRNN(8, 4), 1),
    "RNN": lambda: (nn.RNN(nn.LSTMCell(8, 4)), 1),
    "BiRNN": lambda: (nn.BiRNN(nn.GRUCell(8, 4), nn.GRUCell(8, 4)), 1),
}


def assert_one_graph(model, args, backend):
    compiled = sotjit.symbolic_translate(model, backend=backend, full_graph=True)
    for switch in (model.eval, model.train):
        switch()
        sotjit.reset()
        results = []
        for version in (model, compiled):
            paddle.seed(0)
            results.append(list(leaves(version(*args))))
        assert all(map(same, *results))
        assert (sotjit.stats().graphs, sotjit.stats().translations) == (1, 1)


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_vision_model_is_one_graph(family):
    assert_one_graph(getattr(models, family)(), [paddle.randn(FAMILIES[family])], "eager")


@pytest.mark.parametrize("name", LAYERS)
def test_a_sequence_layer_is_one_graph(name):
    layer, inputs = LAYERS[name]()
    assert_one_graph(layer, [paddle.randn([2, 5, 8])] * inputs, "native")
