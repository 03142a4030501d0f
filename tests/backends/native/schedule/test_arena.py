"""The arena is little larger than what is live at once, and live buffers never overlap."""

import itertools
import random
from types import SimpleNamespace

import paddle.nn.functional as F
import pytest
from support.native_comparison import check, floats

from sotjit.backends.native import cache
from sotjit.backends.native.codegen.memory_map import ARENA, MemoryMap
from sotjit.backends.native.executable.formulas import Formulas
from sotjit.backends.native.schedule import arena
from sotjit.backends.native.schedule.layout import Access, Buffer


def laid_out(steps, regions):
    """The arena's size, and each step's buffers as sorted spans."""
    memory = MemoryMap([], Formulas())
    size, start = memory.lay_out(ARENA, regions), lambda x: memory.place(Access(x, 0, ()))[1]
    return size, [sorted((start(x), start(x) + x.nbytes) for x in step.buffers) for step in steps]


def steps_of(ranges):
    ends = range(max(last for _, last in ranges.values()) + 1)
    live = lambda at: [x for x, (first, last) in ranges.items() if first <= at <= last]
    return [SimpleNamespace(buffers=live(at)) for at in ends]


def test_small_buffers_share_the_room_of_a_large_one():
    sizes = {(0, 1): 8, (1, 2): 4, (2, 3): 4, (2, 4): 3}
    steps = steps_of({Buffer("arena", 64 * n, "uint8"): span for span, n in sizes.items()})
    assert laid_out(steps, arena.plan(steps))[0] == 64 * 12


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_holds_for_other_sizes(seed):
    draw = random.Random(seed).randint
    spans = [(first := draw(0, 30), first + draw(0, 8)) for _ in range(40)]
    steps = steps_of(ranges := {Buffer("arena", draw(1, 999), "float32"): x for x in spans})
    regions = arena.plan(steps)
    for buffer in ranges:
        buffer.size = draw(1, 999)
    size, taken = laid_out(steps, regions)
    for spans in taken:
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (size, size)]))


def test_scratch_is_at_the_start_and_buffers_use_that_room_at_other_times():
    sizes = {(0, 0): 8, (0, 1): 2, (1, 2): 1}
    steps = steps_of({Buffer("arena", 64 * n, "uint8"): span for span, n in sizes.items()})
    size, taken = laid_out(steps, arena.plan(steps, {1: 64 * 7}))
    assert (size, taken[0][0][0]) == (64 * 10, 0)
    assert taken[1][0][0] >= 64 * 7


def test_the_scores_of_a_softmax_lie_in_the_memory_of_its_output(monkeypatch):
    plans, plan = [], arena.plan
    monkeypatch.setattr(arena, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    monkeypatch.setattr(cache, "load", lambda key: None)
    check(lambda x, w: F.softmax(x @ w + 1), floats(80, 8), floats(8, 1001), grad=False)
    assert [[x.space for x in each.buffers] for each in plans[-1]][-1] == ["arena", "output"]
