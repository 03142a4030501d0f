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


def delay_line(x, w, v):
    a, b, c = x[0] * w, x[0] * w, x[1] * v
    for row in x:
        out, a, b, c = a * 2, b, c, row * w
    return out


def one_item_of_a_delayed_list(x, w, v):
    outs, a, b = [], x[0] * w, x[0] * v
    for row in x:
        outs.append(a * 2)
        a, b = b, row * w
    return outs[-2] * 2


def one_item_beside_an_infinite_slope(x, w, v):
    outs = [((x[t] * w).abs() * (t - 2) * (t - 2)).sqrt() for t in range(len(x))]
    return outs[::-1][1] * 2


def an_early_state_before_an_infinite_slope(x, w, v):
    h, outs = x[0] * v, []
    for t in range(len(x)):
        h = ((h + x[t] * w).abs() * (t - 5) * (t - 5)).sqrt()
        outs.append(h)
    return outs[3] * 2


def steep_at_three(x, w):
    return [((x[t] * w).abs() * (t - 3) * (t - 3)).sqrt() for t in range(len(x))]


def a_second_loop_over_later_items(x, w, v):
    outs, total = steep_at_three(x, w), v
    for t in range(4, len(x)):
        total = total + outs[t]
    return total


def a_list_that_is_whole_only_in_a_log(x, w, v):
    outs = steep_at_three(x, w)
    return outs[1] + paddle.stack(outs).detach().sum(0)


def a_state_that_each_turn_replaces(x, w, v):
    previous = current = None
    for t in range(len(x)):
        previous, current = current, ((x[t] * w).abs() * (t - 3) * (t - 3)).sqrt()
    return previous + current


def a_chain_that_is_detached(x, w, v):
    outs = [x[0] * v]
    for t in range(len(x)):
        outs.append(((x[t] * w).abs() * (t - 3) * (t - 3)).sqrt() + outs[-1].detach())
    return outs[-1] + outs[-2]


@pytest.mark.parametrize(
    "fn",
    [
        a_second_loop_over_later_items,
        a_list_that_is_whole_only_in_a_log,
        a_state_that_each_turn_replaces,
        a_chain_that_is_detached,
        delay_line,
        one_item_of_a_delayed_list,
        one_item_beside_an_infinite_slope,
        an_early_state_before_an_infinite_slope,
    ],
)
def test_turns_that_the_loss_does_not_reach_get_no_gradient(fn):
    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    with sotjit.record() as report:
        for length in (8, 9):
            inputs = leaves([length, 3], [3], [3])
            actual, expected = (
                paddle.grad(each(*inputs).sum(), inputs, allow_unused=True)
                for each in (compiled, fn)
            )
            assert_close(actual, expected)
    assert loops_in(report) == [0, 0]


@pytest.mark.parametrize("order", [iter, reversed])
def test_a_second_loop_that_reads_the_whole_list_is_rolled_too(order):
    def fn(x, w):
        total = 0
        for item in order([row * w for row in x]):
            total = total * 0.5 + item.sin()
        return total.sum()

    compiled = sotjit.symbolic_translate(fn, dynamic=True)
    with sotjit.record() as report:
        for length in (8, 11):
            inputs = leaves([length, 3], [3])
            assert_close(*(paddle.grad(each(*inputs), inputs) for each in (compiled, fn)))
    assert loops_in(report) == [2]


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_loop_too_short_to_reach_an_operand_gives_it_no_gradient(whole_step):
    def chain(x, w, v):
        a, b, c, d = x[0] * w, x[0] * w, x[1] * w, x[1] * v
        for t in range(len(x)):
            out, a, b = a * 2, a * b * w, b * c
            c = d * 2 if t == 0 else c * w
        return out.sum()

    def step(x, w, v):
        loss = (chain if whole_step else forward)(x, w, v)
        return paddle.grad(loss, [w, v], allow_unused=True)

    forward = sotjit.symbolic_translate(chain, dynamic=True)
    compiled = sotjit.symbolic_translate(step, dynamic=True) if whole_step else step
    with sotjit.record() as report:
        for length in (6, 3, 4, 5):
            x, w, v = leaves([length, 3], [3], [3])
            assert_close(compiled(x, w, v), paddle.grad(chain(x, w, v), [w, v], allow_unused=True))
    assert loops_in(report) == [0] * 4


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


def viterbi(x, w):
    score, pointers = x[0], []
    for row in x[1:]:
        paths = score.unsqueeze(2) + w
        pointers.append(paths.argmax(1))
        score = paths.max(1) + row
    tags = [score.argmax(1)]
    for back in reversed(pointers):
        tags.append(back.take_along_axis(tags[-1].unsqueeze(1), 1).squeeze(1))
    return (score * paddle.stack(tags[::-1], 1).sum(1, keepdim=True).astype("float32")).sum()


def with_an_eager_op(x, w):
    h = x[0]
    for row in x:
        h = paddle.tanh(h @ w + row) * paddle.linalg.svdvals(w + row.mean()).mean()
    return h.sum()


def in_float64(x, w):
    h, w = x[0].astype("float64"), w.astype("float64")
    for t in range(len(x)):
        h = paddle.tanh(h @ w + x[t].astype("float64")).floor() * 0.1 + h.sin()
    return h.sum()


def truncated(x, w):
    h, loss = x[0], 0
    for row in x:
        with paddle.no_grad():
            target = paddle.tanh(row @ w)
        h = paddle.tanh(h.detach() @ w + row)
        loss = loss + (h - target).square().mean()
    return loss


def over_ragged_sizes(x, w):
    total = 0
    for t in range(len(x)):
        total = total + (x[: t + 1].mean(0) @ w).sum() * x[t:].max()
    return total


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize(
    "fn", [viterbi, with_an_eager_op, in_float64, truncated, over_ragged_sizes]
)
def test_other_bodies_down_to_one_turn_and_one_row(fn, whole_step):
    compiled = sotjit.symbolic_translate(with_gradients if whole_step else fn, dynamic=True)
    with sotjit.record() as report:
        for length, batch in ((10, 3), (6, 1), (4, 2), (3, 2)):
            args = leaves([length, batch, 4], [4, 4])
            actual = compiled(fn, *args) if whole_step else with_gradients(compiled, *args)
            assert_close(actual, with_gradients(fn, *args))
    assert loops_in(report)[0] and not report.breaks


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"precision": "bf16"}])
def test_inference(options):
    model = MODELS[0](8)
    compiled = sotjit.symbolic_translate(model, dynamic=True, **options)
    with sotjit.record() as report, paddle.no_grad():
        for length in (7, 18):
            x = paddle.randn([2, length, 8])
            assert compiled(x).allclose(model(x), 2e-2 if "precision" in options else 1e-5)
    assert loops_in(report) == [1]


def test_training_with_an_optimizer_follows_eager_once_the_length_has_changed():
    def step(model, optimizer, x):
        loss = train(model, x)
        optimizer.step()
        optimizer.clear_grad()
        return loss

    models = [model := MODELS[0](8), copy.deepcopy(model)]
    optimizers = [paddle.optimizer.SGD(0.5, each.parameters()) for each in models]
    steps = step, sotjit.symbolic_translate(step)
    with sotjit.record() as report:
        for length in (4, 4, 6, 9, 5, 13):
            x = paddle.randn([2, length, 8])
            expected, actual = (f(*args, x) for f, *args in zip(steps, models, optimizers))
            assert_close([actual, *models[1].parameters()], [expected, *model.parameters()])
    assert loops_in(report)[-1] == 1 and sum(loops_in(report)) == 1
    assert not any(x.name == "gradients" for x in report.fragments[-1].reasons)
