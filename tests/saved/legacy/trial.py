"""Draws an old program from a seed, and compares sotjit's predictor with Paddle's on it."""

import warnings

import numpy as np
import paddle
from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2 as pb
from saved.legacy.samples import SAMPLES, Draw
from saved.legacy.writing import TYPES, OldProgram, Typed, answers, config_of

import sotjit
from sotjit.config import Options
from sotjit.saved import predictor
from sotjit.saved.legacy import descs, rows

NETWORK = "network"  # In place of an op's name: many ops, with control flow and arrays.
IN_NETWORKS = {
    *"assert lod_array_length read_from_array select_input".split(),
    *"tensor_array_to_tensor write_to_array".split(),
}
_COMPLEX = "as_complex", "complex", "conj", "fft_c2c", "fft_r2c", "stft"
_FED = "ShapeTensor", "X", "x", "Input"  # These are always inputs, and others may be constants.


def one_op(op, d):
    p, given, reads = OldProgram(), SAMPLES[op](d), {}
    count, schema = given.pop("outputs", 1), descs.schema_of(op)

    def tensor(array, name):
        if array.dtype.kind == "c":  # A predictor neither takes nor gives these.
            return p.op("as_complex", {"X": tensor(np.stack([array.real, array.imag], -1), name)})
        way = "input" if name in _FED or not p.feeds else d.pick("input", "weight", "constant")
        is_open = d.flag()
        if way == "constant" and array.shape == (1,) and array.dtype.kind == "i":
            options = {"shape": Typed("LONGS", longs=[1]), "dtype": TYPES[array.dtype.name]}
            written = {"Out": p.variable(array.dtype.name, [1])}
            return p.op("fill_constant", {}, written, str_value=str(array[0]), **options)
        if way == "weight":
            return p.weight(array)
        return p.input(array, [-1] * array.ndim if is_open else None)

    for name in [name for name in given if name in schema.inputs]:
        value = given.pop(name)
        is_list = isinstance(value, list)
        reads[name] = [tensor(np.asarray(x), name) for x in (value if is_list else [value])]
    # An older Paddle did not write the attributes that came later.
    given = {k: v for k, v in given.items() if v != schema.defaults.get(k) or d.flag()}
    outputs = OpProtoHolder.instance().op_proto_map[op].outputs
    writes = {x.name: [p.variable() for _ in range(count if x.duplicable else 1)] for x in outputs}
    if op == "batch_norm":
        writes |= {"MeanOut": reads["Mean"], "VarianceOut": reads["Variance"]}
    if op == "fake_channel_wise_quantize_abs_max":
        writes["OutScale"] = reads.pop("OutScale")
    if op == "index_put":  # The old executor gives garbage unless it works in place.
        writes["out"] = reads["x"] = [p.op("assign", {"X": reads["x"]})]
    p.op(op, reads, writes, **given)
    fetched = [name for name in rows.row_of(op).outputs if name not in ("_", "MultiFpnRois")]
    results = [x for name in fetched for x in writes[name]]
    if op == "empty":  # Only its shape and dtype are defined.
        results = [p.op("fill_any_like", {"X": results[0]})]
    if not p.feeds:  # Paddle's predictor cannot fetch a constant.
        reads = {"X": results[0], "AxesTensor": p.input(np.int32([0]))}
        results = [p.op("unsqueeze2", reads, {"Out": p.variable(), "XShape": p.variable()})]
    return p.fetch(*([p.op("as_real", {"X": results[0]})] if op in _COMPLEX else results))


class Network:
    """Ops that keep the shape [n, 4, 3, 3], and that overwrite a few variables in any order."""

    def __init__(self, d):
        self.d, self.p, self.depth = d, OldProgram(), 0
        self.weights = np.random.default_rng(d.whole(0, 999))
        self.per_channel = [self.weight(4) for _ in range(3)]
        self.variance, self.filter = self.p.weight(np.ones(4, "float32")), self.weight(4, 4, 3, 3)
        self.matrix, x = self.weight(36, 36), self.p.input(d.x([d.n, 4, 3, 3]), [-1, 4, 3, 3])
        self.turns = self.p.input(np.int64([d.n - 1]))
        self.names = [x, *(self.p.op("scale", {"X": x}, self.new(), scale=n) for n in (0.5, -1.0))]
        self.steps()
        self.p.fetch(*self.names[1:], self.p.op("assign", {"X": x}, self.new()))

    def weight(self, *shape):
        return self.p.weight((self.weights.standard_normal(shape) / 4).astype("float32"))

    def new(self, slot="Out"):
        return {slot: self.p.variable(shape=[-1, 4, 3, 3])}

    def constant(self, value):
        written = {"Out": self.p.variable("int64", [1])}
        shape = Typed("LONGS", longs=[1])
        return self.p.op("fill_constant", {}, written, shape=shape, value=float(value), dtype=3)

    def steps(self):
        simple = [self.arithmetic, self.layer, self.reshaped, self.dense]
        for _ in range(self.d.whole(1, 4)):
            step = self.d.pick(*simple, *[self.branch, self.loop] * (self.depth < 2))
            result = step(self.d.pick(*self.names))
            self.p.op(self.d.pick("tanh", "sin"), {"X": result}, {"Out": self.d.pick(*self.names)})

    def arithmetic(self, x):
        other, axis = self.d.pick((self.d.pick(*self.names), -1), (self.per_channel[0], 1))
        op = f"elementwise_{self.d.pick('add', 'sub', 'mul', 'max')}"
        reads = dict(zip(self.d.pick("XY", "YX"), (x, other)))
        return self.p.op(op, reads, self.new(), axis=axis)

    def layer(self, x):
        p, reads = self.p, {"Input": x, "Filter": self.filter}
        layout = self.d.pick("NCHW", "AnyLayout")
        x = p.op("conv2d", reads, self.new("Output"), paddings=[1, 1], data_format=layout)
        reads = dict(zip(("Scale", "Bias", "Mean"), self.per_channel), X=x, Variance=self.variance)
        writes = self.new("Y") | {"MeanOut": reads["Mean"], "VarianceOut": self.variance}
        writes |= {"SavedMean": p.variable(), "SavedVariance": p.variable()}
        return p.op("batch_norm", reads, writes, is_test=self.d.flag() or self.depth > 0)

    def restored(self, flat, like):
        """Reshaped by a size that ops compute."""
        p, sizes = self.p, {"Out": self.p.variable("int32", [4])}
        p.op("shape", {"Input": like}, sizes)
        writes = self.new() | {"XShape": p.variable()}
        return p.op("reshape2", {"X": flat, "Shape": sizes["Out"]}, writes)

    def reshaped(self, x):
        writes = {"Out": self.p.variable(shape=[-1, -1]), "XShape": self.p.variable()}
        flat = self.p.op("flatten2", {"X": x}, writes, axis=self.d.whole(1, 3))
        return self.restored(self.p.op("softmax", {"X": flat}), x)

    def dense(self, x):
        return self.restored(self.p.op("mul", {"X": x, "Y": self.matrix}), x)

    def block(self, op, reads, build, outputs, **attributes):
        self.depth += 1
        block = self.p.nested(build)
        self.depth -= 1
        inner = self.p.desc.blocks[block.fields["block_idx"]]
        used = {x for each in inner.ops for slot in each.inputs for x in slot.arguments}
        outer = sorted(used - {x.name for x in inner.vars})
        scopes = self.p.variable(kind=pb.VarType.STEP_SCOPES)
        given, kept = ("X", "StepScopes") if op == "while" else ("Input", "Scope")
        writes = {"Out": [*self.names, *outputs], kept: scopes}
        self.p.op(op, reads | {given: outer}, writes, sub_block=block, **attributes)

    def less(self, x, y, flag=None):
        return self.p.op("less_than", {"X": x, "Y": y}, {"Out": flag or self.p.variable("bool")})

    def branch(self, x):
        p = self.p
        flag, results = self.less(self.constant(self.d.whole(0, 2)), self.turns), []
        for condition in (p.op("logical_not", {"X": flag}, {"Out": p.variable("bool")}), flag):
            results.append(result := self.new()["Out"])

            def build(result=result):
                self.steps()
                p.op("assign", {"X": self.arithmetic(x)}, {"Out": result})

            reads = {"Cond": condition}
            self.block("conditional_block", reads, build, [result], is_scalar_condition=True)
        mask = p.op("cast", {"X": flag}, {"Out": p.variable("int32")}, in_dtype=0, out_dtype=2)
        return p.op("select_input", {"X": results, "Mask": mask}, self.new())

    def loop(self, x):
        """It collects a tensor in each turn, and gives their mean or one of them."""
        p, step = self.p, self.constant(0)
        array = p.variable(kind=pb.VarType.DENSE_TENSOR_ARRAY)
        p.op("write_to_array", {"X": x, "I": step}, {"Out": array})
        flag = self.less(step, self.turns)

        def build():
            self.steps()
            p.op("increment", {"X": step}, {"Out": step})
            p.op("write_to_array", {"X": self.d.pick(*self.names), "I": step}, {"Out": array})
            self.less(step, self.turns, flag)

        self.block("while", {"Condition": flag}, build, [step, array, flag], is_test=self.d.flag())
        length = p.op("lod_array_length", {"X": array}, {"Out": p.variable("int64")})
        p.op("assert", {"Cond": self.less(step, length), "Data": []}, {})
        if self.d.flag():
            return p.op("read_from_array", {"X": array, "I": step}, self.new())
        writes = {"Out": p.variable(), "OutIndex": p.variable("int32")}
        stacked = p.op("tensor_array_to_tensor", {"X": array}, writes, use_stack=True)
        return p.op("reduce_mean", {"X": stacked}, self.new(), dim=[0])


def draw(name, seed, variant=0):
    d = Draw(seed, variant)
    return Network(d).p if name == NETWORK else one_op(name, d)


def ours(config, backend="auto"):
    """What `create_predictor` gives after `sotjit.install`, which itself takes far longer."""
    return predictor.create(config, Options(backend))


def assert_same(got, expected):
    for (found, found_lod), (wanted, lod) in zip(got, expected, strict=True):
        kinds = (found.shape, found.dtype, found_lod), (wanted.shape, wanted.dtype, lod)
        assert kinds[0] == kinds[1], kinds
        if wanted.dtype.kind in "fc":
            slack = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=slack)
        else:
            np.testing.assert_array_equal(found, wanted)


def assert_compiled(paths, calls, expected=None, backend="auto"):
    """Paddle's answers must come from sotjit itself. Gives the counts."""
    if expected is None:
        reference = paddle.inference.create_predictor(config_of(*paths))
        expected = [answers(reference, feeds) for feeds in calls]
    sotjit.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error", sotjit.SotjitWarning)
        compiled = ours(config_of(*paths), backend)
        for feeds, wanted in zip(calls, expected):
            assert_same(answers(compiled, feeds), wanted)
    stats = sotjit.stats()
    assert stats.fallbacks == 0 and stats.graphs > 0, stats
    return stats


def trial(name, seed, folder, backend="auto", on_paddle=lambda is_on: None):
    """Whether there was anything to compare, as Paddle refuses some of what is drawn."""
    program, other = draw(name, seed), draw(name, seed, variant=1)
    paths, calls = program.save(folder), [program.feeds]
    fits = lambda k: program.weights[k].shape == other.weights[k].shape
    if program.feeds.keys() == other.feeds.keys() and all(map(fits, program.weights)):
        calls += [other.feeds] * _has_same_ops(program, other)
    on_paddle(True)
    try:
        reference = paddle.inference.create_predictor(config_of(*paths))
        expected = [answers(reference, feeds) for feeds in calls]
    except Exception:
        return False
    on_paddle(False)
    assert_compiled(paths, calls, expected, backend)
    return True


def _has_same_ops(one, other):
    """The integers among the weights are sizes and indices, so they must be the same too."""
    indices = [k for k, x in one.weights.items() if x.dtype.kind == "i"]
    same = all(np.array_equal(one.weights[k], other.weights[k]) for k in indices)
    return same and [b.ops for b in one.desc.blocks] == [b.ops for b in other.desc.blocks]
