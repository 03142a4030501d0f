import paddle
import pytest

import sotjit
from sotjit.diagnostics.events import FragmentInfo, Recompile
from sotjit.directives.graph_breaks import BreakInfo
from sotjit.report import costs, page, text


def fragment(seconds, calls=(), changed=None, broke=None):
    info = FragmentInfo("step", "train.py", 3, seconds=seconds, broke=broke)
    if changed:
        info.recompile = Recompile("step", "train.py", 3, f"{changed} == 1", "1", "2", changed, "")
    for each in calls:
        info.count_call(each)
    return info


def branch(lineno):
    return BreakInfo("a branch", "train.py", lineno, "")


@pytest.mark.parametrize("render", [text.render, page.render])
def test_a_stall_leads_even_if_it_happened_once(render):
    fragments = [
        fragment(0.5, [0.01], broke=branch(4)),
        fragment(0.01, [0.001] * 50, broke=branch(5)),
        *(fragment(0.1, changed="cheap") for _ in range(3)),
        fragment(8.0, changed="dear"),
    ]
    shown = render(fragments)
    order = ["8.0 s", "1 recompile of step, as dear", "tracing step", "3 recompiles of step"]
    order += ["dear changed, which", "Cost: 8.0 s", "train.py:5", "train.py:4", "cheap changed, wh"]
    at = 0
    for part in order:
        assert (at := shown.find(part, at)) > 0, part


def test_only_a_cheap_recompile_may_be_ignored():
    cheap, dear = (text.render([fragment(seconds, changed="n")]) for seconds in (0.05, 8.0))
    assert "Hint: Nothing" in cheap and "Nothing" not in dear and "at start-up" in dear


def test_each_second_is_counted_once():
    fragments = [fragment(k, [2, 0.5, 0.5], "n" if k % 2 else None) for k in range(1, 9)]
    largest = costs.largest(fragments)
    assert sum(cost.seconds for cost in largest) == pytest.approx(36 + 8 * 3)
    assert [cost.seconds for cost in largest[:3]] == [16, 8, 6] and len(largest) == 7


def test_the_first_call_is_told_from_later_ones():
    shown = text.render([fragment(0.1, [3.0, 0.2, 0.4])])
    assert "3.0 s  the first call of" in shown and "2 later calls of" in shown
    assert "at 300.0 ms" in shown


def test_an_optimizers_first_step_is_timed_and_says_why_it_is_not_fused():
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    model = paddle.nn.Linear(4, 4)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    report = sotjit.explain(step, paddle.ones([2, 4]))
    first = report.fragments[0]
    assert first.calls == 1 and first.first_seconds > 0
    assert "none fused, as it runs only once" in str(report)


def test_a_saved_models_first_call_is_timed_too(tmp_path):
    spec = [paddle.static.InputSpec([2, 4])]
    paddle.jit.save(paddle.nn.Linear(4, 4), str(tmp_path / "model"), input_spec=spec)
    with sotjit.record() as report:
        model = sotjit.load(tmp_path / "model")
        for _ in range(3):
            model(paddle.ones([2, 4]))
    (info,) = report.fragments
    assert info.calls == 3 and 0 < info.first_seconds < info.run_seconds


def test_a_backward_pass_that_is_compiled_later_counts(monkeypatch):
    monkeypatch.setattr(costs, "NOTICEABLE", 0)
    monkeypatch.setattr(costs, "_LEAST_SHARE", 0)
    model = sotjit.symbolic_translate(paddle.nn.Linear(4, 4), backend="native")
    with sotjit.record() as report:
        loss = model(paddle.ones([2, 4])).sum()
        assert report.backward_seconds == 0
        loss.backward()
        once = report.backward_seconds
        model(paddle.ones([2, 4])).sum().backward()
    assert report.backward_seconds == once > 0
    assert all("compiling backward passes" in x for x in (str(report), report._repr_html_()))
