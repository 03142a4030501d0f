"""Differential cases: a decorated function must behave exactly like the plain one.

Each `case_<kind>_<name>(jit)` decorates local functions with `jit`, calls them
several times while the surrounding state changes, and returns all it observed.
A case puts back any process-wide state that it changes.
"""

# Cases rebind names in loops and close over them on purpose.
# ruff: noqa: B007, B023

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import math
import random
import threading
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
from support.case_values import INF, NAN, Box, attempt, in_threads, linear, ramp, vec


def case_guard_global_value(jit):
    global GAIN

    @jit
    def fn(x):
        return ((x + 1) * GAIN).tanh()

    out = []
    for GAIN in (0.1, 0.2, vec(0.3), 0.1):
        out.append(fn(vec()))
    return out


def case_guard_global_function(jit):
    global activate

    @jit
    def fn(x):
        return activate(x + 1) * 2

    out = []
    for activate in (lambda t: t * t, lambda t: -t, paddle.sin, paddle.cos):
        out.append(fn(vec()))
    return out


def case_guard_closure_rebound(jit):
    shift = 1

    def helper(t):
        return t + shift

    @jit
    def fn(x):
        return helper(x * 2) * 3

    out = []
    for shift in (1, 5, 0.5, 1):
        out.append(fn(vec()))
    return out


def case_guard_sibling_closures(jit):
    def make(op, amount):
        def fn(x):
            return op(x + 1) * amount

        return jit(fn)

    fns = [make(paddle.sin, 2.0), make(paddle.cos, 2.0), make(paddle.sin, 7.0)]
    return [fn(vec()) for fn in fns * 2]


def case_guard_attr_appears(jit):
    @jit
    def fn(x, cfg):
        y = x * 2
        if hasattr(cfg, "offset"):
            y = y + cfg.offset
        return y * getattr(cfg, "gain", 1.5)

    cfg = Box()
    out = [fn(vec(), cfg)]
    cfg.gain = 4.0
    out.append(fn(vec(), cfg))
    cfg.offset = 10.0
    out.append(fn(vec(), cfg))
    del cfg.gain, cfg.offset
    return out + [fn(vec(), cfg)]


def case_guard_class_attr(jit):
    class Base:
        rate = 2.0

    class Child(Base):
        pass

    @jit
    def fn(x, obj):
        return (x + 1) * obj.rate + Base.rate

    obj = Child()
    out = [fn(vec(), obj)]
    for owner, rate in ((Base, 3.0), (Child, 5.0), (obj, 7.0)):
        owner.rate = rate
        out.append(fn(vec(), obj))
    return out


def case_guard_layer_forward_patched(jit):
    @jit
    def fn(x, layer):
        return layer(x + 1) * 2

    layer = linear()
    out = [fn(vec(), layer)]
    layer.forward = lambda t: t * 100
    out.append(fn(vec(), layer))
    del layer.forward
    return out + [fn(vec(), layer)]


def case_guard_sublayer_replaced(jit):
    @jit
    def fn(x, net):
        return net(x + 1) * 2

    net = paddle.nn.Sequential(linear(), paddle.nn.ReLU())
    out = [fn(vec(), net)]
    net[1] = paddle.nn.Tanh()
    out.append(fn(vec(), net))
    net.add_sublayer("tail", paddle.nn.Sigmoid())
    return out + [fn(vec(), net)]


def case_guard_builtin_layer_setting(jit):
    @jit
    def fn(x, drop):
        return drop(x + 1) * 2

    drop, out = paddle.nn.Dropout(0.0), []
    for drop.p in (0.0, 1.0, 0.0):
        out.append(fn(vec(), drop))
    return out


def case_guard_defaults_changed(jit):
    def helper(t, gain=2.0, *, bias=1.0):
        return t * gain + bias

    @jit
    def fn(x):
        return helper(x + 1) - 1

    out = [fn(vec())]
    helper.__defaults__ = (10.0,)
    out.append(fn(vec()))
    helper.__kwdefaults__["bias"] = -7.0
    return out + [fn(vec())]


def case_guard_dict_order(jit):
    @jit
    def fn(x, terms):
        y = x + 1
        for value in terms.values():
            y = y * 2 + value
        return y - 1, list(terms)

    return [
        fn(vec(), d) for d in ({"a": 1.0, "b": 5.0}, {"b": 5.0, "a": 1.0}, {"a": 1.0, "c": 5.0})
    ]


def case_guard_dict_membership(jit):
    @jit
    def fn(x, options):
        y = x * 2
        if "flip" in options:
            y = -y
        return y + options.get("bias", 0.5)

    return [
        fn(vec(), d)
        for d in ({"other": 1}, {"flip": 1}, {"bias": 9.0}, {}, {"flip": 0, "bias": 2.0})
    ]


def case_guard_signed_zero_and_nan(jit):
    @jit
    def fn(x, k):
        return 1 / ((x + 5) * k), math.copysign(1.0, k)

    return [fn(vec(), k) for k in (0.0, -0.0, NAN, float("nan"), INF, 0.0)]


def case_guard_train_eval(jit):
    @jit
    def fn(x, net):
        return net(x * 2) + 1

    net, out = paddle.nn.Sequential(linear(), paddle.nn.BatchNorm1D(3)), []
    for switch in (net.train, net.eval, net.train, net[1].eval):
        switch()
        out.append([fn(ramp(4, 3), net), net[1]._mean.clone()])
    return out


def case_guard_default_dtype(jit):
    @jit
    def fn(x):
        return x * 2, paddle.ones([2]) / 3

    out = []
    for dtype in ("float32", "float64", "float32"):
        paddle.set_default_dtype(dtype)
        out.append(fn(vec()))
    return out


def case_guard_stop_gradient(jit):
    @jit
    def fn(x, layer):
        return layer(x * 2).sum()

    layer, out = linear(), []
    for frozen, grad in ((True, False), (False, False), (True, True), (False, True)):
        layer.weight.stop_gradient = frozen
        layer.clear_gradients(set_to_zero=False)
        x = vec(grad=grad)
        fn(x, layer).backward()
        out.append([x.grad, None if layer.weight.grad is None else layer.weight.grad.clone()])
    return out


def case_guard_aliased_list_args(jit):
    @jit
    def fn(x, left, right):
        y = x + 1
        left.append(1)
        return y * len(right)

    shared, a, b = [0], [0], [0]
    return [fn(vec(), a, b), fn(vec(), shared, shared), a, b, shared]


def case_guard_hook_added_later(jit):
    @jit
    def fn(x, layer):
        return layer(x + 1) * 2

    layer = linear()
    out = [fn(vec(), layer)]
    post = layer.register_forward_post_hook(lambda module, args, result: result + 50)
    out.append(fn(vec(), layer))
    post.remove()
    layer.register_forward_pre_hook(lambda module, args: (args[0] * 0,))
    return out + [fn(vec(), layer)]


def case_guard_short_lived_objects(jit):
    @jit
    def fn(x, op):
        return op(x + 1) * 2

    def call(slope):
        result = fn(vec(), paddle.nn.LeakyReLU(slope))
        gc.collect()
        return result

    return [call(slope / 10) for slope in range(1, 6)]


def case_effect_list_methods(jit):
    @jit
    def fn(x, items):
        y = x * 2
        items.append(y.sum())
        items.insert(-1, "mark")
        first = items.pop(0)
        items.reverse()
        return y + 1, first

    items = [1, 2]
    return [[fn(vec(i), items), list(items)] for i in range(3)]


def case_effect_list_slice_assignment(jit):
    @jit
    def fn(x, items):
        y = x * 2
        items[1:3] = [y.max()]
        del items[-1]
        items[-1] = "end"
        return y + len(items)

    items = list(range(9))
    return [[fn(vec(), items), list(items)] for _ in range(3)]


def case_effect_dict_methods(jit):
    @jit
    def fn(x, table):
        y = x * 2
        table["old"] = table.pop("old") + 1
        table.setdefault("seen", []).append(len(table))
        table.update(total=y.sum())
        return y + table["old"]

    table = {"old": 0, "other": 1}
    return [[fn(vec(), table), list(table)] for _ in range(3)] + [table]


def case_effect_set_and_deque(jit):
    @jit
    def fn(x, seen, window, key):
        y = x * 2
        seen.add(key)
        seen.discard("start")
        window.append(y.sum())
        return y * len(seen) + sum(window)

    seen, window = {"start"}, collections.deque(maxlen=2)
    return [fn(vec(i), seen, window, key) for i, key in enumerate("abac")] + [seen, window]


def case_effect_attr_set_and_delete(jit):
    @jit
    def fn(x, state):
        y = x * 2
        state.calls += 1
        state.scratch = y
        state.total = state.total + state.scratch
        del state.scratch
        return y * state.calls, hasattr(state, "scratch")

    state = Box(calls=0, total=vec())
    return [fn(vec(), state) for _ in range(3)] + [vars(state)]


def case_effect_class_level_registry(jit):
    class Registry:
        count = 0
        sums = []

    @jit
    def fn(x):
        y = x * 2
        Registry.count += 1
        Registry.sums.append(y.sum())
        return y + Registry.count

    return [fn(vec(i)) for i in range(3)] + [Registry.count, Registry.sums]


def case_effect_global_written_by_callee(jit):
    global TICKS
    TICKS = 0

    def tick():
        global TICKS
        TICKS += 1

    @jit
    def fn(x):
        y = x + TICKS
        tick()
        return y * TICKS

    return [[fn(vec()), TICKS] for _ in range(4)]


def case_effect_nonlocal_written_by_callee(jit):
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    @jit
    def fn(x):
        return (x + 1) * count() - 1

    return [[fn(vec()), calls] for _ in range(4)]


def case_effect_print_order(jit):
    @jit
    def fn(x, log):
        y = x * 2
        print("before", log)
        log.append(len(log))
        print("after", log, float(y.sum()), sep="|")
        log.append("tail")
        return y + 1

    log = []
    return [fn(vec(i), log) for i in range(3)] + [log]


def case_effect_warning_every_call(jit):
    @jit
    def fn(x):
        y = x * 2
        warnings.warn("mind the gap", UserWarning, stacklevel=1)
        return y + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = [fn(vec()) for _ in range(3)]
    return out, sum("mind the gap" in str(item.message) for item in caught)


def case_effect_layer_buffer_rebound(jit):
    class Average(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", paddle.zeros([3]))

        def forward(self, x):
            self.level = self.level * 0.5 + x
            return x - self.level

    @jit
    def fn(x, layer):
        return layer(x + 1) * 2

    layer = Average()
    return [fn(vec(), layer) for _ in range(3)] + [dict(layer.state_dict())]


def case_alias_inplace_on_input(jit):
    @jit
    def fn(x):
        before = x * 2
        x.add_(before)
        return before + x

    x = vec()
    return [[fn(x), x.clone()] for _ in range(3)]


def case_alias_inplace_result_unused(jit):
    @jit
    def fn(x, state):
        y = x * 2
        state.scale_(0.5)
        return y + 1

    state = vec()
    return [[fn(vec(), state), state.clone()] for _ in range(3)]


def case_alias_setitem_on_input(jit):
    @jit
    def fn(x, row):
        y = x * 2
        x[row] = y[0] + 10
        return x + y

    x = ramp(3, 2)
    return [[fn(x, row), x.clone()] for row in (1, -1, 1)]


def case_alias_write_through_slice(jit):
    @jit
    def fn(x):
        y = x * 2
        row = y[0]
        row[1] = 50.0
        return y + 1

    return [fn(ramp(2, 3)) for _ in range(2)]


def case_alias_returned_view(jit):
    @jit
    def fn(x):
        y = x * 2
        return x[1], y + 1

    out = []
    for _ in range(2):
        x = ramp(2, 3)
        row, y = fn(x)
        row[0] = 50.0
        out.append([x, row, y])
    return out


def case_alias_overlapping_inputs(jit):
    @jit
    def fn(a, b):
        y = b * 2
        a[1] = 40.0
        return y + b

    base = ramp(4)
    return [fn(ramp(3), ramp(3)), fn(base[:3], base[1:]), base]


def case_alias_noop_returns_input(jit):
    @jit
    def fn(x):
        y = x * 2
        return x.astype("float32"), x.clone(), y + 1

    out = []
    for _ in range(2):
        x = vec()
        same, copy, y = fn(x)
        x[0] = 50.0
        out.append([same, copy, y, same is x, copy is x])
    return out


def case_alias_outputs_are_fresh(jit):
    @jit
    def fn(x):
        return x * 2, x * 2, paddle.zeros([3])

    out = []
    for i in range(3):
        first, second, zeros = fn(vec())
        first[0] = 50.0 + i
        zeros[i] = 9.0
        out.append([first, second, zeros])
    return out


def case_flow_for_break_else(jit):
    @jit
    def fn(x, limit):
        y = x * 2
        for i in range(4):
            y = y + 1
            if y.sum() > limit:
                break
            if i % 2:
                continue
            y = y * 1.5
        else:
            i = -1
        return y - 1, i

    return [fn(vec(), limit) for limit in (0.0, 15.0, 1000.0, 0.0)]


def case_flow_while_on_tensor(jit):
    @jit
    def fn(x):
        y, steps = x.abs(), 0
        while y.max() > 1:
            y, steps = y / 2, steps + 1
        return y + steps, steps

    return [fn(vec(top, 0.1)) for top in (9, 0.5, 3, 9)]


def case_flow_with_custom_context(jit):
    @contextlib.contextmanager
    def louder(state):
        state.gain *= 10
        try:
            yield state
        finally:
            state.gain /= 10

    @jit
    def fn(x, state):
        y = x * state.gain
        with louder(state) as inner:
            if y.sum() > 0:
                y = y * inner.gain
        return y + state.gain

    state = Box(gain=2.0)
    return [fn(vec(v), state) for v in (1, -1, 2)] + [state.gain]


def case_flow_break_inside_no_grad(jit):
    @jit
    def fn(x):
        y = x * 2
        with paddle.no_grad():
            inside = y + 1
            if inside.sum() > 0:
                inside = y * 3
        return inside, y * inside

    return [[fn(vec(v, grad=True)), paddle.is_grad_enabled()] for v in (1, -5, 2)]


def case_flow_break_in_nested_call(jit):
    def inner(t, log):
        log.append("inner")
        return t * int(t.sum())

    def middle(t, log):
        log.append("middle")
        return (t + 1) + inner(t - 1, log)

    @jit
    def fn(x, log):
        return x * 2 + middle(x * 3, log) * 0.5

    log = []
    return [fn(vec(v, 1), log) for v in (1, 2, 1)] + [log]


def case_flow_closure_across_break(jit):
    @jit
    def fn(x):
        y = x * 2

        def read():
            return y + 1

        first = read()
        y = y * float(y.max())
        return first + read(), read

    results = [fn(vec(v)) for v in (1, 2, 3)]
    return [[value, read()] for value, read in results]


def case_flow_match(jit):
    @jit
    def fn(x, command):
        y = x * 2
        match command:
            case ["add", amount, *rest]:
                y = y + amount + len(rest)
            case {"scale": float(factor)}:
                y = y * factor
            case Box(floor=floor) if y.min() < floor:
                y = y.clip(min=floor)
            case _:
                y = -y
        return y + 1

    commands = (["add", 1], ("add", 2, 0), {"scale": 2.0}, {"scale": 2}, Box(floor=0.0), None)
    return [fn(vec(), command) for command in commands]


def case_flow_walrus_short_circuit(jit):
    @jit
    def fn(x, fallback):
        y = x * 2
        if (peak := y.max().item()) > 3 and 0 < y.min() < 10:
            y = y / peak
        return y + (fallback or peak), fallback and peak

    return [fn(vec(v, 2), fallback) for v, fallback in ((1, 0), (-1, 2.5), (7, None), (1, 0))]


def case_flow_recursion_with_star_args(jit):
    @jit
    def fn(head, *rest, **options):
        y = head * options.get("gain", 1.0)
        if rest:
            y = y + fn(*rest, **{**options, "gain": 2.0})
        return y - 1

    return [fn(vec()), fn(vec(), vec(), vec(), gain=3.0), fn(vec(), vec(), extra=1)]


def case_exc_user_error_after_effects(jit):
    class Rejected(Exception):
        pass

    @jit
    def fn(x, state, bad):
        y = x * 2
        state.last = y
        if bad:
            raise Rejected(f"bad={bad}")
        return y + 1

    state = Box()
    return [[attempt(Rejected, fn, vec(v), state, v % 2), state.last] for v in range(4)]


def case_exc_python_errors_caught(jit):
    @jit
    def fn(x, table, key):
        y = x * 2
        try:
            y = y + table[key]
        except KeyError as error:
            y = y - len(error.args[0])
        else:
            y = y * 10
        return y + 1

    return [fn(vec(), {"ok": 2.0}, key) for key in ("ok", "absent", "ok", "no")]


def case_exc_shape_error_escapes(jit):
    @jit
    def fn(a, b):
        return paddle.matmul(a * 2, b) + 1

    return [attempt(ValueError, fn, ramp(2, 3), ramp(n, 2), message=False) for n in (3, 4, 3)]


def case_exc_data_error_caught(jit):
    @jit
    def fn(x, index):
        y = x * 2
        try:
            y = paddle.gather(y, index)
        except (IndexError, ValueError):
            y = y[:1] * 0
        return y + 1

    return [fn(vec(), vec(i, dtype="int64")) for i in (1, 40, 2)]


def case_exc_unused_op_still_fails(jit):
    @jit
    def fn(x, index):
        y = x * 2
        paddle.gather(y, index)
        return y + 1

    errors = (IndexError, ValueError)
    return [attempt(errors, fn, vec(), vec(i, dtype="int64"), message=False) for i in (1, 40, 2)]


def case_exc_chained_cause(jit):
    @jit
    def fn(x, text):
        y = x * 2
        try:
            amount = int(text)
        except ValueError as error:
            raise LookupError("no amount", y + 1) from error
        return y + amount

    out = []
    for text in ("3", "three", "4"):
        try:
            out.append(fn(vec(), text))
        except LookupError as error:
            out.append([error.args, type(error.__cause__).__name__, error.__suppress_context__])
    return out


def case_exc_unbound_local(jit):
    @jit
    def fn(x):
        y = x * 2
        if y.sum() > 0:
            extra = y + 1
        return y * extra

    return [attempt(NameError, fn, vec(v)) for v in (1, -1, 2)]


def case_gen_lazy_interleaving(jit):
    def produce(t, log):
        for i in range(5):
            log.append(f"make {i}")
            yield t + i

    @jit
    def fn(x, log):
        y = x * 2
        for i, part in zip(range(2), produce(y, log)):
            log.append(f"use {i}")
            y = y + part
        return y - 1

    logs = [[], []]
    return [fn(vec(), log) for log in logs] + logs


def case_gen_iterator_arguments(jit):
    @jit
    def fn(x, source):
        return (x + 1) * next(source) - 1

    sources = (iter([1, 2, 3, 4]), itertools.count(5), (k * k for k in range(9)))
    return [[fn(vec(), source), fn(vec(), source), next(source)] for source in sources]


def case_gen_escapes_unstarted(jit):
    @jit
    def fn(x, state):
        y = x * 2
        return (y * state.gain + i for i in range(2)), y + 1

    out = []
    for gain in (3.0, 4.0):
        state = Box(gain=1.0)
        stream, y = fn(vec(), state)
        state.gain = gain
        out.append([type(stream).__name__, list(stream), y])
    return out


def case_gen_yield_from_and_close(jit):
    def inner(t, log):
        try:
            yield t + 1
            yield t + 2
        finally:
            log.append("closed")

    def outer(t, log):
        yield from inner(t, log)

    @jit
    def fn(x, log):
        stream = outer(x * 2, log)
        first = next(stream)
        stream.close()
        log.append("after")
        return first * 3

    logs = [[], []]
    return [fn(vec(), log) for log in logs] + logs


def case_gen_coroutines_interleave(jit):
    @jit
    async def fn(x, name, log):
        y = x * 2
        log.append(name)
        await asyncio.sleep(0)
        log.append(name.upper())
        return y + 1

    async def both(log):
        return await asyncio.gather(fn(vec(1), "a", log), fn(vec(2), "b", log))

    log = []
    return asyncio.run(both(log)), log


def case_proto_reflected_operators(jit):
    class Left:
        def __add__(self, other):
            return NotImplemented

    class Right:
        def __init__(self, value):
            self.value = value

        def __radd__(self, other):
            return self.value * 10

    @jit
    def fn(x, left):
        return (left + Right(x * 2)) - 1

    return [fn(vec(v), Left()) for v in (1, 2)]


def case_proto_getattr_setattr(jit):
    log = []

    class Proxy:
        def __getattr__(self, name):
            if name != "gain":
                raise AttributeError(name)
            log.append("get")
            return 2.0

        def __setattr__(self, name, value):
            log.append("set")
            object.__setattr__(self, name, value * 10)

    @jit
    def fn(x, proxy):
        y = (x + 1) * proxy.gain
        proxy.bias = 1.0
        return y + proxy.bias

    return [fn(vec(), Proxy()) for _ in range(3)] + [log]


def case_proto_property_with_effects(jit):
    class Meter:
        reads = 0

        @property
        def value(self):
            self.reads += 1
            return float(self.reads)

    @jit
    def fn(x, meter):
        return (x + meter.value) * meter.value - 1

    meter = Meter()
    return [[fn(vec(), meter), meter.reads] for _ in range(3)]


def case_proto_dataclass(jit):
    @dataclasses.dataclass
    class Batch:
        data: object
        weight: float = 1.0
        tags: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.weight *= 2

    @jit
    def fn(batch):
        made = Batch(batch.data * 2, batch.weight)
        made.tags.append("new")
        return made, made.data * made.weight

    results = [fn(Batch(vec(), weight)) for weight in (1.0, 3.0, 1.0)]
    return [[type(made) is Batch, vars(made), y] for made, y in results]


def case_proto_namedtuple(jit):
    Pair = collections.namedtuple("Pair", "low high")
    Swapped = collections.namedtuple("Swapped", "high low")

    @jit
    def fn(pair):
        span = pair.high * 2 - pair.low
        return pair._replace(low=span + 1), Pair(span, high=span * 2)

    return [fn(kind(vec(1), vec(5))) for kind in (Pair, Swapped, Pair)]


def case_proto_slots(jit):
    class Cell:
        __slots__ = ("value",)

    @jit
    def fn(x, cell):
        y = x * 2
        cell.value = getattr(cell, "value", 0.0) + y
        return cell.value + 1

    cell = Cell()
    return [fn(vec(), cell) for _ in range(3)] + [cell.value]


def case_proto_metaclass(jit):
    class Counting(type):
        made = 0

        def __call__(cls, value):
            Counting.made += 1
            return super().__call__(value + Counting.made)

    class Node(metaclass=Counting):
        def __init__(self, value):
            self.value = value

    @jit
    def fn(x):
        return Node(x * 2).value * 3

    return [fn(vec()) for _ in range(3)] + [Counting.made]


def case_proto_partial(jit):
    def affine(gain, t, bias=0.0):
        return t * gain + bias

    @jit
    def fn(x, op):
        return op(x + 1) + op(x, bias=100.0) + op(x)

    op = functools.partial(affine, 2.0, bias=1.0)
    out = [fn(vec(), op), fn(vec(), functools.partial(affine, 3.0, bias=1.0))]
    op.keywords["bias"] = -4.0
    return out + [fn(vec(), op), dict(op.keywords)]


def case_proto_lru_cache(jit):
    state = Box(base=1.0)

    @functools.cache
    def table(size):
        return paddle.full([size], state.base)

    @jit
    def fn(x):
        return (x + 1) * table(3) - 1

    out = [fn(vec())]
    state.base = 9.0
    out += [fn(vec()), tuple(table.cache_info())]
    table.cache_clear()
    return out + [fn(vec())]


def case_grad_hook_on_intermediate(jit):
    log = []

    def hook(grad):
        log.append(grad.numpy().tolist())
        return grad * 10

    @jit
    def fn(x):
        y = x * 2
        y.register_hook(hook)
        return (y * y).sum()

    xs = [vec(v, grad=True) for v in (1, 2)]
    for x in xs:
        fn(x).backward()
    return [x.grad for x in xs], log


def case_grad_between_two_outputs(jit):
    @jit
    def fn(x):
        hidden = x * 2
        return hidden, (hidden * hidden).sum()

    out = []
    for _ in range(2):
        x = vec(grad=True)
        hidden, loss = fn(x)
        hidden.register_hook(lambda grad: grad * 10)
        loss.backward()
        out.append(x.grad)
    return out


def case_grad_double_outside(jit):
    @jit
    def fn(x):
        return (x * x * x).sum()

    out = []
    for v in (1, 2):
        x = vec(v, 3, grad=True)
        (first,) = paddle.grad(fn(x), x, create_graph=True)
        (first.sum() + x.sum()).backward()
        out.append([x.grad, first])
    return out


def case_grad_penalty_inside(jit):
    @jit
    def fn(x):
        y = (x * x * x).sum()
        (slope,) = paddle.grad(y, x, create_graph=True)
        return y + (slope * slope).sum()

    xs = [vec(v, 3, grad=True) for v in (1, 2)]
    for x in xs:
        fn(x).backward()
    return [x.grad for x in xs]


def case_grad_two_forwards_one_backward(jit):
    @jit
    def fn(x, layer):
        return layer(x * 2).tanh().sum()

    layer = linear()
    losses = [fn(vec(v, 0.1, 0.2), layer) for v in (0.1, 0.5, -0.3)]
    (losses[2] * 3 + losses[0]).backward()
    first = layer.weight.grad.clone()
    losses[1].backward()
    return first, layer.weight.grad, layer.bias.grad


def case_grad_unused_branch_stays_none(jit):
    @jit
    def fn(a, b, unused):
        return (a * 2).sum(), (b * 3).sum()

    out = []
    for pick in (0, 1):
        args = [vec(grad=True) for _ in range(3)]
        fn(*args)[pick].backward()
        out.append([arg.grad for arg in args])
    return out


def case_grad_whole_training_step(jit):
    @jit
    def step(x, layer, optimizer):
        loss = (layer(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.detach() * 2

    layer = linear()
    optimizer = paddle.optimizer.Momentum(0.05, parameters=layer.parameters())
    return [step(ramp(2, 3), layer, optimizer) for _ in range(3)] + [layer.weight]


def case_grad_saved_tensor_overwritten(jit):
    @jit
    def fn(x, w):
        return (x * w * x).sum()

    out = []
    for overwrite in (False, True):
        x, w = vec(grad=True), vec(4, 5, 6)
        loss = fn(x, w)
        if overwrite:
            w.scale_(100.0)
        out.append([attempt(RuntimeError, loss.backward, message=False), x.grad])
    return out


def case_rng_draw_order(jit):
    @jit
    def fn(x):
        y = x * 2
        first, second, third = paddle.rand([3]), paddle.rand([3]), paddle.randn([3])
        return (y + third) * second - first

    paddle.seed(3)
    return [fn(vec()) for _ in range(3)] + [paddle.rand([2])]


def case_rng_unused_draw_advances(jit):
    @jit
    def fn(x):
        y = x * 2
        paddle.rand([4])
        return y + paddle.rand([3])

    paddle.seed(4)
    return [fn(vec()) for _ in range(3)] + [paddle.rand([2])]


def case_rng_python_random(jit):
    @jit
    def fn(x, private):
        y = x * random.random()
        order = [0, 1, 2, 3, 4]
        random.shuffle(order)
        return y + private.randint(0, 99), order

    random.seed(6)
    private = random.Random(7)
    return [fn(vec(), private) for _ in range(4)] + [random.random(), private.random()]


def case_rng_numpy_random(jit):
    @jit
    def fn(x, generator):
        y = x * float(np.random.rand())
        return y + paddle.to_tensor(generator.normal(size=3).astype("float32"))

    np.random.seed(8)
    generator = np.random.default_rng(9)
    return [fn(vec(), generator) for _ in range(4)] + [np.random.rand(), generator.random()]


def case_shape_branch_on_size(jit):
    @jit
    def fn(x):
        y = x * 2
        if y.shape[0] % 2:
            y = paddle.concat([y, y[:1]])
        for _ in range(len(y) // 3):
            y = y + 1
        return y * 3

    return [fn(ramp(n)) for n in (2, 3, 4, 5, 6, 9, 8)]


def case_shape_size_arithmetic(jit):
    @jit
    def fn(x):
        y = x * 2
        n = y.shape[0]
        return y + (-n) % 4, (3 - n) // 2, n / 7, round(n * 7, -1), n**30

    return [fn(ramp(n)) for n in (2, 3, 4, 5, 6, 7)]


def case_shape_squeeze_turns_active(jit):
    @jit
    def fn(x):
        y = (x * 2).squeeze()
        return y + y.ndim

    return [fn(ramp(n, 2)) for n in (2, 3, 4, 5, 1, 3)]


def case_shape_broadcast_gradient(jit):
    @jit
    def fn(a, b):
        return ((a * 2) * b).sum()

    out = []
    for rows_a, rows_b in ((2, 2), (3, 3), (4, 4), (1, 4), (4, 1)):
        a, b = ramp(rows_a, 2, grad=True), ramp(rows_b, 2, grad=True)
        fn(a, b).backward()
        out.append([a.grad, b.grad])
    return out


def case_shape_data_dependent(jit):
    @jit
    def fn(x):
        y = x * 2
        kept = y[y > 0]
        return kept + kept.shape[0], len(paddle.unique(y)), paddle.nonzero(y > 0) + 1

    return [fn(x) for x in (vec(), vec(1, 1, 1), vec(-1, -2, -3), vec(5, -1, -1))]


def case_shape_varying_slice_bounds(jit):
    @jit
    def fn(x, start, stop):
        return (x * 2)[start:stop] + 1

    return [fn(ramp(6), a, b) for a, b in ((0, 2), (1, 4), (2, 5), (-4, -1), (3, 99), (4, 2))]


def case_numeric_python_int_unbounded(jit):
    @jit
    def fn(x, n):
        y = x * 2
        big = n * n * n
        return y + big % 1000, big

    return [fn(vec(), n) for n in (2, 3, 4, 5, 3_000_001, 2**40 + 1)]


def case_numeric_large_scalars(jit):
    @jit
    def fn(x, k):
        return (x * 1 + k) - 1

    ints = [fn(vec(dtype="int64"), k) for k in (2, 3, 4, 2**24 + 1, 2**40 + 1)]
    return ints, [fn(vec(dtype="float64"), k) for k in (0.5, 1e100, -1e300)]


def case_numeric_dtype_promotion(jit):
    @jit
    def fn(a, b):
        y = a + a
        return y * b, y / 2, y + 0.5

    pairs = (("float32", "float64"), ("float64", "float32"), ("int32", "int32"), ("int64", "int64"))
    out = [fn(vec(dtype=a), vec(dtype=b)) for a, b in pairs]
    return out + [fn(vec(), paddle.to_tensor(2.0, dtype="float64"))]


def case_numeric_varying_scalar_keeps_dtype(jit):
    @jit
    def fn(x, k):
        y = x + x
        return y * k + 1, y * (k / 2) + 1

    return [fn(vec(dtype=dtype), k) for dtype in ("int32", "float32") for k in (2, 3, 4, 5)]


def case_numeric_nan_inf_ops(jit):
    @jit
    def fn(x):
        y = x * 2
        picked = paddle.where(paddle.isfinite(y), y, paddle.zeros_like(y))
        return y.max(), y.argmax(), F.softmax(y), F.relu(y), picked + 1, y * 0, y - y, y == y

    return [fn(x) for x in (vec(), vec(NAN, 1, 2), vec(1, INF, -INF), vec(-INF, -INF, -INF))]


def case_numpy_array_changed_between_calls(jit):
    @jit
    def fn(x, weights):
        return (x + 1) * paddle.to_tensor(weights) - 1

    weights = np.ones(3, dtype="float32")
    out = [fn(vec(), weights)]
    weights[1] = 7
    return out + [fn(vec(), weights), fn(vec(), weights.astype("float64"))]


def case_numpy_scalar_types(jit):
    @jit
    def fn(x, k):
        return (x + 1) * float(k) - 1, k + k, np.sqrt(k)

    return [fn(vec(), k) for k in (np.float32(2), np.float32(3), np.float64(2), np.int64(2), 2.0)]


def case_numpy_round_trip(jit):
    @jit
    def fn(x):
        host = (x * 2).numpy()
        order = np.argsort(host)
        return paddle.to_tensor(host[order]) + 1, order, np.add(host, 1).mean()

    return [fn(x) for x in (vec(), vec(3, 2, 1), vec(0, 5, 1))]


def case_thread_local_and_context_state(jit):
    local, bias = threading.local(), contextvars.ContextVar("bias", default=0.0)

    @jit
    def fn(x):
        return (x + 1) * local.gain + bias.get()

    def job(gain):
        local.gain = gain
        bias.set(gain * 10)
        return fn(vec())

    return [job(2.0), in_threads(lambda: job(3.0)), in_threads(lambda: job(4.0)), fn(vec())]


def case_thread_concurrent_first_calls(jit):
    start = threading.Barrier(3)

    @jit
    def fn(x, gain):
        return ((x + 1) * gain).tanh().sum()

    def job(size):
        start.wait(10)
        return [fn(ramp(size), 0.1 * size) for _ in range(5)]

    return in_threads(*(functools.partial(job, size) for size in (2, 3, 4)))


def case_thread_handshake_mid_call(jit):
    @jit
    def fn(x, state, asked, answered):
        y = x * state.gain
        state.request = 5.0
        asked.set()
        answered.wait(5)
        return y + state.gain

    def reply(state, asked, answered):
        asked.wait(5)
        state.gain = state.request * 2
        answered.set()

    out = []
    for _ in range(2):
        args = (Box(gain=1.0, request=0.0), threading.Event(), threading.Event())
        out.append(in_threads(lambda: fn(vec(), *args), lambda: reply(*args)))
    return out


def case_grad_outputs_backward_in_turn(jit):
    @jit
    def fn(x, y):
        return (x * 2).tanh().sum(), (y * 3).sin().sum()

    x, y = vec(grad=True), vec(4, 5, grad=True)
    for loss in fn(x, y):
        loss.backward()
    return x.grad, y.grad


def case_guard_weights_updated_after_warm_up(jit):
    paddle.seed(0)
    net = paddle.nn.Sequential(
        paddle.nn.Conv2D(2, 16, 3),
        paddle.nn.BatchNorm2D(16),
        paddle.nn.Flatten(),
        paddle.nn.Linear(64, 32),
    )
    net.eval()
    x, fn = paddle.randn([2, 2, 4, 4]), jit(lambda x: net(x))

    def infer():
        with paddle.no_grad():
            return fn(x)

    out = [infer(), infer()]
    net(x).sum().backward()
    paddle.optimizer.SGD(0.001, parameters=net.parameters()).step()
    out.append(infer())
    net[0].weight.set_value(net[0].weight * 0.5)
    out.append(infer())
    net.set_state_dict({name: value * 0.9 for name, value in net.state_dict().items()})
    return [*out, infer()]
