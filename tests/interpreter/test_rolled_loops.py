"""A loop of symbolic length is traced once for all lengths, or else is unrolled."""

import paddle
import pytest
from support.tracing import same

import sotjit

LENGTHS = (6, 9, 7)


def run(fn, lengths=LENGTHS, backend="eager"):
    """Compare with eager at each length, and return the number of `loop` nodes in each graph."""
    sotjit.reset()
    compiled = sotjit.symbolic_translate(fn, backend=backend, dynamic=True)
    with sotjit.record() as report:
        for length in lengths:
            x = paddle.randn([length, 3])
            found = []
            for each in (fn, compiled):
                paddle.seed(length)
                found.append([*paddle.utils.flatten(each(x.clone())), paddle.rand([2])])
            for expected, actual in zip(*found, strict=True):
                is_tensor = isinstance(expected, paddle.Tensor)
                assert same(actual, expected) if is_tensor else actual == expected
    return [sum(node.name == "loop" for node in graph.nodes) for graph in report.graphs]


def over_a_range(x):
    h = None
    for t in range(x.shape[0]):
        h = x[t] if h is None else paddle.tanh(h + x[t])
    return h, t


def over_rows(x):
    total = 0
    for row in x:
        total = total * 0.5 + row
    return total


def backwards(x):
    h, outs = x[0] * 0, []
    for t in reversed(range(len(x))):
        h = h * 0.5 + x[t] * t
        outs.append(h)
    return paddle.stack(outs[::-1], -1), len(outs)


def over_reversed_rows(x):
    outs = [row * 2 for row in reversed(x)]
    outs.reverse()
    return paddle.concat(outs)


def with_a_step(x):
    h = x[0]
    for t in range(len(x) - 1, 0, -1):
        h = h.sin() + x[t - 1] - x[-t]
    return h


def enumerated_and_zipped(x):
    total, count = 0, 5
    for k, (a, b) in enumerate(zip(x, (x * x).unbind(0), strict=True), 1):
        total, count = total + a * b / k + count, count + 2
    return total, count, k


def reading_the_last_item(x):
    ys = [x[0] * 1]
    for t in range(len(x)):
        ys.append(ys[-1].cos() + 0.1 * t * ys[t])
    return paddle.stack(ys[1:]), ys[-1], ys[0]


def with_two_earlier_states(x):
    before, now = x[0], x[1]
    for t in range(len(x)):
        before, now = now, (before + now).tanh() + x[t]
    return now


def storing_rows(x):
    out, h = paddle.zeros([3, len(x)]), x[0]
    for t in range(len(x)):
        h = h.tanh() + x[t]
        out[:, len(x) - 1 - t] = h
    return out


def with_special_ends(x):
    h = x[0]
    for t in range(len(x)):
        h = h * 2 if t < 2 else h + x[t]
        if t == len(x) - 1:
            h = h.exp()
    return h


def with_a_growing_slice(x):
    return paddle.stack([x[: t + 2].mean(0) for t in range(len(x) - 1)])


def with_random_numbers(x):
    h = x[0]
    for row in x:
        h = paddle.nn.functional.dropout(h + row, 0.3) + paddle.randn([3])
    return h


def with_state_in_objects(x):
    state = {"h": x[0] * 1, "steps": 0}

    def advance(row):
        state["h"] = state["h"].tanh() + row
        state["steps"] += 1

    for row in x:
        advance(row)
    return state["h"], state["steps"]


def with_a_float_clock(x):
    h, time, discount = x[0], 0.25, 1
    for row in x:
        h = h.tanh() * discount + row * time
        time, discount = time - 0.1, 0.9 * discount
    return h, time, discount


def inserting_at_the_front(x):
    outs = []
    for row in paddle.unstack(x):
        outs.insert(0, outs[0].tanh() + row if outs else row * 2)
    return paddle.stack(outs), paddle.stack(list(reversed(outs)), 1)


def over_split_rows(x):
    return paddle.concat([row.exp() for row in x.t().split(len(x), 1)], 1)


def summing_a_generator(x):
    return sum(x[t].sin() * t for t in range(len(x)))


def over_a_generator(x):
    def states():
        h = x[0]
        for row in x:
            yield (h := h.tanh() + row)

    return paddle.stack([h * 2 for h in states()])


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize(
    "fn",
    [
        over_a_range,
        over_rows,
        backwards,
        over_reversed_rows,
        with_a_step,
        enumerated_and_zipped,
        reading_the_last_item,
        with_two_earlier_states,
        storing_rows,
        with_special_ends,
        with_a_growing_slice,
        with_random_numbers,
        with_state_in_objects,
        with_a_float_clock,
        summing_a_generator,
        over_a_generator,
        inserting_at_the_front,
        over_split_rows,
    ],
)
def test_one_graph_serves_all_lengths(fn, backend):
    assert run(fn, backend=backend) == [1]


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_a_loop_can_read_the_list_of_another(backend):
    def layers(x):
        first = [row.tanh() for row in x]
        second = [a * b for a, b in zip(first, reversed(first))]
        return sum(second)

    assert run(layers, backend=backend) == [3]


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_loops_nest(backend):
    def nested(x):
        h = x[0]
        for a in x:
            for b in x:
                h = (h + a * b).tanh()
        return h

    assert run(nested, backend=backend) == [3]


def test_short_lengths_are_unrolled():
    assert run(over_rows, (5, 1, 2, 3, 40), "native") == [1, 0, 0]


def test_a_constant_length_is_unrolled():
    def fixed(x):
        for _ in range(5):
            x = x.tanh()
        return x

    assert run(fixed) == [0]


def test_a_custom_backend_gets_unrolled_graphs():
    backend = lambda graph: sotjit.backends.eager.compile_graph(graph).run
    assert run(over_rows, backend=backend) == [0, 0, 0]


def alternating(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t] if t % 2 else h * 2
    return h


def changing_late(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t] if t < 4 else h * 2
    return h


def leaving_early(x):
    h = x[0]
    for t in range(len(x)):
        h = h + x[t]
        if t == 4:
            break
    return h


def returning_the_list(x):
    return [row * 2 for row in x]


def reading_the_whole_list(x):
    outs = [x[0]]
    for row in x:
        outs.append(paddle.stack(outs).mean(0) + row)
    return outs[-1]


def growing_a_tensor(x):
    h = x[:1]
    for row in x:
        h = paddle.concat([h, row[None]])
    return h


def writing_the_input(x):
    for t in range(1, len(x)):
        x[t] = x[t] + x[t - 1]
    return x


def writing_an_item_later(x):
    outs = [row * 2 for row in x]
    outs[2].add_(outs[0])
    return paddle.stack(outs)


def writing_what_a_state_views(x):
    y, before, now = x * 1, None, None
    for t in range(len(x)):
        before, now = now, y[t]
    y.scale_(2.0)
    return before + now


def indexing_a_python_list(x):
    scales, h = [0.5, 2.0, 3.0] * 3, x[0]
    for t in range(len(x)):
        h = h * scales[t]
    return h


def doubling_a_number(x):
    h, n = x[0], 1
    for row in x:
        h, n = h + row / n, n * 2
    return h, n


def toggling_a_flag(x):
    h, flag = x[0], True
    for row in x:
        h, flag = h + row if flag else h - row, not flag
    return h


def reading_numbers(x):
    return [row.sum().item() > 0 for row in x], x * 2


def listing_a_generator(x):
    return paddle.stack(tuple(x[t] * 2 for t in range(len(x))))


def summing_numbers(x):
    return x * sum(0.1 * t for t in range(len(x)))


def squaring_a_float(x):
    h, scale = x[0], 0.9
    for row in x:
        h, scale = h + row * scale, scale * scale
    return h


def comparing_a_float(x):
    h, time = x[0], 0.0
    for row in x:
        h, time = h + row if time < 0.45 else h * 2, time + 0.1
    return h


def states(x):
    h, outs = x[0], []
    for row in x:
        before, h = h, h.tanh() + row
        outs.append(h)
    return before, outs


def comparing_identities(x):
    before, outs = states(x)
    return sum(h for h in outs if h is not before)


def keying_by_an_item(x):
    before, outs = states(x)
    return outs[-1], len({before, outs[-2]})


def marking_the_items(x):
    outs = states(x)[1]
    for h in outs:
        h.seen, x = True, x + h
    return x, hasattr(outs[3], "seen")


def appending_one_tensor(x):
    first, outs = x[0], []
    for row in x:
        x = x + row
        outs.append(first)
    first.seen = True
    return x, hasattr(outs[3], "seen")


@pytest.mark.parametrize(
    "fn",
    [
        comparing_identities,
        keying_by_an_item,
        marking_the_items,
        appending_one_tensor,
        alternating,
        changing_late,
        leaving_early,
        returning_the_list,
        reading_the_whole_list,
        growing_a_tensor,
        writing_the_input,
        writing_an_item_later,
        writing_what_a_state_views,
        indexing_a_python_list,
        doubling_a_number,
        toggling_a_flag,
        reading_numbers,
        listing_a_generator,
        summing_numbers,
        squaring_a_float,
        comparing_a_float,
    ],
)
def test_unlike_turns_are_unrolled(fn):
    assert not any(run(fn))


def test_side_effects_happen_in_every_turn():
    log = []

    def logging(x):
        for t, row in enumerate(x):
            log.append(t)
            x = x + row
        return x

    assert not any(run(logging))
    assert log == [t for length in LENGTHS for _ in range(2) for t in range(length)]


@pytest.mark.parametrize("at", [0, 3, -1])
def test_a_break_in_any_turn_resumes_the_loop(at):
    def breaking(x):
        h = x[0]
        for t in range(len(x)):
            h = h.tanh() + x[t]
            if t == (at if at >= 0 else len(x) + at):
                sotjit.psdb.breakgraph()
        return h

    assert any(run(breaking)) == (at == -1)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_bad_data_in_a_rolled_turn_raises_as_in_eager(backend):
    def look_up(table, ids):
        total = 0
        for t in range(len(ids)):
            total = total + paddle.nn.functional.embedding(ids[t], table)
        return total

    table, ids = paddle.randn([5, 3]), paddle.ones([8, 2], "int64")
    compiled = sotjit.symbolic_translate(look_up, backend=backend, dynamic=True)
    assert same(compiled(table, ids), look_up(table, ids))
    ids[4, 1] = 5
    with pytest.raises(ValueError, match="embedding"):
        compiled(table, ids)
