"""Reports name the launch that does each node's work."""

import paddle

import sotjit


def test_a_reduction_belongs_to_its_own_loop_and_not_to_its_readers():
    def reductions(x):
        y = (x * 2).exp().sum(axis=1)
        return y, y.max() > 1

    with sotjit.record() as report:
        sotjit.symbolic_translate(reductions)(paddle.ones([4, 64]))
    scale, exp, total, largest, test = map(
        report.fragments[0].kernels().get, report.fragments[0].graph.nodes
    )
    assert scale == exp == total < largest < test
