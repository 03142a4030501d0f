"""`set_num_threads`, for functions, saved models and forked children."""

import concurrent.futures
import ctypes
import os
import platform

import numpy as np
import paddle
import paddle.inference
import pytest
from saved.exporting import assert_close, normal, predict, small
from support.processes import in_a_fork
from support.systems import C_LIBRARY, IS_WINDOWS

import sotjit
from sotjit.backends.native import compiler
from sotjit.backends.native.runtime import threads

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
IMAGE = normal(2, 3, 4, 6)


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.setenv("SOTJIT_NUM_THREADS", "1")
    monkeypatch.setattr(threads, "_chosen", None)
    sotjit.reset()
    yield
    sotjit.reset()


@pytest.fixture
def compiles(monkeypatch):
    """A list with an item for each graph that is compiled."""
    seen, target_for = [], compiler.target_for
    monkeypatch.setattr(compiler, "target_for", lambda x: seen.append(x) or target_for(x))
    return seen


@pytest.fixture
def folder(tmp_path, empty_cache):
    return small(tmp_path)


def wave(x):
    return paddle.sin(x) * 3 + 1


def threads_started_by(function, *args):
    before = len(os.listdir("/proc/self/task"))
    function(*args)
    return len(os.listdir("/proc/self/task")) - before


def test_it_wins_over_the_variable():
    assert sotjit.get_num_threads() == 1
    sotjit.set_num_threads(np.int64(3))
    assert sotjit.get_num_threads() == 3 and type(sotjit.get_num_threads()) is int


@pytest.mark.parametrize(
    ("value", "error"),
    [(x, ValueError) for x in (0, -1, 1025)] + [(x, TypeError) for x in (2.0, "2", True, None)],
)
def test_a_bad_value_changes_nothing(value, error):
    with pytest.raises(error, match=f"the number of threads must be .*, not {value!r}"):
        sotjit.set_num_threads(value)
    assert sotjit.get_num_threads() == 1


def test_a_function_is_compiled_once_for_all_numbers(compiles):
    compiled, x = sotjit.symbolic_translate(wave), paddle.rand([300, 1000])
    for count in (1, 1, 3, 3, 1):
        sotjit.set_num_threads(count)
        assert paddle.allclose(compiled(x), wave(x))
    assert len(compiles) == 1


def test_decorated_code_may_set_and_get_it():
    @sotjit.symbolic_translate
    def function(x, count):
        before = sotjit.get_num_threads()
        sotjit.set_num_threads(count)
        return (x + 1).item(), before, sotjit.get_num_threads()

    results = [function(paddle.ones([1]), count) for count in (2, 2, 3)]
    assert results == [(2, 1, 2), (2, 2, 2), (2, 2, 3)]
    assert sotjit.stats().graphs and not sotjit.stats().fallbacks


def test_a_backward_pass_outlives_a_change():
    x = paddle.rand([300, 1000])
    x.stop_gradient = False
    y = sotjit.symbolic_translate(wave)(x)
    sotjit.set_num_threads(3)
    y.sum().backward()
    assert paddle.allclose(x.grad, 3 * paddle.cos(x), atol=1e-5)


def test_one_entry_of_the_disk_cache_serves_all_numbers(folder, compiles):
    expected = sotjit.load(folder)(IMAGE)
    for count in (3, 1, 2):
        sotjit.set_num_threads(count)
        assert_close(sotjit.load(folder)(IMAGE), expected)
    assert len(compiles) == 1


@pytest.mark.parametrize(("has_its_own", "expected"), [(True, [0, 0]), (False, [1, 1])])
def test_a_predictor_follows_it_unless_it_has_its_own(tmp_path, has_its_own, expected):
    x, spec = normal(300, 1000), paddle.static.InputSpec([300, 1000])
    paddle.jit.save(paddle.jit.to_static(wave, [spec], full_graph=True), str(tmp_path / "wave"))
    sotjit.install()
    try:
        config = paddle.inference.Config(str(tmp_path / "wave.json"), "")
        if has_its_own:
            config.set_cpu_math_library_num_threads(1)
        predictor = paddle.inference.create_predictor(config)
    finally:
        sotjit.uninstall()
    predict(predictor, x)

    def started(count):
        sotjit.set_num_threads(count)
        return threads_started_by(predict, predictor, x)

    assert in_a_fork(lambda: [started(2), started(3)]) == expected


def test_a_forked_child_works_alone_until_it_asks_for_more():
    compiled, x = sotjit.symbolic_translate(wave), paddle.rand([300, 1000])
    sotjit.set_num_threads(4)
    expected = compiled(x).numpy()

    def child():
        seen = [(sotjit.get_num_threads(), threads_started_by(compiled, x))]
        for count in (1, 3):
            sotjit.set_num_threads(count)
            seen.append((sotjit.get_num_threads(), threads_started_by(compiled, x)))
        return seen, np.allclose(compiled(x), expected)

    assert in_a_fork(child) == ([(1, 0), (1, 0), (3, 2)], True)


def test_a_small_graph_gets_no_helpers():
    def child():
        sotjit.set_num_threads(4)
        compiled = sotjit.symbolic_translate(wave, dynamic=True)
        return [threads_started_by(compiled, paddle.rand([rows, 64])) for rows in (32, 30000)]

    assert in_a_fork(child) == [0, 3]


def test_results_repeat_whoever_does_the_work():
    nn = paddle.nn
    layers = nn.Conv2D(8, 32, 3), nn.GroupNorm(4, 32), nn.Flatten(2), nn.Linear(900, 64)
    model, x = nn.Sequential(*layers), paddle.randn([8, 8, 32, 32])

    @sotjit.symbolic_translate
    def step():
        loss = model(x).square().mean()
        return [loss, *paddle.grad(loss, model.parameters())]

    sotjit.set_num_threads(3)
    bits = lambda *_: hash(tuple(each.numpy().tobytes() for each in step()))
    results = {bits() for _ in range(5)} | {in_a_fork(bits)}
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results.update(pool.map(bits, range(12)))
    assert len(results) == 1 and not sotjit.stats().eager_ops


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the mode's number is that of x86")
def test_helpers_round_as_their_caller_does():
    compiled, x = sotjit.symbolic_translate(lambda x: 1 / x), paddle.full([4000, 1000], 3.0)
    sotjit.set_num_threads(3)
    nearest, libm = compiled(x).numpy()[0, 0], C_LIBRARY if IS_WINDOWS else ctypes.CDLL("libm.so.6")
    libm.fesetround(0x400)  # Downwards.
    try:
        highest = max(compiled(x).numpy().max() for _ in range(10))
    finally:
        libm.fesetround(0)
    assert highest < nearest
