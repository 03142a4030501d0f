"""The registry of patches leaves Paddle as it was."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import paddle
from paddle.jit import api
from paddle.jit.dy2static.program_translator import SymbolicStaticFunction

import sotjit
from sotjit.config import Options
from sotjit.paddle_compat import patches
from sotjit.paddle_compat.patches import PatchGroup
from sotjit.runtime import replacements

OWNERS = (
    SymbolicStaticFunction,
    paddle.inference,
    paddle.inference.Config,
    paddle.optimizer.LBFGS,
)


def attributes():
    return [dict(vars(owner)) for owner in OWNERS] + [list(api._save_pre_hooks)]


def test_restoring_undoes_one_group_and_uninstalling_all():
    before = attributes()
    sotjit.install(auto=True)
    replacements.take_over_lbfgs(Options())
    try:
        assert all(now != then for now, then in zip(attributes(), before))
        patches.restore(PatchGroup.LBFGS)
        assert [now == then for now, then in zip(attributes(), before)] == [0, 0, 0, 1, 0]
        assert patches.is_applied(PatchGroup.TO_STATIC) and not patches.is_applied(PatchGroup.LBFGS)
    finally:
        sotjit.uninstall()
    assert attributes() == before


def wrap(monkeypatch, owner, name):
    """Patches an attribute as a profiler would, and returns the list of its calls."""
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_a_later_patch_stays_and_no_longer_reaches_sotjit(monkeypatch):
    owner = SymbolicStaticFunction
    monkeypatch.setattr(owner, "__call__", owner.__call__)  # So that Paddle's is put back.
    layer, x = paddle.jit.to_static(paddle.nn.Linear(2, 2)), paddle.ones([1, 2])
    sotjit.install(auto=True)
    try:
        calls = wrap(monkeypatch, owner, "__call__")
        sotjit.install(auto=True)
        with sotjit.record() as installed:
            layer(x)
    finally:
        sotjit.uninstall()
    with sotjit.record() as uninstalled:
        calls.clear()
        layer(x[0])
    assert calls and installed.graphs and not uninstalled.graphs


def test_a_patch_that_has_ended_does_not_come_back():
    before = attributes()
    with mock.patch.object(paddle.optimizer.LBFGS, "step", lambda self: None):
        replacements.take_over_lbfgs(Options())
    sotjit.uninstall()
    assert attributes() == before


def test_an_earlier_wrapper_of_create_predictor_is_still_called(monkeypatch):
    monkeypatch.setattr(paddle.inference, "create_predictor", lambda config: [config])
    sotjit.install()
    try:
        assert paddle.inference.create_predictor("config") == ["config"]
    finally:
        sotjit.uninstall()


def test_threads_may_install_at_once():
    before, interval = attributes(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: sotjit.install(auto=True, inference=False), range(60)))
    finally:
        sys.setswitchinterval(interval)
        sotjit.uninstall()
    assert attributes() == before
