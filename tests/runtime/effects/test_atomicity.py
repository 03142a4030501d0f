"""What CPython does in one go stays so, though a graph runs between the reads and the writes."""

import collections
import itertools
import sys
import threading
import types

import numpy as np
import paddle
import pytest
from paddle import nn
from support.tracing import check

import sotjit

jit = sotjit.symbolic_translate
THREADS, CALLS = 3, 40
TOTAL = THREADS * CALLS + 2


def in_threads(job):
    """The threads start once the job has been compiled."""
    results, errors = [job(), job()], []

    def work():
        try:
            results.extend([job() for _ in range(CALLS)])
        except BaseException as error:
            errors.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not errors
    return results


def ticket(state):
    number = state.n
    state.n += 1
    return number


def swap(state):
    number, state.n = state.n, state.n + 1
    return number


TAKERS = {
    "pop": (lambda: [*range(TOTAL)], lambda work: work.pop()),
    "pop(0)": (lambda: [*range(TOTAL)], lambda work: work.pop(0) if work else -1),
    "popleft": (lambda: collections.deque(range(TOTAL)), lambda work: work.popleft()),
    "set.pop": (lambda: set(range(TOTAL)), lambda work: work.pop()),
    "iterator": (lambda: iter(range(TOTAL)), next),
    "count": (itertools.count, next),
    "ticket": (lambda: types.SimpleNamespace(n=0), ticket),
    "swap": (lambda: types.SimpleNamespace(n=0), swap),
}


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("name", TAKERS)
def test_each_item_is_taken_once(name, writes):
    make, take = TAKERS[name]
    shared, x, scratch = make(), paddle.ones([64, 64]), paddle.zeros([64, 64])

    @jit(backend="eager")
    def serve():
        y = x @ x
        number = take(shared)
        if writes:
            scratch.add_(y)
        return number, y @ x

    with sotjit.record() as report:
        taken = [number for number, _ in in_threads(serve)]
    assert sorted(taken) == [*range(TOTAL)] and report.graphs and not report.fallbacks


class Slotted:
    __slots__ = ("n",)


class Model(nn.Layer):
    calls = 0


counted = 0


def test_no_increment_is_lost():
    row, table, slotted, layer, cell = [0], {"n": 0.0}, Slotted(), Model(), 0
    slotted.n = layer.n = 0
    x, before = paddle.ones([64, 64]), (counted, Model.calls)

    @jit(backend="eager")
    def serve():
        global counted
        nonlocal cell
        row[0] += 1
        y = x @ x
        table["n"] -= 1.0
        slotted.n += 1
        layer.n += 1
        y = y @ x
        Model.calls += 1
        counted += 1
        cell += 1
        return y

    with sotjit.record() as report:
        in_threads(serve)
    counts = row[0], -table["n"], slotted.n, layer.n, cell
    assert {*counts, counted - before[0], Model.calls - before[1]} == {TOTAL}
    assert not report.breaks and {len(graph.nodes) for graph in report.graphs} == {2}


def drain_by_swap(box):
    batch, box["items"] = box["items"], []
    return list(batch)


def drain_by_clear(box):
    batch = box["items"][:]
    box["items"].clear()
    return batch


def drain_by_slice(box):
    batch = list(box["items"])
    box["items"][:] = []
    return batch


def drain_by_pop(box):
    return [box["items"].pop()]


@pytest.mark.parametrize("drain", [drain_by_swap, drain_by_clear, drain_by_slice, drain_by_pop])
def test_an_item_that_is_added_meanwhile_is_not_lost(drain, meanwhile, start_thread):
    box = {"items": [1, 2]}
    serve = jit(lambda x: (drain(box), x + 1), backend="eager")
    start_thread()
    meanwhile.append(lambda: box["items"].append(3))
    batch, _ = serve(paddle.ones([2]))
    assert sorted(batch + box["items"]) == [1, 2, 3]
    assert sotjit.stats().graphs >= 1 and not sotjit.stats().fallbacks


def test_setdefault_gives_the_value_that_another_thread_has_set(meanwhile, start_thread):
    groups = {}

    @jit(backend="eager")
    def collect(x):
        groups.setdefault("k", []).append(x + 1)

    start_thread()
    meanwhile.append(lambda: groups.setdefault("k", []).append("theirs"))
    collect(paddle.ones([2]))
    assert len(groups["k"]) == 2
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_only_one_thread_is_the_first_to_add_to_a_set(meanwhile, start_thread):
    seen = set()

    @jit(backend="eager")
    def visit(x):
        is_first = "k" not in seen
        seen.add("k")
        return is_first, x + 1

    start_thread()
    meanwhile.append(lambda: seen.add("k"))
    assert not visit(paddle.ones([2]))[0]
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks


def test_a_result_is_stored_before_it_is_announced(meanwhile, start_thread):
    buffer, state, seen = paddle.zeros([2]), types.SimpleNamespace(n=0), []

    @jit(backend="eager")
    def produce(x):
        buffer[:] = x
        return ticket(state)

    start_thread()
    meanwhile.append(lambda: seen.append(state.n))
    assert produce(paddle.ones([2])) == 0 and seen == [0] and state.n == 1
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_a_lock_guards_what_it_encloses():
    lock, state, x = threading.Lock(), types.SimpleNamespace(), paddle.ones([64, 64])
    state.total = paddle.zeros([])

    @jit(backend="eager")
    def add():
        with lock:
            state.total = state.total + (x @ x).mean()

    in_threads(add)
    assert state.total == 64 * TOTAL
    assert sotjit.stats().graphs >= 1 and not sotjit.stats().fallbacks


def test_an_array_that_is_refilled_meanwhile_was_copied(start_thread):
    frame = np.ones([4], "float32")

    def refilling(graph):
        run = sotjit.backends.eager.compile_graph(graph).run
        return lambda *inputs: (frame.fill(7), run(*inputs))[1]

    start_thread()
    assert jit(lambda: paddle.to_tensor(frame) + 1, backend=refilling)().tolist() == [2] * 4
    assert sotjit.stats().graphs == 1 and not sotjit.stats().fallbacks


def test_a_training_step_stays_one_graph_beside_an_idle_thread(start_thread):
    net, steps = nn.Linear(2, 1), [0]
    schedule = paddle.optimizer.lr.StepDecay(0.1, 10)
    optimizer = paddle.optimizer.SGD(schedule, parameters=net.parameters())
    batches = collections.deque(paddle.ones([3, 2]) for _ in range(6))

    @jit(backend="eager")
    def step():
        x = batches.popleft()
        net(x).sum().backward()
        steps[0] += 1
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()

    step(), step(), step()
    start_thread()
    with sotjit.record() as report:
        step(), step(), step()
    assert (len(report.graphs), len(report.breaks), steps, len(batches)) == (1, 0, [6], 0)


def test_popping_needs_no_guard_on_the_length():
    def fn(x, stack, queue):
        first = stack.pop() + stack.pop() + queue.popleft()
        stack.append(first)
        return x + first, len(stack), len(queue), stack[:], list(queue)

    check(fn, paddle.ones([2]), [1, 2, 3], collections.deque([4, 5]))
    work = [paddle.ones([2]) for _ in range(9)]
    serve = jit(lambda: work.pop() + 1 if work else None, backend="eager")
    with sotjit.record() as report:
        while serve() is not None:
            pass
    assert len(report.graphs) == 1


@pytest.mark.parametrize("is_first", [False, True])
def test_an_object_from_a_pool_is_one_threads_at_a_time(is_first):
    pool = [types.SimpleNamespace(total=paddle.zeros([])) for _ in range(THREADS)]
    x = paddle.ones([64, 64])

    @jit(backend="eager")
    def serve():
        y = x if is_first else x * 1
        session = pool.pop()
        session.total = session.total + (y @ y).mean()
        pool.append(session)

    in_threads(serve)
    assert sum(session.total for session in pool) == 64 * TOTAL
    assert sotjit.stats().graphs >= 2 and not sotjit.stats().fallbacks


def test_an_iterator_may_be_private_in_one_call_and_shared_in_the_next(meanwhile, start_thread):
    @jit(backend="eager")
    def first(x, items):
        return next(items), x + 1

    start_thread()
    with sotjit.record() as report:
        first(paddle.ones([2]), iter([5, 6]))
    assert not report.breaks
    shared, theirs = iter([5, 6]), []
    meanwhile.append(lambda: theirs.append(next(shared)))
    assert sorted([first(paddle.ones([2]), shared)[0], *theirs]) == [5, 6]


def augmented(counts):
    counts[1] += 1


def augmented_by_an_item(counts, steps=(0, 1)):
    counts[1] += steps[1] * steps[1]


def spelled_out(counts, k=1):
    counts[k] = 1 + counts[k]


@pytest.mark.parametrize("update", [augmented, augmented_by_an_item, spelled_out])
def test_a_break_does_not_split_an_increment(update):
    counts, x = np.zeros(2, "int64"), paddle.ones([64, 64])

    @jit(backend="eager")
    def serve():
        y = x @ x
        update(counts)
        return y @ x

    with sotjit.record() as report:
        in_threads(serve)
    assert counts[1] == TOTAL and len(report.breaks) == 1


def test_a_tensor_from_a_pool_is_not_read_while_another_thread_has_it(start_thread):
    pool = [paddle.zeros([2])]

    def borrowing(graph):
        run = sotjit.backends.eager.compile_graph(graph).run

        def run_meanwhile(*inputs):
            borrowed = [each.fill_(7) for each in pool]
            results = run(*inputs)
            for each in borrowed:
                each.zero_()
            return results

        return run_meanwhile

    @jit(backend=borrowing)
    def serve(x):
        y = x * 2
        buffer = pool.pop()
        y = y + buffer
        pool.append(buffer)
        return y

    start_thread()
    assert serve(paddle.ones([2])).tolist() == [2, 2] and len(pool) == 1
    assert sotjit.stats().graphs == 2 and not sotjit.stats().fallbacks
