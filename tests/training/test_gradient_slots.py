"""`.grad` keeps eager's identity, aliasing, shape, flag and hooks through a compiled step."""

import os
import random

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from training.following import data

import sotjit
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.autograd import leaf_state
from sotjit.semantics.paddle.autograd import stored_gradients


def leaf(seed=0, *shape):
    tensor = data(seed, *(shape or [3]))
    tensor.stop_gradient = False
    return tensor


def seen(value):
    if isinstance(value, list | tuple):
        return [seen(each) for each in value]
    if not isinstance(value, paddle.Tensor):
        return value
    if not value._is_initialized():
        return "released"
    numbers = pytest.approx(value.numpy().ravel()[:64].tolist(), rel=1e-4, abs=1e-5)
    return list(value.shape), value.dtype, value.stop_gradient, numbers


def compare(program, breaks=False, backend="native", dynamic=None):
    """`program(jit)` gives what to compare. `breaks` may be None, for either."""
    sotjit.reset()
    expected = seen(program(lambda function: function))
    with sotjit.record() as report:
        found = program(sotjit.symbolic_translate(backend=backend, dynamic=dynamic))
    assert_equal(found, expected)
    if breaks is not None:
        assert report.graphs and bool(report.breaks) == breaks and not report.fallbacks, str(report)
    return report


def assert_equal(found, expected):
    if isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(found, paddle.Tensor) and found._is_initialized():
        values = np.ravel(found.numpy())[:64].tolist()
        assert (list(found.shape), found.dtype, found.stop_gradient, values) == expected
    else:
        assert seen(found) == expected


def test_a_gradient_that_has_gone_between_two_guards_is_not_read():
    assert leaf_state.is_readable() and stored_gradients.is_held(leaf()) is False


def test_this_paddles_autograd_can_be_read():
    assert leaf_state.is_readable()


def test_without_that_a_backward_pass_is_left_to_paddle(monkeypatch):
    monkeypatch.setattr(leaf_state, "is_readable", lambda: False)
    compare(kept_gradients_stay, breaks=True)


def kept_gradients_stay(jit):
    w, kept = leaf(), []
    backward = jit(lambda x: (w * x).sum().backward())
    for k in range(3):
        w.clear_gradient()
        backward(data(k, 3))
        kept.append(w.grad)
    return kept


def a_cleared_gradient_is_an_input(jit):
    w = leaf()

    @jit
    def step(x, previous):
        w.clear_gradient()
        (w * x).sum().backward()
        return w.grad.detach() + previous

    (w * 2).sum().backward()
    return [step(data(k, 3), view(w.grad.detach())) for k, view in enumerate(VIEWS)]


VIEWS = (lambda g: g * 1), (lambda g: g), (lambda g: g.reshape([3])), (lambda g: g * 1)


def what_was_written_after_clearing_is_ignored(jit):
    w = leaf()
    (w * 2).sum().backward()
    w.clear_gradient()
    w.grad = paddle.ones([3])
    held = w.grad
    jit(lambda x: (w * x).sum().backward())(data(1, 3))
    return held, w.grad


def assignment_keeps_the_mark(jit):
    w = leaf()

    @jit
    def assign(x):
        (w * x).sum().backward()
        w.clear_gradient()
        w.grad = x

    assign(data(1, 3))
    before = w.grad.detach().clone()
    (w * 2).sum().backward()
    return before, w.grad


def a_released_gradient_leaves_its_flag(jit):
    w = leaf()
    jit(lambda: ((w * w).sum().backward(), w.clear_gradient(False)))()
    return jit(lambda x: setattr(w, "grad", x) or w.grad.detach() * 1)(data(1, 3)), w.grad


def the_tensor_is_resized(jit):
    w, found = leaf(), []
    step = jit(lambda: ((w * w).sum().backward(), w.clear_gradient()))
    for size in (3, 3, 5, 2):
        w.data, w.stop_gradient = data(size, size), False
        step()
        found.append(w.grad.detach().clone())
    return found


def clearing_twice_with_a_look_between(jit):
    w = leaf()
    step = jit(lambda: (w.clear_gradient(), w.grad.detach() + 1, (w * w).sum().backward())[1])
    (w * 2).sum().backward()
    return step(), step(), w.grad


class Doubled(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 2


class Custom(PyLayer):
    @staticmethod
    def forward(ctx, rule, x, y):
        ctx.rule = rule
        return x + y

    @staticmethod
    def backward(ctx, g):
        return ctx.rule(g)


@pytest.mark.parametrize("shared", ["twice", "an input", "kept", "nothing"])
def test_a_pylayers_gradient_shares_memory_as_in_eager(shared):
    def program(jit):
        a, b, given, kept = leaf(), leaf(1), data(2, 3), []
        rule = {
            "twice": lambda g: (g, g),
            "an input": lambda g: (given, g),
            "kept": lambda g: (kept.append(g * 2) or kept[-1], g),
            "nothing": lambda g: (g * 2, g),
        }[shared]
        jit(lambda: Custom.apply(rule, a, b).square().sum().backward())()
        a.clear_gradient()
        return a.grad, b.grad, given, kept

    compare(program, breaks=shared != "nothing")


def a_pylayers_gradient_keeps_its_flag(jit):
    losses = (
        lambda w: Doubled.apply(w),
        lambda w: Doubled.apply(w * 1),
        lambda w: Doubled.apply(w) * w,
        lambda w: Doubled.apply(w) + Doubled.apply(w),
    )
    leaves = [leaf() for _ in losses]
    jit(lambda: [loss(w).sum().backward() for loss, w in zip(losses, leaves)])()
    return [w.grad for w in leaves]


@pytest.mark.parametrize(
    "program",
    [
        kept_gradients_stay,
        a_cleared_gradient_is_an_input,
        what_was_written_after_clearing_is_ignored,
        assignment_keeps_the_mark,
        a_released_gradient_leaves_its_flag,
        the_tensor_is_resized,
        clearing_twice_with_a_look_between,
        a_pylayers_gradient_keeps_its_flag,
    ],
)
def test_it_needs_no_break(program):
    compare(program)


@pytest.mark.parametrize("size", [3, 2**18])
@pytest.mark.parametrize("hold", [lambda g: g, lambda g: g[1:], lambda g: None])
def test_a_whole_step_leaves_a_held_gradient_alone(size, hold):
    def program(jit):
        w, kept = leaf(0, size), []
        step = jit(lambda: ((w * w).sum().backward(), w.clear_gradient()))
        for _ in range(3):
            step()
            kept.append(w.grad.detach().clone())
            w.grad = paddle.ones([size])
            kept.append(hold(w.grad.detach()))
        return kept

    compare(program)


@pytest.mark.parametrize("to_zero", [True, False])
def test_a_gradient_that_is_returned_after_clearing_is_the_slots(to_zero):
    def program(jit):
        w = leaf()

        @jit
        def step():
            (w * w).sum().backward()
            held = w.grad
            w.clear_gradient(to_zero)
            return held

        held = step()
        before = held._is_initialized()
        w.grad = paddle.ones([3])
        return before, held

    compare(program, breaks=True)


@pytest.mark.parametrize("change", [lambda w: w.detach_(), lambda w: None])
@pytest.mark.parametrize("kind", ["register_hook", "_register_backward_hook"])
def test_a_hook_is_seen_whenever_it_was_added(change, kind):
    def program(jit):
        w, calls = leaf(), []
        backward = jit(lambda: (w * w).sum().backward())
        backward()
        change(w)
        w.stop_gradient = False
        getattr(versions.new_handle(w), kind)(lambda *_: calls.append(1))
        backward()
        return w.grad, calls

    compare(program, breaks=True)


SETTINGS = {"scale": 1.0}
SCALE = 1.0


class Scaled(nn.Layer):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.scale, self.offset = 1.0, paddle.zeros([3])

    def forward(self, x, options):
        scale = self.scale * self.shared * SETTINGS["scale"] * SCALE * options["scale"]
        return ((x + self.offset) * scale).tanh()


def set_global(layer, options):
    global SCALE
    SCALE = 2.0


CHANGES = {
    "attribute": lambda layer, options: setattr(layer, "scale", 2.0),
    "class": lambda layer, options: setattr(Scaled, "shared", 2.0),
    "dict": lambda layer, options: SETTINGS.update(scale=2.0),
    "global": set_global,
    "argument": lambda layer, options: options.update(scale=2.0),
    "buffer": lambda layer, options: layer.offset.add_(paddle.ones([3])),
    "nothing": lambda layer, options: layer.clear_gradients(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_recompute_sees_the_state_of_the_backward_pass(change):
    def program(jit):
        global SCALE
        Scaled.shared = SETTINGS["scale"] = SCALE = 1.0
        w, layer = leaf(), Scaled()

        @jit
        def step():
            options, losses = {"scale": 1.0}, []
            losses.append(recompute(layer, w * 1, options).sum())
            CHANGES[change](layer, options)
            losses[0].backward()

        step()
        return w.grad

    compare(program, breaks=change != "nothing")


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_unused_result_of_recompute_gives_zeros(is_whole):
    def program(jit):
        w, v = leaf(0), leaf(1)
        both = lambda: recompute(lambda x: (x * 2, v * 2), w)
        jit(lambda: both()[0].backward())() if is_whole else jit(both)()[0].backward()
        return w.grad, v.grad

    compare(program, breaks=True)


# Each acts on a leaf `w`, with another leaf `v`, a constant `x` and a list `kept`.
EVENTS = [
    *["(w * x).sum().backward()", "(w * v + w).sum().backward()", "(w + v).sum().backward()"] * 2,
    *["w.clear_gradient()"] * 4,
    "w.clear_gradient(False)",
    "w.grad = None" if versions.GRAD_TAKES_NONE else "w.clear_gradient(False)",
    "w.grad = x",
    "w._unset_fake_empty()",
    "Doubled.apply(w).sum().backward()",
    "(w.sign() * v).sum().backward()",
    "if w.grad is not None: kept.append(w.grad)",
    "if w.grad is not None: kept.append(w.grad.detach())",
    "if w.grad is not None: kept.append(w.grad.detach()[1:])",
    "if w.grad is not None: kept.append(w.grad.detach() * 2)",
    "if w.grad is not None: kept.append(w.grad.stop_gradient)",
    "if w.grad is not None: w.grad.detach().add_(x)",
    "if w.grad is not None: v.grad = w.grad",
    "kept.append(w.grad is None)",
]


def random_program(seed):
    draw = random.Random(seed)
    parts = []
    for _ in range(3):
        lines = []
        for _ in range(draw.randint(1, 5)):
            lines += draw.choice(["w, v = a, b"] * 2 + ["w, v = b, a"]), draw.choice(EVENTS)
        parts.append("def part(a, b, x, kept):\n    " + "\n    ".join(lines))
    calls = [(draw.randrange(3), draw.random() < 0.7) for _ in range(7)]
    print(*parts, calls, sep="\n")

    def program(jit):
        functions = []
        for source in parts:
            exec(source, names := {"Doubled": Doubled})
            functions.append((names["part"], jit(names["part"])))
        a, b, kept, states = leaf(0), leaf(1), [], []
        for number, (which, is_compiled) in enumerate(calls):
            functions[which][is_compiled](a, b, data(number, 3), kept)
            states += [g if g is None else g.detach().clone() for g in (a.grad, b.grad)]
        return kept, states, a.grad, b.grad

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("SOTJIT_FUZZ_EXAMPLES") or 40)))
def test_random_events(seed):
    compare(random_program(seed), breaks=None, backend="native" if seed % 2 else "eager")


def test_a_cleared_gradient_is_read_before_an_optimizers_first_step():
    w = paddle.create_parameter([], "float32")
    optimizer = paddle.optimizer.SGD(0.1, parameters=[w])

    @sotjit.symbolic_translate
    def step():
        optimizer.clear_grad()
        cleared = w.grad + 1
        (w * 3).backward()
        optimizer.step()
        return cleared, w.grad

    (w * 2).backward()
    with sotjit.record() as report:
        assert [x.item() for x in step()] == [1, 3]
    assert report.graphs and not report.fallbacks


def test_gradients_accumulate_with_dynamic_sizes():
    def program(jit):
        paddle.seed(0)
        layer = nn.Linear(4, 3)
        step = jit(lambda x: layer(x).square().sum().backward())
        for rows in (2, 3, 4):
            step(data(rows, rows, 4))
        return [x.grad for x in layer.parameters()]

    compare(program, dynamic=True)


def test_one_optimizer_step_serves_whichever_parameters_were_reached():
    def program(jit):
        weights = [leaf(seed) for seed in range(3)]
        optimizer = paddle.optimizer.SGD(0.1, weights)
        sum(weights).sum().backward()
        optimizer.step()

        @jit
        def update(clears):
            optimizer.step()
            if clears:
                optimizer.clear_grad()

        for turn in range(16):
            for k, weight in enumerate(weights):
                if turn >> k & 1:
                    (weight * weight).sum().backward()
            update(turn % 3 != 0)
        return [(x, x.grad) for x in weights]

    assert len(compare(program).graphs) == 2
