"""A saved `while` loop becomes one native call for all sizes, with the branches inside it."""

import concurrent.futures
import signal

import numpy as np
import paddle
import pytest
from paddle.base import core
from paddle.nn.functional import interpolate, softmax
from paddle.static import InputSpec
from saved.exporting import check, config_for, normal, predict, save, save_legacy

import sotjit
from sotjit.backends.native.runtime import _runner
from sotjit.backends.native.runtime.profile import profile
from sotjit.saved import hot_loops, loop_assembly
from sotjit.saved.program import While, calls_in, statements

LIMIT = InputSpec([], "int64")


def native_calls(model, *inputs):
    calls = []
    _runner.set_profiler(lambda labels, _: calls.append(labels))
    try:
        model(*inputs)
    finally:
        _runner.set_profiler(None)
    return len(calls)


def is_one_call(model, x):
    model(x, np.array(200))
    return native_calls(model, x, np.array(3)) == native_calls(model, x, np.array(90))


def zero():
    return paddle.zeros([], "int64")


class Recurrent(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, x, limit):
        h, step = x * 2, zero()
        while step < limit:
            h = (self.linear(h) * 0.5 + x).tanh() + 1 / paddle.shape(x)[0].astype("float32")
            step += 1
        return h, step


def branching(x, limit):
    step, evens = zero(), zero()
    while step < limit:
        if step % 3 == 0:
            x = x.cos() * 0.5
            evens += 1
        else:
            x = x * 0.9 + 0.1
        if step % 2 == 0:
            x = x + 0.25
        step += 1
    return x, evens


def trading_places(x, limit):
    a, b, c, step = x + 1, x * 2, x * 3, zero()
    while step < limit:
        a, b, c = b, a, c * 0.5 + a
        step += 1
    return a, b, c


def nested(x, limit):
    step = zero()
    while step < limit:
        inner = zero()
        while inner < step % 3:
            x = x.sin() * 0.5 + 1
            inner += 1
        x = x * 0.9
        step += 1
    return x


def growing(x, limit):
    step = zero()
    while step < limit:
        x = paddle.concat([x, x[-1:] * 0.5])
        step += 1
    return x


def widening_on_one_side(x, limit):
    step = zero()
    while step < limit:
        y = paddle.concat([x, x]) if step % 2 == 0 else x * 0.5
        x = x * 0.5 + y.mean(0) * 0.25
        step += 1
    return x


def filling(x, limit):
    """As a table model does, but it also reads the old table after the write."""
    table, step = paddle.zeros([paddle.shape(x)[0], 250, 4]), zero()
    while step < limit:
        before = table[:, 3] + table[:, step]
        table[:, step] = x
        x = (x + before + table[:, 3]).sin()
        step += 1
    return table[:, : step + 1], x


def sharing(x, limit):
    """Two names for one state, of which only one is written."""
    table, step = paddle.zeros([250, 4]), zero()
    kept = table + 1
    while step < limit:
        if step % 5 == 0:
            kept = table
        table = paddle.scatter(table, step.reshape([1]), x[:1] + kept.mean(0))
        step += 1
    return table, kept


def forking(x, limit):
    """Two tensors grow from the same one."""
    step, other, first = zero(), x * 2, x * 3
    while step < limit:
        other, x = paddle.concat([x, other[-1:] + 1]), paddle.concat([x, x[-1:].cos(), first[:1]])
        step += 1
    return x, other


def growing_on_one_side(x, limit):
    step, total = zero(), x.sum(0)
    while step < limit:
        if step % 3 == 0:
            x = paddle.concat([x, total[None].sin()])
        total = total * 0.5 + x.mean(0)
        step += 1
    return x, total


def collecting(x, limit):
    rows, step = paddle.tensor.create_array("float32"), zero()
    paddle.tensor.array_write(x, step.reshape([1]), rows)
    while step < limit:
        last = paddle.tensor.array_read(rows, step.reshape([1]))
        paddle.tensor.array_write(last.cos() + x, paddle.tensor.array_length(rows), rows)
        step += 1
    return paddle.stack(rows)


def listing(x, limit):
    rows, step = [x, x * 2, x * 3], zero()
    while step < limit:
        rows.append(paddle.concat(rows[-2:], 1)[:, 2:6].cos())
        rows.append(paddle.stack(rows, 1).mean(1))
        rows.append(rows.pop(0))
        step += 1
    last = rows.pop()
    return paddle.stack(rows, 1), paddle.concat(rows[1:], 0), last


def bounded_by_data(x, limit):
    step = zero()
    while step < limit:
        stop = x[0].argmax() + 1
        x = (x + x[:, :stop].sum(1, keepdim=True)).sin()
        step += 1
    return x


def resampling(x, limit):
    """Its sizes pass through floats."""
    step = zero()
    while step < limit:
        y = interpolate(x[None, None], scale_factor=[1.7, 1.0], mode="bilinear")[0, 0]
        x = (x * 0.5 + y.mean(0) * 0.25).cos()
        step += 1
    return x


def calls_for(*cases):
    return [[normal(rows, 4), np.array(limit)] for rows, limit in cases]


@pytest.fixture
def reports(monkeypatch):
    """What the register machine reports of each of its runs."""
    found, run = [], loop_assembly.AssembledLoop.run
    spy = lambda *args: found.append(run(*args)) or found[-1]
    monkeypatch.setattr(loop_assembly.AssembledLoop, "run", spy)
    return found


LOOPS = [Recurrent, branching, trading_places, nested, growing, widening_on_one_side, filling]
LOOPS += [listing, sharing, forking, growing_on_one_side, collecting, bounded_by_data, resampling]


@pytest.mark.parametrize("model", LOOPS)
def test_a_loop_equals_paddle_and_is_one_call(model, tmp_path, monkeypatch):
    save(model() if model is Recurrent else model, tmp_path, [None, 4], LIMIT)
    calls = calls_for((2, 70), (2, 0), (2, 1), (2, 6), (3, 5), (3, 81), (1, 40), (2, 7))
    check(tmp_path, *calls, tolerance=1e-3)
    loaded = sotjit.load(tmp_path)
    assert is_one_call(loaded, normal(2, 4))
    results = [loaded(*call) for call in calls]
    assert is_one_call(loaded, normal(3, 4))
    monkeypatch.setattr(hot_loops.HotLoop, "run", lambda *_: None)
    np.testing.assert_equal(results, [loaded(*call) for call in calls])


class Decoder(paddle.nn.Layer):
    """Attends to its input, whose keys it computes in each turn, and to a cache that grows."""

    def __init__(self, beams):
        super().__init__()
        self.beams, self.words = beams, paddle.nn.Embedding(11, 16)
        self.seen, self.own, self.head = (
            paddle.nn.Linear(*x) for x in [(4, 16), (16, 48), (16, 11)]
        )

    def step(self, x, tokens, keys, values):
        h = self.words(tokens[:, -1:])
        q, k, v = self.own(h).reshape([0, 1, 6, 8]).transpose([0, 2, 1, 3]).split(3, 1)
        keys, values = paddle.concat([keys, k], 2), paddle.concat([values, v], -2)
        h += (softmax(paddle.matmul(q, keys, transpose_y=True)) @ values).reshape([0, 1, 16])
        seen = self.seen(x)
        h += softmax(paddle.matmul(h, seen, transpose_y=True)) @ seen
        return self.head(h[:, 0]), keys, values

    def forward(self, x, limit):
        none = paddle.clip(paddle.shape(x)[0], 0, 0)
        cache = [paddle.zeros([3, 2, none, 8]) for _ in range(2)]

        def advance(tokens, totals, *cache):
            scores, *cache = self.step(x, tokens, *cache)
            if not self.beams:
                new = scores.argmax(-1, keepdim=True)
                return [paddle.concat([tokens, new], 1), totals + scores.max(-1), *cache]
            totals, best = (totals[:, None] + softmax(scores)).flatten().topk(3)
            tokens, *cache = (paddle.gather(each, best // 11) for each in (tokens, *cache))
            return [paddle.concat([tokens, best[:, None] % 11], 1), totals, *cache]

        start = [paddle.full([3, none + 1], 2, "int64"), paddle.arange(3.0), *cache]
        more = lambda tokens, *_: paddle.shape(tokens)[1] <= limit
        return paddle.static.nn.while_loop(more, advance, start)[:3]


@pytest.mark.parametrize("beams", [False, True])
def test_a_decoder_is_one_executable_for_all_sizes(beams, tmp_path, reports, monkeypatch):
    paddle.seed(0)
    save(Decoder(beams), tmp_path, [None, 4], LIMIT)
    check(tmp_path, *calls_for((5, 40), (5, 0), (5, 1), (9, 30)))
    assert is_one_call(loaded := sotjit.load(tmp_path), normal(5, 4))
    monkeypatch.delattr(loop_assembly.AssembledLoop, "__init__")  # No other can be made.
    with profile() as launches:
        _, _, keys = loaded(normal(7, 4), np.array(400))
    assert reports[-1].turns >= 399
    if not beams:  # A copy in each turn would make 400 times that.
        assert 0 < reports[-1].copied_bytes < 20 * keys.nbytes
        assert not [x for x in launches if x.count("?") > 1 and x.endswith("copy")]


def test_an_invariant_product_runs_once_or_not_at_all(tmp_path):
    def model(x, limit):
        h, step = paddle.ones([4]), zero()
        while step < limit:
            h = (h + paddle.gather(x, limit.reshape([1]) * 0 + 2).T @ x[:1] + 1).sin().mean(0)
            step += 1
        return h

    check(save(model, tmp_path, [None, 4], LIMIT), *calls_for((3, 0), (3, 20)))
    loaded = sotjit.load(tmp_path)
    loop = next(each for each in statements(loaded.program.body) if isinstance(each, While))
    assert "matmul" not in [call.name for call in calls_in(loop.body)]
    np.testing.assert_equal(loaded(normal(2, 4), np.array(0))[0], np.ones(4))
    with pytest.raises(ValueError, match="index"):
        loaded(normal(2, 4), np.array(1))


def test_results_that_are_too_large_in_this_call_stay_in_the_loop(tmp_path):
    def model(x, limit):
        h, step = paddle.ones([1]), zero()
        while step < limit:
            h = ((x @ x.T) * h).sin().mean().reshape([1]) + 1
            step += 1
        return h

    def products(rows):
        with profile() as launches:
            loaded(normal(rows, 4), np.array(3))
        return sum(len(times) for label, times in launches.items() if "matmul" in label)

    check(save(model, tmp_path, [None, 4], LIMIT), *calls_for((9, 3), (1500, 2)))
    loaded = sotjit.load(tmp_path)
    assert [products(rows) for rows in (9, 1400, 1500, 9)] == [1, 1, 3, 1]


def test_a_large_state_is_written_in_place_but_no_input_is(tmp_path, reports):
    def model(table, limit):
        step = zero()
        while step < limit:
            table = paddle.scatter(table, step.reshape([1]), table[step + 1][None] * 2)
            step += 1
        return table

    check(save(model, tmp_path, [None, 4], LIMIT), *calls_for((50_000, 30)))
    assert is_one_call(loaded := sotjit.load(tmp_path), x := normal(50_000, 4))
    with profile() as launches:
        loaded(x, np.array(300))
    assert reports[-1].turns == 300
    assert reports[-1].copied_bytes < 2 * x.nbytes
    assert launches["loop over ?: copy"][1:] == []  # The one is that of the model's output.
    np.testing.assert_equal(x, normal(50_000, 4))


def test_a_table_that_only_the_loop_holds_is_never_copied(tmp_path, reports):
    loaded = sotjit.load(save(filling, tmp_path, [None, 4], LIMIT))
    assert is_one_call(loaded, normal(2, 4))
    assert (reports[-1].turns, reports[-1].copied_bytes) == (90, 0)


def test_a_body_of_repeated_blocks_is_one_call(tmp_path):
    def model(x, limit):
        step = zero()
        while step < limit:
            for _ in range(230):
                x = (x.flip(1) * 0.5).cos()
            step += 1
        return x

    loaded = sotjit.load(save(model, tmp_path, [None, 4], LIMIT))
    assert is_one_call(loaded, x := normal(2, 4))
    (hot,) = loaded._engine.hot_loops.values()
    assert max(len(each.callable.segments) for each in hot.calls) > 1
    expected = model(paddle.to_tensor(x), paddle.to_tensor(1))
    np.testing.assert_allclose(loaded(x, np.array(1))[0], expected.numpy(), 1e-5)


def test_python_finishes_the_turns_that_need_an_eager_op(tmp_path, reports):
    def model(x, limit):
        step = zero()
        while step < limit:
            x, inner = paddle.concat([x, x[-1:].cos()]), zero()
            while inner < 2:
                if step % 20 == 19 and inner == 0:
                    x = x * 0.5 + paddle.unique(x.round()).mean()
                inner += 1
            x = x * 0.99
            step += 1
        return x

    check(save(model, tmp_path, [None, 4], LIMIT), *calls_for((2, 90), (3, 45)))
    assert len({x.exit for x in reports if x.turns > 10}) > 1


def test_a_subscript_beyond_the_table_raises_as_in_paddle(tmp_path):
    loaded = sotjit.load(save(filling, tmp_path, [None, 4], LIMIT))
    assert is_one_call(loaded, x := normal(2, 4))
    with pytest.raises(RuntimeError):
        predict(core.create_predictor(config_for(tmp_path)), x, np.array(251))
    with pytest.raises(ValueError, match="the index 250 is out of range"):
        loaded(x, np.array(251))
    assert is_one_call(loaded, x)


def test_an_assertion_fails_in_a_late_turn(tmp_path):
    def model(x, limit):
        step = zero()
        while step < limit:
            assert step < 250
            x, step = x.cos(), step + 1
        return x

    loaded = sotjit.load(save(model, tmp_path, [None, 4], LIMIT), full_graph=True)
    assert is_one_call(loaded, x := normal(2, 4))
    with pytest.raises(ValueError, match="assertion"):
        loaded(x, np.array(251))


def test_a_side_that_first_runs_late_is_joined_afterwards(tmp_path):
    def model(x, limit):
        step = zero()
        while step < limit:
            x = x.sin() + 1 if step < 100 else x * 0.99
            step += 1
        return x

    save(model, tmp_path, [None, 4], LIMIT)
    check(tmp_path, *calls_for((2, 90), (2, 300), (2, 120)))
    loaded = sotjit.load(tmp_path)
    loaded(normal(2, 4), np.array(300))
    assert is_one_call(loaded, normal(2, 4))


def test_it_follows_a_change_of_the_weights(tmp_path):
    layer, x = Recurrent(), normal(2, 4)
    save(layer, tmp_path, [None, 4], LIMIT)
    loaded = sotjit.load(tmp_path)
    assert is_one_call(loaded, x)
    for parameter in (*loaded.parameters(), *layer.parameters()):
        parameter.set_value(paddle.full_like(parameter, 0.1))
    expected = Recurrent.forward(layer, paddle.to_tensor(x), paddle.to_tensor(5))[0]
    np.testing.assert_allclose(loaded(x, np.array(5))[0], expected.numpy(), 1e-5, 1e-5)


def test_threads_share_it(tmp_path):
    loaded = sotjit.load(save(growing_on_one_side, tmp_path, [None, 4], LIMIT))
    calls = calls_for((2, 300), (3, 301), (2, 77), (5, 90))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda call: loaded(*call), calls * 5)]
    np.testing.assert_equal(results, [loaded(*call) for call in calls] * 5)


def test_a_bad_index_in_a_late_turn_raises(tmp_path):
    def model(x, limit):
        total, step = x[0] * 0, zero()
        while step < limit:
            total += paddle.gather(x, step.reshape([1])).sum(0)
            step += 1
        return total

    loaded = sotjit.load(save(model, tmp_path, [300, 4], LIMIT), full_graph=True)
    assert is_one_call(loaded, x := normal(300, 4))
    with pytest.raises((ValueError, IndexError), match="index"):
        loaded(x, np.array(301))
    np.testing.assert_allclose(loaded(x, np.array(300))[0], x.sum(0), 1e-4, 1e-4)


@pytest.mark.parametrize("model", [branching, growing])
def test_a_signal_ends_an_endless_loop(model, tmp_path):
    def expire(*_):
        raise KeyboardInterrupt

    loaded = sotjit.load(save(model, tmp_path, [None, 4], LIMIT))
    assert is_one_call(loaded, x := normal(2, 4))
    before = signal.signal(signal.SIGVTALRM, expire)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            loaded(x, np.array(2**60))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert is_one_call(loaded, x)


def test_the_loop_of_an_old_program(tmp_path):
    def build():
        x, limit = paddle.static.data("x", [None, 4]), paddle.static.data("limit", [], "int64")
        _, y = paddle.static.nn.while_loop(
            lambda step, _: step < limit,
            lambda step, y: (step + 1, y + x),
            [zero(), x * 2],
        )
        return [x, limit], [y]

    loaded, x = sotjit.load(save_legacy(build, tmp_path, legacy_format=True)), normal(2, 4)
    assert is_one_call(loaded, x)
    for limit in (0, 1, 4):
        np.testing.assert_allclose(loaded(x, np.array(limit))[0], x * (2 + limit), 1e-5)
