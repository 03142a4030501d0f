"""Sizes that depend on data are symbols of the graph, and check nodes test what it assumes."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from support.tracing import check, jit, ops, same

import sotjit
from sotjit.graph import data_sizes
from sotjit.semantics.tracer import RULES

BACKENDS = ["eager", "native", "pir"]


def rows(positive, count=12):
    """A [count, 4] tensor in which `positive` rows start with a positive number."""
    data = np.random.default_rng(positive).random((count, 4), "float32") + 0.1
    data[positive:, 0] *= -1
    return paddle.to_tensor(data)


def follow(fn, counts, backend="eager", **options):
    """Compare with eager for each count of positive rows, and return the report."""
    sotjit.reset()
    compiled = sotjit.symbolic_translate(fn, backend=backend, **options)
    with sotjit.record() as report:
        for count in counts:
            paddle.seed(count)
            expected = fn(rows(count)), paddle.rand([2])
            paddle.seed(count)
            found = compiled(rows(count)), paddle.rand([2])
            for actual, wanted in zip(*map(paddle.utils.flatten, (found, expected)), strict=True):
                is_tensor = isinstance(wanted, paddle.Tensor)
                assert same(actual * 1.0, wanted * 1.0) if is_tensor else actual == wanted
    return report


def kept(x):
    return x[x[:, 0] > 0]


@pytest.fixture
def as_op(monkeypatch):
    """Makes the tracer take a function for an op that has no schema."""

    def register(fn):
        monkeypatch.setitem(RULES, id(fn), lambda t, x: t.recorder.record(fn, (x,), {}))
        return fn

    return register


NORM, LINEAR = nn.LayerNorm(4), nn.Linear(4, 3)
PROGRAMS = {
    "layers": lambda x: LINEAR(NORM(kept(x))),
    "nonzero": lambda x: x[paddle.nonzero(x[:, 0] > 0)[:, 0]].reshape([-1, 2, 2]),
    "where": lambda x: x.gather(paddle.where(x[:, 0] > 0)[0].flatten()) * 2,
    "masked_select": lambda x: F.softmax(x.masked_select(x > 0).unsqueeze(0)),
    "unique": lambda x: paddle.unique(F.relu(x[:, 0]), return_counts=True)[1] + 1,
    "repeat_interleave": lambda x: NORM(x.repeat_interleave((x[:, 0] > 0).astype("int64") + 1, 0)),
    "two masks": lambda x: kept(x) + kept(x * 2),
    "creation": lambda x: paddle.ones([len(kept(x)), 2]) + paddle.arange(kept(x).shape[0]).sum(),
    "mean": lambda x: kept(x).sum() / max(1, kept(x).shape[0]) * (0.5 * float(len(kept(x)))),
    "roots": lambda x: x / math.sqrt(len(kept(x))) * len(kept(x)) ** -0.5,
    "part": lambda x: x[: int(len(kept(x)) * 0.5) + 2] * 2,
    "branch": lambda x: x if kept(x).shape[0] == 0 else kept(x).mean(0),
    "returned size": lambda x: (kept(x).shape, len(kept(x)) / 2, f"{len(kept(x))} rows"),
    "shape tensor": lambda x: paddle.zeros(paddle.shape(kept(x))),
    "no rule": lambda x: paddle.vander(kept(x)[:, 0], 3)[:, 1:].flatten(),
    "dropout": lambda x: F.dropout(kept(x)),
    "written": lambda x: kept(x).scale_(2.0).unsqueeze_(0),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_one_graph_serves_all_sizes(fn, backend):
    report = follow(fn, [5, 3, 9, 12, 2], backend)
    assert (len(report.graphs), len(report.breaks)) == (1, 0), str(report)
    (graph,) = report.graphs
    assert data_sizes.defined_by(graph.nodes) and not graph.symbols


@pytest.mark.parametrize("name", [x for x in PROGRAMS if x not in ("no rule", "layers", "roots")])
@pytest.mark.parametrize("counts", [[5, 0, 1, 12], [1, 5, 0], [0, 5, 1], [12, 5]], ids=str)
def test_empty_and_single_results_are_as_in_eager(name, counts):
    assert follow(PROGRAMS[name], counts, "native").graphs


def test_the_checks_follow_the_node_that_defines_the_size():
    def fn(x):
        y = paddle.nonzero(x[:, 0] > 0) * 2
        return y + 1 if len(y) < 8 else y

    report = follow(fn, [5, 9])
    assert ops(report)[0][2:] == ["nonzero", "check", "check", "multiply", "add"]


def test_a_loop_over_the_size_breaks_the_graph():
    report = follow(lambda x: sum([row.sum() for row in kept(x)]), [3, 4, 3])
    assert "size that depends" in report.breaks[0].reason


def test_a_size_survives_a_later_break():
    def fn(x):
        count = len(kept(x))
        return x * count if x[1, 1] > 0 else x

    assert len(follow(fn, [3, 4, 5, 6]).breaks) == 1


def test_a_failed_check_undoes_writes_and_draws():
    def fn(x):
        x[:, 1:] += paddle.rand([3])
        return kept(x).sum(), x

    assert len(follow(fn, [5, 0, 4, 0]).graphs) == 1


def branching(x):
    y = kept(x)
    return x.sum() if y.shape[0] == 0 else NORM(y).sum()


def test_rare_failures_keep_the_fragment():
    report = follow(branching, [5, 4, 3, 6, 7, 0] * 20)
    assert (len(report.graphs), len(report.breaks)) == (1, 0)


def test_an_unusual_first_call_is_translated_again():
    report = follow(branching, [0] + [5, 4, 3] * 10)
    assert (len(report.graphs), len(report.breaks)) == (2, 0)


@pytest.mark.parametrize("full_graph", [False, True])
def test_frequent_failures_give_a_break(full_graph):
    report = follow(branching, [5, 0] * 20, full_graph=full_graph)
    assert "too often empty" in report.breaks[0].reason
    assert report.graphs[1].outputs[0].meta.shape == (None, 4)


def test_rare_failures_in_a_loop_with_breaks_give_a_break():
    def fn(batches):
        totals = []
        for x in batches:
            totals.append(branching(x))
            sotjit.psdb.breakgraph()
        return paddle.stack(totals)

    sotjit.reset()
    batches = [rows(count) for count in [5, 4, 3, 6, 7] * 2 + [0, 5, 4]]
    with sotjit.record() as report:
        assert all(same(jit(fn)(batches), fn(batches)) for _ in range(40))
    assert (
        0 < sum(x.failed_checks.failures.total() for x in report.fragments if x.failed_checks) < 30
    )
    assert any("too often empty" in each.reason for each in report.breaks)


def test_a_wrong_guess_is_dropped(as_op):
    selecting = as_op(lambda x: kept(x))
    report = follow(lambda x: selecting(x[x[:, 1] > 0]) * 2, [12] + [5, 4, 3] * 10)
    assert (len(report.graphs), len(report.breaks)) == (2, 0)


def test_equal_calls_define_symbols_of_their_own():
    def selected(x, least):
        y = x[x[:, 0] > least.sum()]
        return y * 2 + 1

    def fn(x):
        return [selected(x, paddle.full([1], least)) for least in (-0.5, 0.0, 0.3, -0.8)]

    (graph,) = follow(fn, [8, 9]).graphs
    assert sum(bool(node.defines) for node in graph.nodes) == 4


def test_a_custom_backend_gets_no_symbols_or_checks():
    graphs = []

    def backend(graph):
        graphs.append(graph)
        return sotjit.backends.eager.compile_graph(graph).run

    check(lambda x: kept(x) * 2, rows(5), backend=backend)
    assert [node.name for node in graphs[0].nodes][-2:] == ["getitem", "multiply"]
    assert graphs[0].outputs[0].meta.shape == (None, None)


def test_another_rank_from_an_op_without_a_rule_fails_like_a_check(as_op):
    squeezing = as_op(lambda x: x if len(x) > 3 else x[None])
    report = follow(lambda x: squeezing(kept(x)).shape, [5, 3, 6])
    assert len(report.graphs) == 1 and report.fragments[0].failed_checks.failures.total() == 1


def test_a_mask_of_constants_gives_fixed_sizes():
    report = follow(lambda x: [*x[paddle.nonzero(paddle.arange(12) > 9)[:, 0]]], [3, 4])
    assert not report.breaks


def detector():
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 7))
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    def step(anchors, labels, log):
        logits, boxes = paddle.split(model(anchors), [3, 4], 1)
        positive = labels > 0
        loss = F.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="sum")
        count = positive.nonzero().shape[0]
        if count > 0:
            loss = loss + F.smooth_l1_loss(boxes[positive], anchors[positive], reduction="sum")
        loss = loss / max(count, 1)
        log.append((count, loss.item()))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_detection_loss_trains_as_one_graph(backend):
    sotjit.reset()
    steps, logs = (detector(), sotjit.symbolic_translate(detector(), backend=backend)), ([], [])
    with sotjit.record() as report:
        for n in range(12):
            labels = np.random.default_rng(n).integers(-1, 1 if n == 7 else 3, 40)
            for step, log in zip(steps, logs):
                step(rows(n, 40), paddle.to_tensor(labels), log)
    np.testing.assert_allclose(logs[1], logs[0], rtol=1e-4)
    assert "gradients" in ops(report)[-1] and ops(report)[-1][0] == "linear"
    assert all("optimizer creates" in each.reason for each in report.breaks), str(report)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_failed_check_undoes_a_change_of_stop_gradient(backend):
    def fn(x):
        before = x.stop_gradient
        x.stop_gradient = False
        return before, paddle.grad(kept(x * x.abs()).sum() + x.sum(), x)[0], x.stop_gradient

    report = follow(fn, [5, 0, 4], backend)
    assert (len(report.graphs), len(report.breaks)) == (1, 0)


def test_a_failed_check_undoes_a_draw_that_comes_after_it():
    def step(x, w):
        loss = w[x[:, 0] > 0].square().sum() + F.dropout(w, 0.5).sum()
        loss.backward()
        return loss

    def draws(function):
        paddle.seed(0)
        w = paddle.to_tensor(rows(6), stop_gradient=False)
        return paddle.stack([function(rows(n), w) for n in (5, 4, 6, 0, 3)])

    with sotjit.record() as report:
        assert same(draws(sotjit.symbolic_translate(step)), draws(step))
    assert report.graphs and not report.breaks


def test_an_equation_in_which_the_data_size_cancels_is_guarded_before_any_write():
    def step(x, part):
        part[:] = part * 2 + 1
        found = x[x > 0]
        return found.sum() + (found.shape[0] + part.shape[0] == found.shape[0] + 6)

    fast = sotjit.symbolic_translate(step, dynamic=True)
    for length in 6, 6, 3:
        wholes = [paddle.arange(9, dtype="float32") for _ in range(2)]
        got, want = (f(paddle.ones([4]), x[:length]) for f, x in zip((fast, step), wholes))
        assert got == want and wholes[0].tolist() == wholes[1].tolist()
