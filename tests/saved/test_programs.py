"""What a saved program may hold, against Paddle's predictor."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import InputSpec
from saved.exporting import assert_close, check, normal, save, save_legacy, small, static_mode

import sotjit
from sotjit.directives import graph_breaks


def test_one_compile_serves_all_sizes_down_to_one(tmp_path):
    shapes = [(1, 3, 8, 12), (5, 3, 30, 6), (2, 3, 2, 2), (1, 3, 64, 2)]
    stats = check(small(tmp_path), *([normal(*shape)] for shape in shapes))
    assert (stats.translations, stats.breaks, stats.eager_ops) == (1, 0, 0)


def test_arithmetic_on_shapes_folds_into_the_symbols(tmp_path):
    def model(x):
        n, c, h, w = paddle.shape(x)
        cells = x.reshape([n, c, h // 2, 2, w]).mean(3).reshape([n * c, -1])
        ramp = paddle.arange(h * w + 1).astype("float32")[1:]
        grown = F.interpolate(x, paddle.shape(x)[2:] * 2 + 1, mode="bilinear")
        return cells, paddle.full([n, w - 1], 2.5), x.flatten(2) + ramp, grown, x[:, :, : h - 1]

    save(model, tmp_path, [None, 2, None, None])
    stats = check(
        tmp_path, *([normal(n, 2, h, w)] for n, h, w in [(2, 4, 3), (1, 6, 5), (3, 2, 9)])
    )
    assert (stats.translations, stats.breaks, stats.eager_ops) == (1, 0, 0)


def test_an_open_size_of_one_broadcasts_and_squeezes(tmp_path):
    def model(x, y):
        return x + y, y.expand(paddle.shape(x + y))

    save(model, tmp_path, [None, None], [None, None])
    shapes = [(1, 1, 1, 1), (3, 4, 3, 4), (3, 4, 1, 4), (1, 4, 3, 1), (5, 2, 1, 2), (2, 2, 2, 2)]
    stats = check(tmp_path, *([normal(a, b), normal(c, d)] for a, b, c, d in shapes))
    assert (stats.translations, stats.eager_ops) == (3, 0)


def test_branches_and_loops(tmp_path):
    def model(x, limit):
        if x.sum() > 0:
            x = x.tanh()
        else:
            x = x * x + 1
        table, step = paddle.zeros([paddle.shape(x)[0], 9, 4]), paddle.zeros([], "int64")
        while step < limit:
            x = x * 0.5 + x.mean()
            table[:, step] = x
            step += 1
        return table[:, :step], x

    save(model, tmp_path, [None, 4], InputSpec([], "int64"))
    data = [(abs(normal(2, 4)), 3), (-abs(normal(3, 4)), 9), (abs(normal(1, 4)), 5)]
    stats = check(tmp_path, *([x, np.array(limit)] for x, limit in data))
    assert stats.graphs <= 6 and stats.eager_ops == 0 and stats.cache_hits > 17


def test_a_loop_that_collects_tensors_in_a_list(tmp_path):
    def model(x, limit):
        found, step = [], paddle.zeros([1], "int64")
        while step < limit:
            x = x.sin() + 1
            found.append(x)
            step += 1
        return paddle.concat(found, 1), found[0], len(found)

    save(model, tmp_path, [None, 4], InputSpec([1], "int64"))
    assert check(tmp_path, *([normal(n, 4), np.array([n + 1])] for n in (1, 3))).native_ops > 3


def test_sizes_that_data_decides_become_symbols_after_a_break(tmp_path):
    def model(x):
        picked = paddle.gather_nd(x, paddle.nonzero(x > 0))
        return picked.exp(), paddle.ones([(x > 0).sum() + 1])

    save(model, tmp_path, [None])
    stats = check(tmp_path, *([normal(n)] for n in (9, 20, 31, 40)))
    assert (stats.translations, stats.breaks) == (3, 2)
    check(tmp_path, [-abs(normal(5))])
    with pytest.raises(sotjit.GraphBreakError, match="nonzero"):
        sotjit.load(tmp_path, full_graph=True)(normal(5))


def test_an_op_without_a_lowering_runs_as_paddles_kernel(tmp_path):
    def model(x):
        return paddle.i0e(x.abs() + 1) * 2

    stats = check(save(model, tmp_path, [None, 3]), [normal(2, 3)], [normal(5, 3)])
    assert (stats.translations, stats.eager_ops) == (1, 1)


def test_writes_in_place_change_no_input_weight_or_earlier_result(tmp_path):
    def model(x):
        before = x * 2
        x[0] = 7.0
        x[1:, ::2] = before[:-1, :2]
        return x, before

    assert check(save(model, tmp_path, [None, 4]), [normal(3, 4)]).eager_ops == 0
    model, x = sotjit.load(tmp_path), normal(3, 4)
    first = model(x)
    model(x + 1)
    assert_close([x, *first], [normal(3, 4), *model(x)], tolerance=0)


def test_an_old_program(tmp_path):
    def build():
        x = paddle.static.data("x", [None, 3, 8, None])
        y = paddle.static.nn.batch_norm(paddle.static.nn.conv2d(x, 4, 3), "relu", is_test=True)
        y = paddle.static.nn.fc(y.mean(3), 5)
        paddle.static.create_parameter([2], "float32")
        return [x], [y]

    save_legacy(build, tmp_path)
    stats = check(tmp_path, [abs(normal(1, 3, 8, 5))], [-abs(normal(2, 3, 8, 9))])
    assert stats.native_ops > 6 and stats.eager_ops == 0


@pytest.mark.parametrize("options", [{"backend": "eager"}, {"dynamic": False}, {"freeze": False}])
def test_the_options_of_the_decorator_apply(tmp_path, options):
    stats = check(small(tmp_path), [normal(1, 3, 4, 4)], [normal(2, 3, 6, 4)], **options)
    assert stats.translations == 1 + ("dynamic" in options)
    assert (stats.native_ops == 0) == ("backend" in options)


def test_past_the_limit_of_translations_it_runs_eagerly_and_says_so(tmp_path, monkeypatch):
    def model(x):
        return x * 2

    monkeypatch.setattr(graph_breaks, "MAX_FRAGMENTS", 2)
    model = sotjit.load(save(model, tmp_path, [None]), dynamic=False)
    with sotjit.record() as report, pytest.warns(sotjit.SotjitWarning, match="compiled 2 times"):
        for n in range(1, 6):
            assert_close(model(normal(n)), [normal(n) * 2])
    assert len(report.graphs) == 2 and len(report.fallbacks) == 1


def test_a_program_in_memory_also_while_in_static_mode():
    main, startup = paddle.static.Program(), paddle.static.Program()
    with static_mode(), paddle.static.program_guard(main, startup):
        x, y = paddle.static.data("x", [None, 4]), paddle.static.data("y", [None, 2])
        hidden = paddle.nn.Linear(4, 2)(x)
        loss = paddle.incubate.identity_loss((hidden - y) ** 2, "mean")
        with pytest.raises(ValueError, match="has no value; run the startup program"):
            sotjit.load(main, fetch_list=[loss])
        (executor := paddle.static.Executor("cpu")).run(startup)
        feed = {"x": normal(3, 4), "y": normal(3, 2)}
        expected = executor.run(main, feed, [loss, hidden])
        sotjit.reset()
        model = sotjit.load(main, feed_list=[y, "x"], fetch_list=[loss, hidden])
        assert_close(model(feed["y"], feed["x"]), expected)
        assert not paddle.in_dynamic_mode()
    assert model.input_names == ["y", "x"] and sotjit.stats().eager_ops == 0
    assert_close(sotjit.load(main, feed_list=[x], fetch_list=[hidden])(feed["x"]), expected[1:])
    with pytest.raises(ValueError, match="need the input 'y'"):
        sotjit.load(main, feed_list=[x], fetch_list=[loss])


def test_a_program_that_trains_is_refused():
    main = paddle.static.Program()
    with static_mode(), paddle.static.program_guard(main, paddle.static.Program()):
        loss = paddle.nn.Linear(4, 2)(paddle.static.data("x", [None, 4])).mean()
        paddle.optimizer.SGD().minimize(loss)
    with pytest.raises(NotImplementedError, match="sotjit cannot run the program"):
        sotjit.load(main, fetch_list=[loss])
