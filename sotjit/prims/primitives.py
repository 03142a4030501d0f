"""The table of primitives, with the properties of each that passes and backends consult.

A concern that needs code for each primitive keeps a table keyed by `Primitive`, as `autodiff` does
for gradients, `verifier` for shapes and a backend for kernels. A primitive that only one lowering
makes, and no pass names, is declared beside that lowering.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS, STORED
from sotjit.prims import attributes


class Kind(enum.Enum):
    """The class of a primitive, which decides how it can be fused and scheduled."""

    DATA = "elements that are passed in or held"
    FORMULA = "each element follows from its position"
    POINTWISE = "each element follows from the arguments' elements at its position"
    VIEW = "each element is the argument's, at a position that is linear in its own"
    MERGE = "a reshape that joins axes, and so is a view only of some layouts"
    REDUCTION = "combines elements along axes, which stay with size 1"
    INDEXING = "moves elements to or from chosen positions"
    COMPOUND = "needs a kernel of its own, as a product, convolution, attention or sort does"
    EXTRA_RESULT = "a further result of its argument"
    EXTERN = "a call of an op that Paddle runs, or a result of one"
    CHECK = "fails the call if its argument is true"
    MARKER = "means its first argument, and guides differentiation until `simplify` drops it"


TABLE: dict[str, Primitive] = {}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Primitive:
    """The declaration of one primitive: its arguments, dtypes, attributes and properties.

    Constructing one registers it in `TABLE`. Primitives are compared by identity.
    """

    name: str
    kind: Kind
    arity: int  # The least number of arguments.
    dtypes: tuple[str, ...] = DTYPES  # What it may compute in.
    attrs: type | None = None
    optional: int | None = 0  # How many more arguments it may take. None is any number.
    # Evaluates it on NumPy scalars, bit for bit, for constant folding.
    fold: Callable[..., np.generic] | None = None
    compares: bool = False  # Its result is bool, whatever it computes in.
    transcendental: bool = False
    combine: Primitive | None = None  # What a reduction joins two elements with.
    reshapes: bool = False  # It keeps the elements in their row-major order.
    gives_image: bool = False  # Its result's axes are batch, channels and space.
    result_dtype: str | None = None  # If it is not the dtype that it computes in.
    # The arguments whose dtype is fixed, by position. The others have the one that it computes in.
    fixed_dtypes: Mapping[int, str] = field(default_factory=dict)
    extra_results: tuple[int, ...] = ()  # For each extra result, the argument that it resembles.
    # The verifier's rule, for a primitive that is declared beside its lowering. It takes the
    # `Expr`, its shape and its arguments' shapes.
    shapes_fit: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        assert self.name not in TABLE
        TABLE[self.name] = self

    def __repr__(self) -> str:
        return self.name


def named(name: str) -> Primitive:
    return TABLE[name]


INPUT = Primitive("input", Kind.DATA, 0, STORED)
ARRAY = Primitive("array", Kind.DATA, 0, attrs=attributes.Contents)
SCALAR = Primitive("scalar", Kind.DATA, 0, ("float64", "int64"), attributes.Symbolic)
CONST = Primitive("const", Kind.FORMULA, 0, attrs=attributes.FillValue)
IOTA = Primitive("iota", Kind.FORMULA, 0, ("int64",), attributes.Ramp)

# Pointwise primitives take arguments of their own shape, so broadcasting is an explicit `expand`.
ADD = Primitive("add", Kind.POINTWISE, 2, NUMBERS, fold=np.add)
SUB = Primitive("sub", Kind.POINTWISE, 2, NUMBERS, fold=np.subtract)
MUL = Primitive("mul", Kind.POINTWISE, 2, fold=np.multiply)
DIV = Primitive("div", Kind.POINTWISE, 2, FLOATS, fold=np.divide)
QUOTIENT = Primitive("quotient", Kind.POINTWISE, 2, INTEGERS)  # Rounded towards zero.
FMOD = Primitive("fmod", Kind.POINTWISE, 2, FLOATS)
MAXIMUM = Primitive("maximum", Kind.POINTWISE, 2)
MINIMUM = Primitive("minimum", Kind.POINTWISE, 2)
FMAX = Primitive("fmax", Kind.POINTWISE, 2, FLOATS)  # It ignores a NaN in its second argument.
NEG = Primitive("neg", Kind.POINTWISE, 1, NUMBERS, fold=np.negative)
ABS = Primitive("abs", Kind.POINTWISE, 1, NUMBERS)
SQRT = Primitive("sqrt", Kind.POINTWISE, 1, FLOATS, fold=np.sqrt)
FLOOR = Primitive("floor", Kind.POINTWISE, 1, FLOATS)
CEIL = Primitive("ceil", Kind.POINTWISE, 1, FLOATS)
TRUNC = Primitive("trunc", Kind.POINTWISE, 1, FLOATS)
RINT = Primitive("rint", Kind.POINTWISE, 1, FLOATS)  # A tie is rounded to the even number.
COPYSIGN = Primitive("copysign", Kind.POINTWISE, 2, FLOATS)

POW = Primitive("pow", Kind.POINTWISE, 2, FLOATS, transcendental=True)
EXP = Primitive("exp", Kind.POINTWISE, 1, FLOATS, transcendental=True)
EXPM1 = Primitive("expm1", Kind.POINTWISE, 1, FLOATS, transcendental=True)
LOG = Primitive("log", Kind.POINTWISE, 1, FLOATS, transcendental=True)
LOG1P = Primitive("log1p", Kind.POINTWISE, 1, FLOATS, transcendental=True)
TANH = Primitive("tanh", Kind.POINTWISE, 1, FLOATS, transcendental=True)
SIGMOID = Primitive("sigmoid", Kind.POINTWISE, 1, FLOATS, transcendental=True)
ERF = Primitive("erf", Kind.POINTWISE, 1, FLOATS, transcendental=True)
SIN = Primitive("sin", Kind.POINTWISE, 1, FLOATS, transcendental=True)
COS = Primitive("cos", Kind.POINTWISE, 1, FLOATS, transcendental=True)
ATAN2 = Primitive("atan2", Kind.POINTWISE, 2, FLOATS, transcendental=True)
ERFINV = Primitive("erfinv", Kind.POINTWISE, 1, FLOATS, transcendental=True)
LGAMMA = Primitive("lgamma", Kind.POINTWISE, 1, FLOATS, transcendental=True)
DIGAMMA = Primitive("digamma", Kind.POINTWISE, 1, FLOATS, transcendental=True)
TRIGAMMA = Primitive("trigamma", Kind.POINTWISE, 1, FLOATS, transcendental=True)

LT = Primitive("lt", Kind.POINTWISE, 2, fold=np.less, compares=True)
LE = Primitive("le", Kind.POINTWISE, 2, fold=np.less_equal, compares=True)
EQ = Primitive("eq", Kind.POINTWISE, 2, fold=np.equal, compares=True)
NE = Primitive("ne", Kind.POINTWISE, 2, fold=np.not_equal, compares=True)
AND = Primitive("and", Kind.POINTWISE, 2, (*INTEGERS, "bool"), fold=np.bitwise_and)
OR = Primitive("or", Kind.POINTWISE, 2, (*INTEGERS, "bool"), fold=np.bitwise_or)
XOR = Primitive("xor", Kind.POINTWISE, 2, (*INTEGERS, "bool"), fold=np.bitwise_xor)
# The count is taken modulo the dtype's bits. A right shift repeats the sign bit.
SHIFT_LEFT = Primitive("shift_left", Kind.POINTWISE, 2, INTEGERS)
SHIFT_RIGHT = Primitive("shift_right", Kind.POINTWISE, 2, INTEGERS)
WHERE = Primitive("where", Kind.POINTWISE, 3, fixed_dtypes={0: "bool"})  # (test, if true, if false)
CAST = Primitive("cast", Kind.POINTWISE, 1, STORED)
COPY = Primitive("copy", Kind.POINTWISE, 1, STORED)

EXPAND = Primitive("expand", Kind.VIEW, 1, STORED)
PERMUTE = Primitive("permute", Kind.VIEW, 1, STORED, attributes.Permutation)
SLICE = Primitive("slice", Kind.VIEW, 1, STORED, attributes.Box)
SPLIT = Primitive("split", Kind.VIEW, 1, STORED, attributes.Regrouping, reshapes=True)
MERGE = Primitive("merge", Kind.MERGE, 1, STORED, attributes.Regrouping, reshapes=True)

SUM = Primitive("sum", Kind.REDUCTION, 1, NUMBERS, attributes.Axes, combine=ADD)
PROD = Primitive("prod", Kind.REDUCTION, 1, DTYPES, attributes.Axes, combine=MUL)
MAX = Primitive("max", Kind.REDUCTION, 1, DTYPES, attributes.Axes, combine=MAXIMUM)
MIN = Primitive("min", Kind.REDUCTION, 1, DTYPES, attributes.Axes, combine=MINIMUM)
NANMAX = Primitive("nanmax", Kind.REDUCTION, 1, FLOATS, attributes.Axes, combine=FMAX)

# (table, index), like `take_along_axis`. An index out of range is clamped.
GATHER = Primitive("gather", Kind.INDEXING, 2, STORED, attributes.Axis, fixed_dtypes={1: "int64"})
# (elements, index): adds the elements into zeros, where `gather` would read them.
SCATTER = Primitive("scatter", Kind.INDEXING, 2, FLOATS, attributes.Axis, fixed_dtypes={1: "int64"})
# (table, elements, index): the table with the elements where `gather` would read them.
INDEX_UPDATE = Primitive(
    "index_update", Kind.INDEXING, 3, STORED, attributes.IndexUpdate, fixed_dtypes={2: "int64"}
)
ASSEMBLE = Primitive("assemble", Kind.INDEXING, 1, STORED, attributes.Parts, optional=None)

# (a, b), where b is one matrix or has the batch of a. It may be in a narrow dtype.
MATMUL = Primitive("matmul", Kind.COMPOUND, 2, FLOATS)
# (matrix[, a scale for each row]): its words in a format, in an order that is up to the backend.
PACK = Primitive(
    "pack", Kind.COMPOUND, 1, ("float32",), attributes.Packed, optional=1, result_dtype="int32"
)
# (a, packed matrix)
PACKED_MATMUL = Primitive(
    "packed_matmul", Kind.COMPOUND, 2, ("float32",), attributes.Packed, fixed_dtypes={1: "int32"}
)
# (a column of indices, packed matrix): a row for each, with that column of the matrix.
LOOKUP = Primitive(
    "lookup",
    Kind.COMPOUND,
    2,
    ("float32",),
    attributes.Packed,
    fixed_dtypes={0: "int64", 1: "int32"},
)
# (q, k, v[, mask]): softmax(scale * q @ k.T + mask) @ v.
ATTENTION = Primitive("attention", Kind.COMPOUND, 3, FLOATS, attributes.Attention, optional=1)
# (q, old keys, old values, new keys, new values[, mask]): `attention` to the old and new parts, and
# then the keys and the values with their new parts appended.
CACHED_ATTENTION = Primitive(
    "cached_attention",
    Kind.COMPOUND,
    5,
    FLOATS,
    attributes.CachedAttention,
    1,
    extra_results=(1, 2),
)
# (q, k, v, the result's gradient[, mask]): the gradient of q, and then those of k and v.
ATTENTION_GRAD = Primitive(
    "attention_grad", Kind.COMPOUND, 4, FLOATS, attributes.Attention, 1, extra_results=(1, 2)
)
# (image, weight)
CONV = Primitive("conv", Kind.COMPOUND, 2, FLOATS, attributes.Conv, gives_image=True)
# The next two are `matmul` of one matrix and `conv` of one group, summed exactly in integers. The
# weight fits int8, and is rounded. The first argument holds whole numbers that fit int8, unless a
# third gives a factor for each of its channels: it is then multiplied by those, and rounded to 8
# bits on scales that its own range decides.
INTEGER_MATMUL = Primitive("integer_matmul", Kind.COMPOUND, 2, ("float32",), optional=1)
INTEGER_CONV = Primitive(
    "integer_conv", Kind.COMPOUND, 2, ("float32",), attributes.Conv, optional=1, gives_image=True
)
# (the result's gradient, weight). It is also the transposed convolution.
CONV_INPUT_GRAD = Primitive(
    "conv_input_grad", Kind.COMPOUND, 2, FLOATS, attributes.Conv, gives_image=True
)
# (image, the result's gradient)
CONV_WEIGHT_GRAD = Primitive("conv_weight_grad", Kind.COMPOUND, 2, FLOATS, attributes.Conv)
POOL = Primitive("pool", Kind.COMPOUND, 1, FLOATS, attributes.Pool, gives_image=True)
# (image, the result's gradient). Only "max" reads the image, so the others repeat the gradient.
POOL_GRAD = Primitive("pool_grad", Kind.COMPOUND, 2, FLOATS, attributes.Pool, gives_image=True)
# (input terms of the gates for each time step, weight, bias, first state, that state's product with
# the weight[, mask]). The result's axes are plane, time, row and element. Plane 0 has the hidden
# state before each time step, and then all of the last state. If a gradient is needed, further
# planes hold the other states and the residuals. A time step's residuals are stored at the time
# after it, as is the mask's 0 if a row skips it.
RECUR = Primitive("recur", Kind.COMPOUND, 5, FLOATS, attributes.Cell, optional=1)
# The same with a packed weight.
PACKED_RECUR = Primitive(
    "packed_recur",
    Kind.COMPOUND,
    5,
    ("float32",),
    attributes.PackedCell,
    optional=1,
    fixed_dtypes={1: "int32"},
)
# (plane 0's gradient, transposed weight, all the planes[, mask]). The result has, by time and row,
# the gate gradients of the previous time step. Time 0 has the first state's gradient, without the
# part that flows through its product with the weight.
RECUR_GRAD = Primitive("recur_grad", Kind.COMPOUND, 3, FLOATS, attributes.Cell, optional=1)
# (planes, roots of unity), as `fourier.py` describes.
DFT = Primitive("dft", Kind.COMPOUND, 2, FLOATS, attributes.Transform)
SCAN = Primitive("scan", Kind.COMPOUND, 1, NUMBERS, attributes.Scan)  # Such as running sums.
# The positions of the first elements along the last axis, in the order of their values.
ORDER = Primitive("order", Kind.COMPOUND, 1, NUMBERS, attributes.Ordering, result_dtype="int64")
EXTRA_RESULT = Primitive("extra_result", Kind.EXTRA_RESULT, 1, attrs=attributes.ResultNumber)

CHECK = Primitive("check", Kind.CHECK, 1, ("bool",))

DETACH = Primitive("detach", Kind.MARKER, 1, FLOATS)
LEAF = Primitive("leaf", Kind.MARKER, 1, FLOATS)  # Autograd history starts here.
# One backward pass ends here with the gradient so far, and another starts.
GRAD_BOUNDARY = Primitive("grad_boundary", Kind.MARKER, 1, FLOATS)
# (result, *inputs, *what its gradient reads): a composite with a gradient rule of its own.
CUSTOM = Primitive("custom", Kind.MARKER, 2, NUMBERS, attributes.Composite, optional=None)
CHECKED = Primitive("checked", Kind.MARKER, 2, STORED)  # (value, check)
