"""Equal calls are interpreted only twice, and the others still get their own guards.

The self-check also traces each of these without summaries, and compares graphs and guards.
"""

import collections
import sys

import paddle
import pytest
from paddle import nn
from support.case_values import ramp
from support.tracing import check, jit, same

import sotjit
from sotjit.interpreter.eval_loop import Interpreter

SCALE = 2.0


@pytest.fixture
def entered(monkeypatch):
    """How often each function was interpreted."""
    monkeypatch.setenv("SOTJIT_SELF_CHECK", "0")
    counts, enter = collections.Counter(), Interpreter.enter

    def counting(self, invocation, resumable):
        counts[invocation.code.co_qualname] += 1
        return enter(self, invocation, resumable)

    monkeypatch.setattr(Interpreter, "enter", counting)
    return counts


class Block(nn.Layer):
    shift = 0.5

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1D(4)
        self.linear.bias.set_value(ramp(4))
        self.options, self.squash = {"gain": 1.5}, paddle.tanh

    def forward(self, x, bias=0.25):
        y = self.norm(self.linear(x)) * self.options["gain"]
        return self.squash(y * SCALE + self.shift + bias)


def stack(depth=8):
    model = nn.Sequential(*(Block() for _ in range(depth))).eval()
    model(ramp(3, 4))  # Batch norm's first call changes one of its attributes.
    return model


def test_the_work_follows_the_distinct_code(entered):
    report = check(stack(30), ramp(3, 4))
    assert len(report.graphs[0].nodes) == 30 * 7
    assert 0 < entered["Block.forward"] <= 4


def in_float32(x):
    with paddle.amp.auto_cast(False):
        return x * 2 + 1


def often_in_float32(x):
    for _ in range(12):
        x = in_float32(x)
    return x


def test_a_call_that_restores_a_mode_is_replayed(entered):
    check(often_in_float32, ramp(3))
    assert 0 < entered["in_float32"] <= 4


def test_a_replayed_call_leaves_the_mode_around_it():
    state = sys.modules[paddle.amp.amp_guard.__module__].amp_state

    def nested(x):
        x, before = often_in_float32(x), state()
        with paddle.amp.auto_cast(False, dtype="bfloat16"):
            x, inside = often_in_float32(x), state()["dtype"]
        return often_in_float32(x), before, inside, state()

    check(nested, ramp(3))
    assert state() is None


def test_a_replayed_op_keeps_its_line():
    nodes = check(stack(), ramp(3, 4)).graphs[0].nodes
    places = [(node.name, node.filename, node.lineno) for node in nodes]
    assert places == places[:7] * 8 and places[0][1] == __file__


def hook(block):
    block.register_forward_post_hook(lambda layer, inputs, output: -output)


CHANGES = {
    "attribute": lambda block: setattr(block, "squash", paddle.sin),
    "item": lambda block: block.options.update(gain=-3.0),
    "shadowed class attribute": lambda block: setattr(block, "shift", 4.0),
    "sublayer": lambda block: setattr(block, "linear", nn.Identity()),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "hook": hook,
    "own forward": lambda block: setattr(block, "forward", lambda x: x + 1),
    "class": lambda block: setattr(block, "__class__", type("Other", (Block,), {"shift": -2.0})),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_one_layer_that_differs_is_seen(change, when):
    model, x = stack(), ramp(3, 4)
    compiled, first = jit(model), model(x)
    if when == "after":
        assert same(compiled(x), first)
    change(model[6])
    with sotjit.record() as report:
        assert same(compiled(x), model(x)) and not same(model(x), first)
    assert (len(report.graphs), report.breaks) == (1, [])


def test_what_all_layers_share_is_guarded(monkeypatch):
    model, x = stack(), ramp(3, 4)
    compiled, results = jit(model), []
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", -1.0),
        lambda: monkeypatch.setattr(Block, "shift", 0.1),
        lambda: monkeypatch.setattr(Block.forward, "__defaults__", (-0.7,)),
    ):
        change()
        results.append(compiled(x))
        assert same(results[-1], model(x))
    assert not any(map(same, results, results[1:]))


def test_a_change_between_equal_calls_is_seen():
    settings = {"gain": 1.0}

    def step(x):
        return paddle.tanh(x * settings["gain"] + 1) - x / 2

    def run(x):
        settings["gain"] = 1.0
        for turn in range(10):
            x = step(x)
            if turn == 5:
                settings["gain"] = -2.0
        return x

    check(run, ramp(3, 4))


def test_effects_happen_in_each_call():
    def step(x, log):
        log.append(len(log))
        return paddle.tanh(x + 1) * 2 - x

    def run(x, log):
        for _ in range(6):
            x = step(x, log)
        return x

    check(run, ramp(3, 4), [])


def test_arguments_that_are_one_object_are_told_apart():
    def step(a, b):
        return paddle.tanh(a * 2 + 1) + b if a is b else paddle.tanh(a * 3 + 1) - b

    def run(x):
        y = x + 1
        for pair in range(10):
            x = step(x, x if pair in (4, 7) else y)
        return x

    check(run, ramp(3, 4))


def test_what_a_rule_reads_of_an_argument_is_not_taken_for_all():
    def step(x, weight):
        return paddle.tanh(x * gains[weight.name] + weight)

    def run(x, weights):
        for weight in weights:
            x = step(x, weight)
        return x

    weights = [nn.Linear(4, 4).bias for _ in range(6)]
    gains = {weight.name: k + 0.5 for k, weight in enumerate(weights)}
    with sotjit.record() as report:
        assert same(jit(run)(ramp(3, 4), weights), run(ramp(3, 4), weights))
    assert (len(report.graphs), report.breaks) == (1, [])


def test_each_call_gives_containers_of_its_own():
    def step(x):
        return [paddle.tanh(x * 2 + 1), {"same": x}]

    def run(x):
        results = [step(x + 1) for _ in range(6)]
        results[4].append(0)
        results[4][1]["other"] = 1
        return results

    check(run, ramp(3, 4))


def test_writes_draws_and_modes_are_repeated():
    def step(x):
        x.add_(paddle.rand(x.shape) * 2 + 1)
        return x

    def scaled(x):
        return paddle.tanh(x * 2 + 1) * 3

    def run(x, leaf):
        for _ in range(6):
            step(x)
        results = [scaled(leaf) for _ in range(4)]
        with paddle.no_grad():
            return x, results, [scaled(leaf) for _ in range(4)]

    leaf = ramp(3, 4)
    leaf.stop_gradient = False
    check(run, ramp(3, 4), leaf)


def test_a_break_needs_no_second_trace(entered):
    def run(model, x):
        y = model(x)
        return y + 1 if y.sum() > 0 else y - 1

    check(run, stack(1), ramp(3, 4), graphs=2, breaks=1)
    assert entered["Block.forward"] == 1


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("key", [lambda x: x, id], ids=["itself", "id"])
def test_a_tensor_that_serves_as_a_key_is_told_from_its_like(key, is_given):
    tags = {}

    def step(x):
        return paddle.tanh(x * 2 + 1) + (5 if key(x) in tags else 0)

    def run(x, given):
        tensors = given or [x + k for k in range(7)]
        tags[key(tensors[5])] = None
        results = [step(y) for y in tensors]
        tags.clear()
        return paddle.stack(results)

    args = ramp(3, 4), [ramp(3, 4) + k for k in range(7 * is_given)]
    with sotjit.record() as report:
        assert same(jit(run)(*args), run(*args))
    assert (len(report.graphs), report.breaks) == (1, [])


def test_a_leaf_that_is_written_between_equal_calls_is_asked_again():
    def step(x, y):
        return paddle.tanh(y * 2 + 1) + (5 if x.is_leaf else 0)

    def run(x, y, weight):
        results = [step(x, y) for _ in range(4)]
        x.add_(weight)
        return paddle.stack([*results, step(x, y)])

    y, weight = ramp(3, 4), ramp(3, 4)
    weight.stop_gradient = False
    with sotjit.record() as report:
        assert same(jit(run)(ramp(3, 4), y, weight), run(ramp(3, 4), y, weight))
    assert len(report.breaks) == 1
