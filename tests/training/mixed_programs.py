"""Draws programs that mix decorated parts with autograd, and compares them with eager.

`python -m training.mixed_programs SEED`, from `tests/`, prints a program and runs it.
"""

import collections
import random
import re
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.recompute import recompute

import sotjit

# A last `* 1` keeps eager from overwriting a gradient that it returns, or reading a changed result.
# Each takes and gives tensors of the shape [rows, 4]. `w` is a matrix, and `v` a vector.
TWICE_DIFFERENTIABLE = [
    "{a} + {b}",
    "{a} - {b} * 0.5",
    "{a} * {b}",
    "{a} * {b}",
    "{a} / ({b}.square() + 1)",
    "{a} @ {w}",
    "{a} @ {w}.T",
    "F.linear({a}, {w}, {v})",
    "{a} * {v}",
    "{a} + {v}",
    "{a}.tanh()",
    "{a}.sin()",
    "F.sigmoid({a})",
    "F.silu({a} * 2) * 0.5",
    "F.softplus({a})",
    "F.relu({a} + 0.1)",
    "F.leaky_relu({a} + 0.1)",
    "F.elu({a} + 0.1) * 1",
    "({a} * 0.3).tanh().exp()",
    "({a}.square() + 1).rsqrt() * 2",
    "({a}.square() + 1).log()",
    "{a}.tanh() ** 3",
    "{a} - {b}.mean(0)",
    "{a} * {b}.mean(1, keepdim=True)",
    "{a} * {b}.detach()",
    "({a} * 2).reshape([-1, 2]).sin().reshape([-1, 4]) * 1",
    "paddle.concat([{a}[:, :2] * 2, {a}[:, 2:] ** 2], 1)",
    "{a} + {b}[:, :1].clip(-1.1, 1.1)",
    "F.conv2d({a}[None, None], {w}.detach()[None, None, :3, :3], padding=1)[0, 0] * 1",
    "paddle.bmm({a}.reshape([-1, 2, 2]), {b}.reshape([-1, 2, 2])).reshape([-1, 4]).tanh()",
    "{a}.flip([1]) + {b}.sum(1, keepdim=True) * 0.25",
    "paddle.index_select({a}, paddle.to_tensor([1, 1, 0, 3]), 1)",
    "paddle.maximum({a}, {b} * 0.5 + 0.123)",
    "({a} * 1).scale_(0.5)",
    "interrupt({a})",
    "paddle.where({a} > 0.123, {a}, {b})",
    "({a}.astype('float64') * 2).sin().astype('float32')",
]
# Eager's `paddle.grad` goes behind all their operands, as hooks and refusals would show.
UNPRUNED = ["paddle.concat([{a}[:, :2], {b}[:, 2:]], 1)", "paddle.stack([{a}, {b}]).mean(0)"]
ONCE_DIFFERENTIABLE = [
    "F.softmax({a})",
    "F.gelu({a})",
    "F.conv2d({a}.reshape([1, 1, -1, 4]), {w}[:3, :3].reshape([1, 1, 3, 3]), padding=1)[0, 0] * 1",
    "F.log_softmax({a})",
    "F.normalize({a} + {v})",
    "F.softmax({a} @ {w}.T) @ {w}",
    "F.layer_norm({a} + c0, [4]) * {v}",
    "F.dropout({a}, 0.25)",
    "{a}.tanh().cumprod(1)",
]
LAYERS = [
    "nn.Linear(4, 4)",
    "nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))",
    "nn.Sequential(nn.Linear(4, 6), nn.Silu(), nn.Linear(6, 4), nn.Sigmoid())",
    "nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh())",
    "Centred()",
    "nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.2), nn.Linear(4, 4, bias_attr=False))",
]
OPTIMIZERS = [
    "SGD(0.05, parameters, weight_decay=0.1)",
    "Momentum(0.05, 0.9, parameters, grad_clip=nn.ClipGradByGlobalNorm(1.0))",
    "AdamW(0.02, epsilon=0.01, parameters=parameters, weight_decay=0.5)",
]
BATCH = [
    "x0, x1, c0, c1 = (data(rows, 4) for _ in range(4))",
    "x0.stop_gradient = x1.stop_gradient = False",
]
HOOKS = ["None", "None", "g * 2", "g.detach() + 0.1 / rows"]


class Centred(nn.Layer):
    """It overwrites a running mean after using it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("mean", paddle.zeros([4]))

    def forward(self, x):
        y = self.linear(x - self.mean).tanh()
        self.mean.set_value(0.5 * self.mean + 0.5 * x.detach().mean(0))
        return y


def interrupt(x):
    """Breaks the graph."""
    return x * 2 if x.abs().sum() >= 0 else x


class Writer:
    """Writes one program. It sets up its parts, and runs the same statements for three turns."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.count = self.random.choice, 0
        self.higher = self.chance(0.6)
        self.ops = TWICE_DIFFERENTIABLE + ([] if self.higher else ONCE_DIFFERENTIABLE * 2)
        self.leaves = ["x0", "x1", "w0", "w1", "v0", "net.parameters()[0]", "net.parameters()[-1]"]
        self.behind = {}  # What each live tensor was made from, but for the weights.
        self.functions, self.live, self.is_hooked = {}, [], self.chance(0.6)
        self.ops += [] if self.is_hooked else UNPRUNED

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def source(self):
        lines = [
            f"rows = {self.pick([3, 3, 5, 9000])}",
            *BATCH,
            "w0, w1, v0 = parameter(4, 4), parameter(4, 4), parameter(4)",
            f"net, encoder = {self.pick(LAYERS)}, nn.Linear(4, 4)",
            "parameters = [w0, w1, v0, *net.parameters(), *encoder.parameters()]",
            f"optimizer = paddle.optimizer.{self.pick(OPTIMIZERS)}",
            "compiled_net, compiled_step = jit(net), jit(optimizer.step)",
        ]
        for _ in range(self.random.randint(1, 2)):
            lines += self.function()
        lines += self.whole_step()
        for leaf in self.random.sample(self.leaves, 2) if self.is_hooked else ():
            lines += self.hook(leaf)
        body = self.eager_op() + self.call()
        for _ in range(self.random.randint(3, 7)):
            body += self.statement()
        body += [*self.backward(), "see_all(x0, x1, *parameters)"]
        body += [self.pick(["optimizer.step()", "compiled_step()"])]
        body += ["optimizer.clear_grad()"] * self.chance(0.7)
        if self.chance(0.2):  # The sizes become symbols.
            body[:0] = ["rows += 1", *BATCH]
        lines += ["for turn in range(3):", *indented(body)]
        return "\n".join(["def program(jit, see, see_all, data, parameter):", *indented(lines)])

    def expression(self, values):
        a, b = self.pick([values[-1], *values[-2:]]), self.pick([*values, "b"])
        return self.pick(self.ops).format(a=a, b=b, w=self.pick(["w0", "w1"]), v="v0")

    def computation(self):
        values, lines = ["b", "a"], []
        for k in range(self.random.randint(2, 6)):
            expression = f"net({values[-1]})" if self.chance(0.1) else self.expression(values)
            lines.append(f"t{k} = {expression}")
            values.append(f"t{k}")
        return lines, values[2:]

    def function(self):
        name, (lines, values) = self.name("f"), self.computation()
        results = [values[-1], *[self.pick(values[:-1])] * self.chance(0.4)]
        self.functions[name] = len(results)
        return ["@jit", f"def {name}(a, b):", *indented([*lines, f"return {', '.join(results)}"])]

    def whole_step(self):
        lines, values = self.computation()
        lines.append(f"loss = ({values[-1]} * c1).mean() + (a @ w0).mean()")
        if self.higher and self.chance(0.4):
            lines.append("(slope,) = paddle.grad(loss, w0, create_graph=True)")
            lines.append("loss = loss + slope.square().sum()")
        lines += ["optimizer.clear_grad()"] * self.chance(0.2)
        lines.append("loss.backward()")
        lines += self.edit_gradient() * self.chance(0.3)
        lines += ["optimizer.step()"] * self.chance(0.7) + self.clear() * self.chance(0.6)
        return ["@jit", "def train(a, b):", *indented([*lines, "return loss"])]

    def statement(self):
        kinds = {
            self.call: 4,
            self.eager_op: 2,
            self.partial_gradient: 2,
            self.backward: 1.5,
            self.hook: self.is_hooked,
            self.write: 1,
            self.edit_gradient: 1,
            self.clear: 1,
            self.update: 1,
            self.train: 1,
        }
        if not self.live:
            return self.call()
        return self.random.choices([*kinds], [*kinds.values()])[0]()

    def operand(self):
        return self.pick([*self.live[-3:], *self.live[-2:], "x0", "x0", "x1", "c0"])

    def assign(self, expression, count=1):
        names = [self.name("h") for _ in range(count)]
        read = re.findall(r"\b[hxc]\d+", expression)
        found = [*read, *(x for name in read for x in self.behind.get(name, ()))]
        self.behind |= {name: [*found, *names[k + 1 :]] for k, name in enumerate(names)}
        self.live += names[::-1]
        return [f"{', '.join(names)} = {expression}", f"see({', '.join(names)})"]

    def ancestors(self):
        return self.behind[self.live[-1]]

    def call(self):
        if self.chance(0.25):
            lines = self.assign(f"compiled_net({self.operand()})")
        else:
            name, operands = self.pick([*self.functions]), f"{self.operand()}, {self.operand()}"
            lines = self.assign(f"{name}({operands})", self.functions[name])
        return lines + self.meddle() + (self.partial_gradient() if self.chance(0.6) else [])

    def meddle(self):
        lines = self.hook() if self.is_hooked and self.chance(0.5) else []
        return lines + (self.write() if self.chance(0.4) else [])

    def eager_op(self):
        if self.chance(0.4) and self.is_hooked and not self.higher:
            return self.assign("recompute(encoder, x1)")
        return self.assign(self.pick(["x1 * 1", "encoder(c0)", f"{self.operand()} * 0.5"]))

    def loss(self):
        terms = [self.live[-1], *[self.pick(self.live[-3:])] * self.chance(0.3)]
        forms = ["({} * c1).mean()", "{}.square().mean()", "{}.mean()"]
        return " + ".join(self.pick(forms).format(term) for term in terms)

    def partial_gradient(self):
        first, name = self.pick([*self.ancestors() * 2, "w0"]), self.name("g")
        others = self.random.sample([*self.leaves, *self.live[-3:]], self.pick([0, 0, 1, 2]))
        targets, creates = dict.fromkeys([first, *others]), self.higher and self.chance(0.8)
        blocked = [x for x in self.ancestors() if x not in targets and self.chance(0.05)][:1]
        lines = [
            f"{name} = grad({self.loss()}, [{', '.join(targets)}], {creates}, {''.join(blocked)})",
            f"see(*{name})",
        ]
        if not creates:
            return lines
        slope, behind = (
            f"{name}[0].mean(0)" if first == "w0" else f"{name}[0] * rows",
            self.live[-1],
        )
        lines += self.assign(f"c0 * 1 if {name}[0] is None else c0 + {slope}  # Of {behind}.")
        lines += self.meddle()
        if self.chance(0.5):  # Which gradients are None shows only in a pass of its own.
            lines += ["optimizer.clear_grad(False)", "x1.clear_gradient(False)"]
            lines += [f"{self.live[-1]}.square().mean().backward(retain_graph=True)"]
            lines += ["see_all(x0, x1, *parameters)"]
        return lines

    def backward(self):
        retains = self.chance(0.3)
        lines = [f"({self.loss()}).backward(retain_graph={retains})"] if self.live else []
        self.live = self.live if retains else []
        return [*lines, "see(x0.grad, w0.grad)"]

    def hook(self, target=None):
        target, name = target or self.pick([*self.ancestors(), self.live[-1]]), self.name("hook")
        return [
            f"def {name}(g):",
            f"    see(g, by='{name}')",
            f"    return None if g is None else {self.pick(HOOKS)}",
            f"{target}.stop_gradient or {target}.register_hook({name})",
        ]

    def write(self):
        target = self.pick([*self.leaves[2:], *self.ancestors() * 3, self.live[-1]])
        if self.chance(0.7) or not self.is_hooked:  # These change no version.
            form = self.pick(["{0}.set_value({0} * 0.5 + 0.25)", "{0}.detach().copy_({0} * -1)"])
            return ["with paddle.no_grad():", f"    {form.format(target)}"]
        if target in self.live:
            return [f"{target}.scale_(0.5)"]
        return [f"{target}.detach().scale_(0.5)"]

    def edit_gradient(self):
        leaf = self.pick(self.leaves)
        edits = ["{0}.grad.scale_(0.5)", "{0}.grad = {0}.grad * 2", "{0}.grad.zero_()"]
        edit = ["with paddle.no_grad():", f"    {self.pick(edits).format(leaf)}"]
        return [f"if {leaf}.grad is not None:", *indented(edit)]

    def clear(self):
        owner = self.pick(["optimizer", "optimizer", "x0"])
        method = "clear_grad" if owner == "optimizer" else "clear_gradient"
        return [f"{owner}.{method}({self.chance(0.5)})"]

    def update(self):
        return [self.pick(["optimizer.step()", "compiled_step()"])]

    def train(self):
        return [f"see(train({self.pick(['x0', 'c0'])}, {self.pick(['x1', 'c0'])}))"]


def indented(lines):
    return [f"    {line}" for line in lines]


def grad(loss, targets, create_graph, blocked=None):
    """None for each target that the loss does not depend on."""
    asked = [x for x in targets if not x.stop_gradient and not loss.stop_gradient]
    blocked = [] if blocked is None or blocked.stop_gradient else [blocked]
    found = asked and paddle.grad(loss, asked, None, True, create_graph, True, True, blocked)
    return [next((g for x, g in zip(asked, found) if x is target), None) for target in targets]


def observe(source, jit):
    """What the program and each hook have seen, by line, and the error that ended it."""
    seen, draw = collections.defaultdict(list), np.random.default_rng(0).standard_normal

    def see(*tensors, by="program", depth=1):
        line = sys._getframe(depth).f_lineno
        seen[by] += [(line, None if x is None else x.numpy()) for x in tensors]

    def see_all(*leaves):
        see(*leaves, *(x.grad for x in leaves), depth=2)

    def data(*shape):
        return paddle.to_tensor(draw(shape).astype("float32"))

    def parameter(*shape):
        made = paddle.create_parameter(shape, "float32")
        made.set_value(data(*shape) * 0.5)
        return made

    names = {"paddle": paddle, "F": F, "nn": nn}
    names |= {"recompute": recompute, "Centred": Centred, "grad": grad, "interrupt": interrupt}
    exec(compile(source, "<program>", "exec"), names)
    paddle.seed(0)
    try:
        with paddle.enable_grad():  # Some of Paddle's errors leave it off.
            names["program"](jit, see, see_all, data, parameter)
    except sotjit.InternalError:
        raise
    except Exception as error:
        return seen, error
    return seen, None


def assert_same(got, expected):
    (seen, error), (wanted, eagers_error) = got, expected
    if eagers_error and "inplace" not in str(eagers_error):
        # Eager lacks a kernel, or has freed a history. A compiled pass may give the true gradient.
        count = len(wanted["program"])
        seen, wanted = ({"program": each["program"][:count]} for each in (seen, wanted))
    elif eagers_error or error:
        assert type(error) is type(eagers_error), f"{error!r} for {eagers_error!r}"
        seen, wanted = ({"program": each["program"]} for each in (seen, wanted))
    for by in sorted({*seen, *wanted}, reverse=True):
        for number, ((_, value), (line, right)) in enumerate(zip(seen[by], wanted[by])):
            where = f"item {number} of {by}, at line {line}"
            assert (value is None) == (right is None), f"{where}: None in only one, eager {right}"
            if right is not None:
                assert (value.shape, value.dtype) == (right.shape, right.dtype), where
                slack = 1e-3 * np.abs(right).max() + 1e-5 / len(np.atleast_1d(right))
                np.testing.assert_allclose(value, right, 1e-3, slack, err_msg=where)
        counts = len(seen[by]), len(wanted[by])
        assert counts[0] == counts[1], f"{by} saw {counts[0]} items for {counts[1]}: {error!r}"


def undecorated(function):
    return function


def trial(seed):
    """Gives the statistics of the compiled run, and whether eager ran to the end."""
    source = Writer(seed).source()
    expected = observe(source, undecorated)
    sotjit.reset()
    try:
        assert_same(observe(source, sotjit.symbolic_translate), expected)
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    return sotjit.stats(), expected[1] is None


if __name__ == "__main__":
    for number, text in enumerate(Writer(int(sys.argv[1])).source().splitlines(), 1):
        print(f"{number:3} {text}")
    print(*trial(int(sys.argv[1])))
