"""The report says what stayed eager inside a graph, why, and at what cost."""

import paddle

import sotjit
from sotjit.report import eager_ops


def recorded(fn, *calls, **options):
    sotjit.reset()
    compiled = sotjit.symbolic_translate(fn, **options)
    with sotjit.record() as report:
        for x in calls:
            compiled(x)
    return compiled, report


def selecting(x):
    return paddle.nonzero(x + paddle.rand([8]) > 1) * 2


def test_each_eager_op_has_its_line_reason_and_time():
    _, report = recorded(selecting, *[paddle.ones([8])] * 3)
    found = {each.text.split()[0]: each for each in eager_ops.by_cost(report.fragments)}
    assert found.keys() == {"uniform", "nonzero"}
    line = selecting.__code__.co_firstlineno + 1
    assert found["uniform"].text.endswith(f"py:{line}, as it draws from Paddle's generator")
    assert all(0 < each.share < 1 for each in found.values())
    assert found["nonzero"].text in str(report) and "What stayed eager" in report._repr_html_()


def test_timing_ends_with_the_report():
    compiled, report = recorded(selecting, *[paddle.ones([8])] * 2)
    before = dict(report.fragments[0].eager_times.seconds)
    compiled(paddle.ones([8]))
    assert before and report.fragments[0].eager_times.seconds == before


def test_an_eager_op_in_a_training_step_shows_its_gradient_too():
    layer = paddle.nn.Linear(4, 4)

    def step(x):
        y = layer(x)
        return paddle.grad(y.masked_select(y > -100).square().sum(), layer.weight)

    _, report = recorded(step, *[paddle.ones([3, 4])] * 3)
    timed = [each.text for each in eager_ops.by_cost(report.fragments) if each.seconds]
    assert any(text.startswith("masked_select at") for text in timed)
    assert any(text.startswith("the gradient of masked_select at") for text in timed)


def test_an_eager_backward_pass_blames_the_op_that_could_not_stay_inside():
    weight = paddle.rand([4, 4])
    weight.stop_gradient = False

    def step(x):
        y = paddle.i0(x @ weight)
        first = y[0]
        y.scale_(2.0)
        return paddle.grad(first.sum(), weight)

    _, report = recorded(step, *[paddle.ones([3, 4])] * 2)
    texts = [each.text for each in eager_ops.by_cost(report.fragments)]
    assert any("as it goes through the eager getitem" in text for text in texts), texts


def test_the_eager_backend_needs_no_reasons():
    _, report = recorded(selecting, paddle.ones([8]), backend="eager")
    assert report.graphs and "stayed eager" not in str(report)


def test_failed_checks_are_counted():
    ones = paddle.ones([8])
    _, report = recorded(selecting, ones, -ones, ones, ones, -ones)
    assert "was not as traced" in str(report) and "Met 2 times" in str(report)
