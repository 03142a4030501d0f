"""The indices of `topk` and its kin have a history in eager, although they are integers."""

import paddle
import pytest
from paddle import nn
from training.following import follows, perceptron, whole_step

ORDERINGS = {
    "topk": lambda y: paddle.topk(y, 2),
    "kthvalue": lambda y: paddle.kthvalue(y, 2, keepdim=True),
    "cummax": lambda y: paddle.cummax(y, 1),
}


def routed(name, model, x):
    weights, chosen = ORDERINGS[name](model(x))
    load = nn.functional.one_hot(chosen.flatten() % 2, 2).mean(0)[0]
    return (weights * paddle.take_along_axis(x, chosen, 1)).sum() * load, chosen


@pytest.mark.parametrize("name", ORDERINGS)
def test_a_step_that_uses_them_is_native(name):
    sgd = lambda weights: paddle.optimizer.SGD(0.01, weights)
    follows(whole_step(sgd, lambda model, x: routed(name, model, x)[0]))


@pytest.mark.parametrize("layers", [1, 60])
def test_a_later_backward_pass_goes_around_them(layers):
    """Two results share the indices. With many layers, the repeated block is outlined."""

    def build(jit):
        model = perceptron()

        @jit
        def losses(x):
            chosen = paddle.topk(model(x), 2)[1]
            for _ in range(layers):
                x = x + paddle.take_along_axis(model(x), chosen, 1).mean().tanh()
                chosen = paddle.topk(model(x), 2)[1]
            weights, chosen = paddle.topk(model(x), 2)
            picked = paddle.take_along_axis(x, chosen, 1)
            return (weights * picked).mean(), paddle.take_along_axis(x.exp(), chosen, 1).mean()

        def step(x):
            first, second = losses(x)
            (first + second).backward()
            return first, second

        return step, model

    follows(build)


def test_returned_indices_keep_their_history():
    def build(jit):
        model = perceptron()
        return jit(lambda x: routed("topk", model, x)), model

    follows(build, eager_ops=1)
