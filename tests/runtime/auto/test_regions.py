"""A region leaves its frame as CPython would have: variables, tracebacks, tracers and signals."""

import bdb
import signal
import sys
import traceback

import numpy as np
import paddle
import pytest
from support.auto_runs import follows_eager, make_job, under_auto, used

import sotjit
from sotjit.backends import eager


def work(x):
    return (x * 0.9).sin().cos().exp().tanh()


def test_all_variables_are_as_in_eager():
    def program():
        x, seen = paddle.ones([2]), []
        for turn in range(30):
            unused = x + turn  # noqa: F841
            gone = work(x)
            if turn > 25:
                late = gone * 2  # noqa: F841
            x = gone + 1
            del gone
            seen.append(peek())
        return seen

    def peek():
        names = sys._getframe(1).f_locals
        return [
            len(names),
            *(names[x].sum().item() if x in names else -1 for x in ("unused", "late", "gone")),
        ]

    assert used(follows_eager(program))


def test_other_code_sees_the_variables_while_a_region_is_compiled_or_runs():
    def backend(graph):
        look()
        return lambda *inputs: look() or eager.compile_graph(graph).run(*inputs)

    def look():
        frame = next(x for x, _ in traceback.walk_stack(None) if x.f_code is program.__code__)
        seen.add(frame.f_locals.get("setting"))

    def program(setting="kept"):
        x = paddle.ones([2])
        for _ in range(30):
            x = work(x)

    seen = set()
    under_auto(program, backend=backend)
    assert seen == {"kept"}


def test_a_variable_that_is_not_bound_raises_as_in_eager():
    def step(x, binds):
        if binds:
            scale = np.sort([2.0]).item()
        return work(x) * scale

    def program():
        results = [step(paddle.ones([2]), True).numpy() for _ in range(30)]
        for _ in range(9):
            with pytest.raises(UnboundLocalError, match="scale"):
                step(paddle.ones([2]), False)
        return results

    assert used(follows_eager(program))


def test_module_globals_are_bound_and_deleted_as_in_eager():
    source = "for turn in range(30):\n  y = work(x)\n  x = y + 1\n  del y\n  seen.append(names())"

    def program():
        space = {"work": work, "x": paddle.ones([2]), "seen": []}
        space["names"] = sotjit.disable(lambda: len(space))
        exec(compile(source, "cell.py", "exec"), space)
        return [*space["seen"], *space["x"].tolist()]

    assert used(follows_eager(program))


def test_an_error_has_eagers_traceback_and_variables():
    def program():
        table, total = paddle.ones([25, 2]), paddle.zeros([2])
        for turn in range(30):
            index = paddle.to_tensor([turn])
            half = work(total)
            total = half + paddle.index_select(table, index)[0]

    def failure():
        with pytest.raises(ValueError, match="InvalidArgument") as caught:
            program()
        names = caught.tb.tb_next.tb_frame.f_locals
        lines = [(x.name, x.lineno) for x in traceback.extract_tb(caught.tb)]
        return lines, names["turn"], names["half"].tolist(), names["total"].tolist()

    found, report = under_auto(failure)
    assert found == failure() and used(report)


def test_objects_are_freed_in_eagers_order():
    class Noisy:
        def __del__(self):
            log.append(0)

    def program():
        log.clear()
        x = paddle.ones([2])
        for _ in range(30):
            held = Noisy()
            x = work(x)
            log.append(1)
            held = None  # noqa: F841
            log.append(2)
            x = work(x)
        return [*log]

    log = []
    assert used(follows_eager(program))


def test_a_debugger_that_starts_in_a_compiled_loop_sees_every_line():
    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code is program.__code__:
                lines.append(frame.f_lineno)

    def program():
        lines.clear()
        x, before = paddle.ones([2]), sys.gettrace()
        for turn in range(32):
            x = work(x)
            x = x + 1
            if turn == 29:
                assert sys.gettrace() is before
                Stepper().set_trace()
        sys.settrace(before)
        return [*lines]

    lines = []
    assert used(follows_eager(program)) and len(lines) > 8


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_in_callee", [False, True])
def test_ctrl_c_reaches_the_handler_around_the_work(trains, is_in_callee):
    def backend(graph):
        def run(*inputs):
            if armed:
                signal.raise_signal(armed.pop())
            return replay(*inputs)

        replay = eager.compile_graph(graph).run
        return run

    def compute(x):
        x = work(x)
        return x + paddle.rand([2]) if trains else x

    def guarded(x):
        try:
            x = compute(x)
        except KeyboardInterrupt:
            caught.append("callee")
        return x

    def program():
        x = paddle.ones([2])
        for turn in range(40):
            armed.extend(np.repeat(signal.SIGINT, turn == 35))
            try:
                x = guarded(x) if is_in_callee else compute(x)
            except KeyboardInterrupt:
                caught.append(turn)

    armed, caught = [], []
    under_auto(program, backend=backend)
    assert caught == ["callee" if is_in_callee else 35]


def test_a_generator_keeps_its_protocol():
    def train():
        x, scale = paddle.ones([2]), 1.0
        try:
            while True:
                x = work(x) * scale
                scale = (yield x.sum().item()) or 1.0
        except KeyError:
            yield -1.0

    def program():
        steps = train()
        return [next(steps), *(steps.send(2.0) for _ in range(30)), steps.throw(KeyError())]

    assert used(follows_eager(program))


def test_deep_recursion_needs_no_more_c_stack_than_in_eager():
    def descend(depth):
        return depth and descend(depth - 1)

    def program():
        x = paddle.ones([2])
        for turn in range(30):
            x = work(x)
            if turn == 28:
                descend(100_000)
        return x.numpy()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200_000)
    try:
        assert used(follows_eager(program))
    finally:
        sys.setrecursionlimit(limit)


def test_a_cache_that_a_callee_replaces_is_held_once():
    cache, key = [paddle.ones([8, 2048, 128]) for _ in range(16)], paddle.ones([8, 1, 128])

    def decode():
        for layer in range(16):
            cache[layer] = paddle.concat([cache[layer], key], 1)

    def program():
        for _ in range(12):
            decode()

    _, report = under_auto(program)
    assert {len(graph.nodes) for graph in report.graphs} == {1}  # Not one for all 128 MB.


def test_an_update_in_a_region_of_its_own_is_not_frozen():
    def program():
        (model, optimizer), x = make_job(), paddle.ones([6, 4]).cumsum(0)
        for _ in range(25):
            model(x).square().mean().backward()
            np.sort(x.numpy())
            optimizer.step()
            optimizer.clear_grad()
        return model[0].weight.numpy()

    assert len(used(follows_eager(program, backend="auto", freeze=True))) == 2
