"""A child that is forked at any moment finds no lock held, and the collector on."""

import gc
import sys
import threading
import time

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from support.processes import in_a_fork, save

import sotjit
from sotjit import symbolic_translate
from sotjit.backends.native.llvm import linker

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_fork_during(job, has_started, function):
    thread = threading.Thread(target=job)
    thread.start()
    try:
        assert has_started.wait(120)
        return in_a_fork(function)
    finally:
        thread.join()


@pytest.fixture
def linking(monkeypatch):
    """It is set in the middle of a compile, which then gives other threads their turn."""
    event, probe = threading.Event(), linker.system.may_make_executable

    def slow_probe():
        if sys._getframe(1).f_code is linker.link.__code__ and not event.is_set():
            event.set()
            time.sleep(0.1)
        return probe()

    monkeypatch.setattr(linker.system, "may_make_executable", slow_probe)
    return event


def collector_state():
    return gc.isenabled(), gc.get_threshold()


def test_a_fork_during_a_translation(linking):
    compiled, x = symbolic_translate(lambda x: x.sin() * 1.25 - x), paddle.rand([19])
    before = collector_state()

    def child():
        return collector_state(), compiled(x).tolist(), compiled(x[:7]).shape

    found = in_a_fork_during(lambda: compiled(x), linking, child)
    assert found == (before, compiled(x).tolist(), [7])


def test_a_fork_while_a_backward_pass_compiles(linking):
    compiled = symbolic_translate(lambda x: x.sin() * 1.75 - x.exp())

    def gradient():
        x = paddle.to_tensor([0.5] * 23, stop_gradient=False)
        return paddle.grad(compiled(x), x)[0].tolist()

    compiled(paddle.to_tensor([0.5] * 23, stop_gradient=False))
    linking.clear()
    assert in_a_fork_during(gradient, linking, gradient) == gradient()


def test_a_worker_that_is_forked_during_a_warm_up_answers(linking):
    blocks = [nn.Conv2D(3 + 5 * k, 8 + 5 * k, 3, padding=1) for k in range(2)]
    save(nn.Sequential(*blocks), InputSpec([None, 3, None, None], name="x"))
    sotjit.install()
    try:
        config = paddle.inference.Config("model/inference.json", "model/inference.pdiparams")
        first = paddle.inference.create_predictor(config)
        second = first.clone()
    finally:
        sotjit.uninstall()

    def serve(predictor, size):
        return predictor.run([paddle.ones([1, 3, size, size])])[0].shape

    found = in_a_fork_during(lambda: serve(first, 30), linking, lambda: serve(second, 8))
    assert found == [1, 13, 8, 8]


def test_a_custom_backend_may_fork_and_switch_the_collector_off():
    before, seen = collector_state(), []

    def backend(graph):
        seen.append(in_a_fork(collector_state))
        gc.disable()
        return lambda x: [x + 1]

    try:
        symbolic_translate(lambda x: x + 1, backend=backend)(paddle.ones([2]))
        assert seen == [before] and collector_state() == (False, before[1])
    finally:
        gc.enable()
