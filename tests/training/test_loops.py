"""Gradients through a rolled loop are eager's, in a whole step and through the bridge."""

import copy
import random

import paddle
import pytest
from support.loop_programs import MODELS

import sotjit
from sotjit.backends.native.loops import batching


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(batching, "_MOST_TURNS", 4)


def assert_close(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        assert (a is None) == (e is None)
        assert a is None or (a.shape == e.shape and a.allclose(e, 2e-4, 2e-5)), (a, e)


def loops_in(report):
    return [sum(node.name == "loop" for node in graph.nodes) for graph in report.graphs]


def train(model, x):
    loss = model(x)
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_compiles_once_for_all_lengths(kind, whole_step):
    paddle.seed(0)
    model = kind(8)
    twin = copy.deepcopy(model)
    compiled = sotjit.symbolic_translate(train if whole_step else twin, dynamic=True)
    with sotjit.record() as report:
        for length in (8, 15, 6):
            x = paddle.randn([3, length, 8])
            paddle.seed(length)
            expected = [train(model, x), *(p.grad for p in model.parameters())]
            paddle.seed(length)
            loss = compiled(twin, x) if whole_step else train(compiled, x)
            assert_close([loss, *(p.grad for p in twin.parameters())], expected)
            model.clear_gradients(False), twin.clear_gradients(False)
    assert len(loops_in(report)) == 1 and all(loops_in(report)) and not report.breaks


def leaves(*shapes):
    made = [paddle.randn(shape) * 0.5 for shape in shapes]
    for x in made:
        x.stop_gradient = False
    return made


def two_heads(x, w, v):
    h, mains, sides = x[0], [], []
    for row in x:
        h = paddle.tanh(h @ w + row)
        mains.append(h)
        sides.append((h @ v * 0).sqrt())
    return paddle.stack(mains), paddle.stack(sides)


def test_a_weight_that_only_an_unused_result_reads_gets_no_gradient():
    x, w, v = leaves([9, 2, 4], [4, 4], [4, 4])
    found = []
    for fn in (two_heads, sotjit.symbolic_translate(two_heads, dynamic=True)):
        fn(x, w, v)[0].sum().backward()
        found.append([x.grad.clone(), w.grad.clone(), v.grad])
        x.clear_gradient(False), w.clear_gradient(False)
    assert found[0][2] is None
    assert_close(*found)


def recurrence(x, w):
    h, outs = x[0] @ w, []
    for row in x:
        h = paddle.tanh(h @ w + row) * row
        outs.append(h)
    return paddle.stack(outs).square().sum() + h.sum()


def penalty(fn, x, w):
    (slope,) = paddle.grad(fn(x, w), [x], create_graph=True)
    return paddle.grad(slope.square().sum(), [x, w])


@pytest.mark.parametrize("whole_step", [False, True])
def test_second_order_gradients(whole_step):
    compiled = sotjit.symbolic_translate(penalty if whole_step else recurrence, dynamic=True)
    with sotjit.record() as report:
        for length in (7, 12):
            x, w = leaves([length, 2, 4], [4, 4])
            actual = compiled(recurrence, x, w) if whole_step else penalty(compiled, x, w)
            assert_close(actual, penalty(recurrence, x, w))
    assert loops_in(report) == [1]


def test_a_retained_graph_gives_its_gradients_twice():
    x, w = leaves([11, 2, 4], [4, 4])
    loss = sotjit.symbolic_translate(recurrence, dynamic=True)(x, w)
    for wanted in ([x, w], [w], [x]):
        expected = paddle.grad(recurrence(x, w), wanted)
        assert_close(paddle.grad(loss, wanted, retain_graph=True), expected)


def test_overwriting_a_saved_weight_raises():
    x, w = leaves([11, 2, 4], [4, 4])
    loss = sotjit.symbolic_translate(recurrence, dynamic=True)(x, w)
    with paddle.no_grad():
        w.scale_(2.0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


HEADERS = (
    "for t in range(n):",
    "for t in reversed(range(n)):",
    "for t in range(1, n):",
    "for t, _ in enumerate(x):",
    "for t in range(0, n, 2):",
)
TERMS = (
    *("a", "b", "c", "a", "b", "x[t]", "x[t - n]", "x[n - 1 - t]", "y[:, t]"),
    *(
        "y[:, t : t + 1].squeeze(1)",
        "x[0]",
        "y.mean(1)",
        "F.embedding(ids[:, t], table)",
        "outs[-1]",
    ),
)
FORMS = (
    *(
        "({}) @ w + ({})",
        "F.linear({}, v, bias) * ({})",
        "({}) * 0.5 - ({})",
        "({}) + ({}) / (t + 1)",
    ),
    *(
        "paddle.matmul({}, w, transpose_y=True) + ({})",
        "F.softmax({}) * ({})",
        "({}).detach() + ({})",
    ),
    *("F.dropout({}, 0.25) + ({})", "({}) + ({}) * paddle.randn([4])", "({}) @ (w * v) + ({})"),
    *("paddle.where(ids[:, t : t + 1] > 2, {}, {})", "F.layer_norm({}, [4], bias) + ({})"),
    *("paddle.concat([{}, {}], 1) @ paddle.concat([w, v])", "(({}) * 2).tanh_() + ({})"),
)
ENDINGS = ("paddle.stack(outs, 1)", "paddle.concat(outs, -1)", "a", "b * c", "total", "out")


def random_function(rng):
    lines = []
    for _ in range(rng.randint(2, 4)):
        form = rng.choice(FORMS).format(rng.choice(TERMS), rng.choice(TERMS))
        lines.append(f"{rng.choice('abc')} = paddle.tanh({form})")
    extras = "a, b = b, a", "c = y[:, t]", "total = total + (a * b).mean()", "out[:, t] = b * 2"
    lines += rng.sample(extras, 2)
    rng.shuffle(lines)
    results = " + ".join(f"({x}).sin().sum()" for x in rng.sample(ENDINGS, 3))
    source = f"""def f(x, y, w, v, bias, table, ids):
    n, total, out = len(x), bias.sum(), paddle.zeros_like(y)
    a, b, c = x[0] * 1, paddle.zeros([x.shape[1], 4]), y[:, 0]
    outs = [a]
    {rng.choice(HEADERS)}
        {"; ".join(lines)}
        outs.append({rng.choice("abc")} * 1)
    return {results} + bias.sum()"""
    exec(source, names := {"paddle": paddle, "F": paddle.nn.functional})
    return names["f"], source


def with_gradients(fn, *args):
    loss = fn(*args)
    wanted = [x for x in args if not x.stop_gradient]
    return [loss.detach(), *paddle.grad(loss, wanted, allow_unused=True)]


@pytest.mark.parametrize("seed", range(12))
def test_random_bodies(seed):
    rng = random.Random(seed)
    fn, source = random_function(rng)
    print(source)
    whole_step, frozen = rng.random() < 0.5, rng.sample([0, 1, 2, 3, 5], rng.randint(0, 3))
    compiled = sotjit.symbolic_translate(with_gradients if whole_step else fn, dynamic=True)
    with sotjit.record() as report:
        for n, batch in ((13, 3), (22, 2), (12, 5)):
            args = leaves([n, batch, 4], [batch, n, 4], [4, 4], [4, 4], [4], [40, 4])
            args.append(paddle.randint(0, 6, [batch, n]))
            for k in frozen:
                args[k].stop_gradient = True
            paddle.seed(n)
            expected = with_gradients(fn, *args)
            paddle.seed(n)
            actual = compiled(fn, *args) if whole_step else with_gradients(compiled, *args)
            assert_close(actual, expected)
    assert len(report.graphs) == 1 or not any(loops_in(report))
    assert not report.breaks
