"""Steps that gather and scatter along a graph's edges are one native graph."""

import paddle
import pytest
from paddle import geometric, nn
from training.following import follows, whole_step


def sgd(weights):
    return paddle.optimizer.SGD(0.05, weights)


@pytest.mark.parametrize("row", [(3,), (4,), (4, 16), (150,)])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_messages_between_many_nodes(row, reduce):
    """The wider tables are large enough for their rows to be prefetched."""
    nodes = 5000

    def loss_of(model, x):
        ends = ((x.reshape([-1, 1]).abs() * paddle.arange(1.0, 41.0)) * 999).astype("int64")
        source, target = ends.flatten() % nodes, ends.flatten() % 97
        states = model.weight.reshape([nodes, *row])
        gates = states[target].sum(-1, keepdim=True).tanh()
        received = geometric.send_ue_recv(states, gates, source, target, "mul", reduce)
        return paddle.index_add(received, source, 0, states[target]).square().sum()

    width = paddle.empty(row).numel().item()
    follows(whole_step(sgd, loss_of, lambda: nn.Embedding(nodes, width)), steps=3)
