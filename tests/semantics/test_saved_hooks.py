import contextlib
import subprocess
import sys
import threading

import paddle
import pytest
from paddle.autograd import saved_tensors_hooks
from paddle.distributed.fleet.utils import recompute

import sotjit


class Noting(saved_tensors_hooks):
    def __init__(self):
        super().__init__(self.pack, paddle.to_tensor)
        self.seen = []

    def pack(self, tensor):
        self.seen.append(tensor.shape)
        return tensor.numpy()


def loss(x):
    scale = paddle.ones([3]) * 2
    return (x * scale).sin().sum()


def gradient(function, context=contextlib.nullcontext()):  # noqa: B008
    x = paddle.to_tensor([0.5, 1.0, 2.0], stop_gradient=False)
    with context:
        result = function(x)
    result.backward()
    return x.grad.tolist()


def under_hooks(function):
    hooks = Noting()
    return gradient(function, hooks), hooks.seen


def counts():
    stats = sotjit.stats()
    return stats.graphs, stats.breaks, stats.fallbacks


@pytest.fixture
def compiled():
    sotjit.reset()
    return sotjit.symbolic_translate(loss, full_graph=True)


def test_hooks_that_only_exist_change_nothing(compiled):
    unused, left = Noting(), Noting()
    with left:
        pass
    assert gradient(compiled) == pytest.approx(gradient(loss), rel=1e-5)
    assert counts() == (1, 0, 0) and not unused.seen and not left.seen


@pytest.mark.parametrize("warm", [False, True])
def test_hooks_in_force_see_what_eager_saves_and_are_reported_once(compiled, warm):
    if warm:
        gradient(compiled)
    with sotjit.record() as report:
        assert under_hooks(compiled) == under_hooks(compiled) == under_hooks(loss)
    (fallback,) = report.fallbacks
    assert "saved_tensors_hooks" in fallback.reason and not report.recompiles
    assert (fallback.filename, fallback.lineno) == (__file__, loss.__code__.co_firstlineno + 2)
    assert counts() == (warm, 0, 1)


def test_the_graph_runs_again_after_the_hooks(compiled):
    under_hooks(compiled)
    with sotjit.record() as report:
        for _ in range(3):
            gradient(compiled)
            assert under_hooks(compiled) == under_hooks(loss)
    assert [(bool(info.graph), info.calls) for info in report.fragments] == [(True, 3)]


def test_code_without_gradients_is_compiled_under_hooks(compiled):
    with Noting():
        compiled(paddle.ones([3]))
        with paddle.no_grad():
            compiled(paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False))
    assert counts() == (2, 0, 0)


def test_hooks_that_were_entered_under_no_grad_are_not_in_force(compiled):
    hooks = Noting()
    with paddle.no_grad(), hooks, paddle.enable_grad():
        gradient(loss), gradient(compiled)
    assert counts() == (1, 0, 0) and not hooks.seen


def test_a_second_pair_that_paddle_refuses_leaves_the_first_in_force(compiled):
    hooks = Noting()
    with hooks:
        with pytest.raises(ValueError, match="only one pair"), Noting():
            pass
        gradient(compiled)
    assert counts() == (0, 0, 1) and hooks.seen == under_hooks(loss)[1]


def test_hooks_hold_on_other_threads(compiled):
    hooks, thread = Noting(), threading.Thread(target=gradient, args=(compiled,))
    with hooks:
        thread.start()
        thread.join()
    assert counts() == (0, 0, 1) and hooks.seen == under_hooks(loss)[1]


def test_hooks_that_the_function_enters_see_only_their_block():
    def function(x):
        x = x.exp()
        with hooks:
            x = x.sin()
        return x.cos().sum()

    sotjit.reset()
    results = []
    for version in (function, *[sotjit.symbolic_translate(function)] * 2):
        hooks = Noting()
        results.append((pytest.approx(gradient(version), rel=1e-5), hooks.seen))
    assert results[0][1] and [seen for _, seen in results] == [results[0][1]] * 3
    assert gradient(function) == results[1][0] and gradient(function) == results[2][0]
    assert counts() == (1, 1, 1)


@pytest.mark.parametrize(("reentrant", "expected"), [(False, (0, 0, 1)), (True, (2, 0, 0))])
def test_recompute(compiled, reentrant, expected):
    recomputed = gradient(lambda x: recompute(compiled, x, use_reentrant=reentrant))
    assert recomputed == pytest.approx(gradient(loss), rel=1e-5)
    assert counts() == expected


def test_hooks_that_were_entered_before_the_import_are_noticed():
    script = """
import paddle
x = paddle.to_tensor([1.0], stop_gradient=False)
hooks = paddle.autograd.saved_tensors_hooks(lambda t: t.numpy(), paddle.to_tensor)
with hooks:
    import sotjit
    function = sotjit.symbolic_translate(lambda x: x.sin(), backend="eager")
    function(x)
    print(sotjit.stats().graphs, sotjit.stats().fallbacks)
function(x)
print(sotjit.stats().graphs, sotjit.stats().fallbacks)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0 1", "1 1"], done.stderr
