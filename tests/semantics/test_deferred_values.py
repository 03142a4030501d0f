"""Numbers that are read from tensors after the graph."""

import contextlib
import math

import paddle
import pytest
from support.tracing import check, jit

import sotjit


def ones():
    return paddle.to_tensor([1.0, 2.5, -3.0])


class Meter:
    total, count = 0.0, 0


USES = {
    "returned": lambda x: x.sum().item(),
    "converted": lambda x: (float(x.sum()), int(x.argmax()), float((x > 0).any())),
    "through numpy": lambda x: (float(x.sum().numpy()), x[:1].numpy().item()),
    "arithmetic": lambda x: -(1 + x.sum().item() * 2 - abs(x.min().item())) / 4,
    "rounded": lambda x: round(x.mean().item(), 3),
    "summed": lambda x: sum(v.item() for v in (x.sum(), x.max(), x.argmax())),
    "extreme": lambda x: max(x.sum().item(), 0.0),
    "compared": lambda x: int(x.argmax().item() == 1),
    "f-string": lambda x: f"loss {x.sum().item():.3f} {x.max():>8} {x.argmax().item()!r}",
    "percent": lambda x: "%.2f of %d" % (x.sum().item(), x.argmax().item()),  # noqa: UP031
    "format": lambda x: f"{x.sum().item()} {x.max().item():e}",
    "in a dict": lambda x: {name: getattr(x, name)().item() for name in ("sum", "max")},
    "of an input": lambda x: x[0].item(),
}


@pytest.mark.parametrize("backend", ["eager", "native"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_number_that_the_trace_does_not_need_breaks_no_graph(use, backend):
    check(lambda x: (use(x), x * 2), ones(), backend=backend)


NEEDS = {
    "branch": lambda x: x if x.sum().item() > 0 else -x,
    "index": lambda x: x * [1, 2, 3][x.argmax().item()],
    "operand": lambda x: x * x.sum().item(),
    "divisor": lambda x: x * (1 / x.sum().item()),
    "int of a float": lambda x: (int(x.sum().item()), x * 2),
    "may overflow": lambda x: (math.exp(x.sum().item()), x * 2),
    "fails for nan": lambda x: ("%d" % x.sum().item(), x * 2),  # noqa: UP031
    "int or float": lambda x: (max(x.sum().item(), 0), x * 2),
}


@pytest.mark.parametrize("use", NEEDS.values(), ids=NEEDS)
def test_a_needed_number_breaks_the_graph_where_it_is_read(use):
    report = check(lambda x: (use(x), x + 1), ones(), graphs=2, breaks=1)
    assert report.breaks[0].reason.startswith("item() needs")


def test_a_running_total_is_translated_once():
    def step(x, meter, size):
        meter.total += x.sum().item() * size
        meter.count += size
        return x * 2, f"{meter.count}: {meter.total / meter.count:.2f}"

    sotjit.reset()
    compiled, meters = jit(step), (Meter(), Meter())
    for meter in meters:
        meter.total, meter.count = 0.0, 0
    for n in range(1, 9):
        assert compiled(ones() * n, meters[0], n)[1] == step(ones() * n, meters[1], n)[1]
    assert vars(meters[0]) == vars(meters[1])
    assert sotjit.stats().translations <= 2 and not sotjit.stats().breaks


def test_a_later_write_does_not_change_the_number():
    def f(x):
        y = x.sum()
        before = y.item()
        y.add_(paddle.ones([]))
        return before, y.item()

    check(f, ones(), graphs=2, breaks=1)


def test_an_input_is_read_before_the_graph_writes_it():
    def f(x):
        before = x.item()
        x.add_(x)
        return before

    check(f, paddle.to_tensor(2.0), breaks=1)


def test_printing_keeps_its_order(capfd):
    def f(x):
        print("sum", x.sum().item(), end=";")
        print(f"{x.max():.1f}")
        return x * 2

    with sotjit.record() as report, open(1, "w", closefd=False) as stream:
        with contextlib.redirect_stdout(stream):
            jit(f)(ones())
    assert capfd.readouterr().out == "sum 0.5;2.5\n"
    assert len(report.graphs) == 1 and not report.breaks


def test_a_failing_graph_leaves_the_effects_before_the_error():
    def f(x, index, log):
        log.append(x.sum().item())
        log.append(x.gather(index).sum().item())

    compiled, log = jit(f), []
    compiled(ones(), paddle.to_tensor([1]), log)
    with pytest.raises((IndexError, ValueError)):
        compiled(ones(), paddle.to_tensor([7]), log)
    assert log == [0.5, 2.5, 0.5]


def total_of(x, turns):
    total = 0.0
    for _ in range(turns):
        x = x * 0.5 + 1
        total += x.sum().item()
    return total


def test_a_short_loop_is_one_graph():
    check(total_of, ones(), 200)


def test_a_long_loop_is_compiled_once_and_not_unrolled():
    sotjit.reset()
    with sotjit.record() as report:
        assert jit(total_of)(ones(), 400) == total_of(ones(), 400)
    assert max(len(graph.nodes) for graph in report.graphs) == 3


def test_a_loop_of_changing_length_stops_being_translated():
    sotjit.reset()
    compiled = jit(total_of)
    for turns in range(2, 30):
        assert compiled(ones(), turns) == total_of(ones(), turns)
    assert sotjit.stats().translations < 10


def test_a_product_of_ints_overflows_where_the_handler_is():
    def ratio(x):
        n = x.sum().item()
        for _ in range(5):
            n = n * n
        try:
            return n * 0.5
        except OverflowError:
            return None

    with sotjit.record() as report:
        assert [jit(ratio)(paddle.to_tensor([n])) for n in (1, 2**40)] == [0.5, None]
    assert report.breaks[0].reason.startswith("item() needs")
