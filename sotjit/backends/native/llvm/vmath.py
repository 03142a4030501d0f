"""Vector elementary functions as inlineable LLVM functions.

They treat NaN, infinities, signed zeros and subnormal numbers as the C library does.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence

from sotjit.backends.native.llvm.irbuilder import FLOATS, FunctionBuilder, Register, Type

# The largest error of each function, in units in the last place, for both dtypes.
ERROR_BOUNDS = {
    "exp": 2, "expm1": 3, "log": 2, "log1p": 2, "tanh": 4, "sigmoid": 4,
    "erf": 6, "sin": 3, "cos": 3, "pow": 1,
}  # fmt: skip
FUNCTIONS = tuple(ERROR_BOUNDS)

# Constants in parts with few bits, so that a part times a small whole number is exact.
_LN2_PARTS = {
    32: (0.693359375, -2.1219444005469057e-4),
    64: (0.6931471803691238, 1.9082149292705877e-10),
}
_PI_PARTS = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21)

# Minimax fits: of (exp(r) - 1 - r) / r**2, and of erf(x) / x as a ratio of polynomials in x**2.
_EXP_FLOAT = (0.499999996, 0.166665773, 0.0416668534, 0.00836314493, 0.00139012868)
_ERF_ABOVE = (1.12837915, 0.19040728, 0.0527488366, 3.76565361e-3, 2.84883855e-4, 2.05008491e-6)
_ERF_BELOW = (1.0, 0.502076799, 0.114109453, 0.0149692895, 1.16254498e-3, 3.80917498e-5)
# A Chebyshev fit of erfc(x) * exp(x**2) for x from 1 to 6, in (x - 2.5) / (x + 2.5).
_ERFC_DOUBLE = (
    0.2108063640611436, -0.37173673394897294, 0.2517131932174488, -0.12503305237891782,
    0.03992253907546523, -0.003993701160123029, -0.0026423659518134547, 0.0008759152875774328,
    0.0002283799633257643, -0.00012887483134837842, -3.4175718896856294e-05,
    1.8596747731144528e-05, 7.499735050763299e-06, -2.2328516517555215e-06, -1.587633893127344e-06,
)  # fmt: skip


def by_width(x: Register, single: float, double: float) -> float:
    return single if x.type.bits == 32 else double


def _format(x: Register) -> tuple[int, int]:
    """The number of fraction bits and the exponent bias of the float type of `x`."""
    return (23, 127) if x.type.bits == 32 else (52, 1023)


def bits_of(x: Register) -> Register:
    return x.cast("bitcast", f"i{x.type.bits}")


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.function.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _round(x: Register, factor: float) -> tuple[Register, Register]:
    """Round a small `x * factor` to a whole number. Returns it as a float and as an integer."""
    shift = x.function.constant(x.type, 1.5 * 2.0 ** _format(x)[0])
    shifted = x.fma(factor, shift)
    return shifted - shift, bits_of(shifted) - bits_of(shift)


def _power_of_two(exponent: Register, like: Register) -> Register:
    fraction, bias = _format(like)
    return ((exponent + bias) << fraction).cast("bitcast", like.type.element)


def split_exp(x: Register) -> tuple[Register, Register, Register]:
    """`n`, as a float and as an integer, and `p` such that exp(x) is 2**n * (1 + p)."""
    whole, exponent = _round(x, 1 / math.log(2))
    for part in _LN2_PARTS[x.type.bits]:
        x = whole.fma(-part, x)
    series = _EXP_FLOAT if x.type.bits == 32 else [1 / math.factorial(k) for k in range(2, 14)]
    return whole, exponent, polynomial(x, series).fma(x * x, x)


def exp(x: Register) -> Register:
    _, exponent, p = split_exp(x.at_least(by_width(x, -105, -750)).at_most(by_width(x, 89, 710)))
    # Two factors reach both the subnormal numbers and infinity.
    half = exponent >> 1
    first = _power_of_two(half, x)
    return p.fma(first, first) * _power_of_two(exponent - half, x)


def exp_moderate(x: Register) -> Register:
    """A quicker `exp` for x between -80 and 80."""
    _, exponent, p = split_exp(x)
    scale = _power_of_two(exponent, x)
    return p.fma(scale, scale)


def expm1(x: Register) -> Register:
    _, exponent, p = split_exp(x.at_least(-40).at_most(by_width(x, 89, 710)))
    half = _power_of_two(exponent - 1, x)
    return (abs(x) < 1e-30).select(x, p.fma(half, half - 0.5) * 2)


def tanh(x: Register) -> Register:
    _, exponent, p = split_exp(abs(x).at_most(20) * 2)
    scale = _power_of_two(exponent, x)
    grown = p.fma(scale, scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Register) -> Register:
    return 1 / (exp(-x) + 1)


def log(x: Register) -> Register:
    fraction, bias = _format(x)
    subnormal = x < 2.0 ** (1 - bias)
    bits = bits_of(subnormal.select(x * 2.0**fraction, x))
    exponent = (bits - bits_of(x.function.constant(x.type, math.sqrt(0.5)))) >> fraction
    f = (bits - (exponent << fraction)).cast("bitcast", x.type.element) - 1
    narrow = exponent if x.type.bits == 32 else exponent.cast("trunc", "i32")
    whole = narrow.cast("sitofp", x.type.element)
    whole = subnormal.select(whole - fraction, whole)
    # log(1 + f) = 2 atanh(s), arranged so that the exact `f` carries most of the result.
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(int(by_width(x, 4, 10)))])
    high, low = _LN2_PARTS[x.type.bits]
    result = whole.fma(high, f + s.fma((s * s).fma(series, -f), whole * low))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Register) -> Register:
    rounded = x + 1
    result = log(rounded)
    corrected = result + (x - (rounded - 1)) / rounded
    return x.equals(0).select(x, (abs(result) < math.inf).select(corrected, result))


def erf(x: Register) -> Register:
    size, square = abs(x), x * x
    if x.type.bits == 32:
        ratio = polynomial(square, _ERF_ABOVE) / polynomial(square, _ERF_BELOW)
        return (size > 3.92).select(1, (size * ratio).at_most(1)).intrinsic("copysign", x)
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(18)
    ]
    far = size.at_most(6)
    complement = exp(-square) * polynomial((far - 2.5) / (far + 2.5), _ERFC_DOUBLE)
    near = size * polynomial(square, taylor)
    return (size < 1).select(near, 1 - complement).intrinsic("copysign", x)


def as_double(x: Register) -> Register:
    return x.cast("fpext", "double") if x.type.bits == 32 else x


def rounded_like(wide: Register, like: Register) -> Register:
    return wide.cast("fptrunc", "float") if like.type.bits == 32 else wide


def _or_library(
    result: Register, rare: Register, name: str, x: Register, *others: Register
) -> Register:
    """`result`, with the lanes where `rare` is true replaced by the C library's function `name`."""
    merged = x.function.variable(x.type, result)
    with x.function.when(rare.any()):
        merged.set(rare.select(x.intrinsic(name, *others), result))
    return merged.get()


def _sine(x: Register, half_turns: float) -> Register:
    """sin(x + half_turns * pi), for x below a million."""
    wide = as_double(x)
    whole, turns = _round(wide + half_turns * math.pi, 1 / math.pi)
    for part in _PI_PARTS:
        wide = (whole - half_turns).fma(-part, wide)
    r = rounded_like((bits_of(wide) ^ (turns << 63)).cast("bitcast", "double"), x)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, int(by_width(x, 7, 12)))]
    return (r * r * polynomial(r * r, series)).fma(r, r).at_most(1).at_least(-1)


def sin(x: Register) -> Register:
    return _or_library(x.equals(0).select(x, _sine(x, 0)), abs(x) > 1e6, "sin", x)


def cos(x: Register) -> Register:
    return _or_library((abs(x) < 1e-8).select(1, _sine(x, 0.5)), abs(x) > 1e6, "cos", x)


def pow(x: Register, y: Register) -> Register:
    if x.type.bits == 64:  # There is no wider type to hold the logarithm.
        return x.intrinsic("pow", y)
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return _or_library(
        rounded_like(exp(as_double(y) * log(as_double(x))), x), ordinary ^ 1, "pow", x, y
    )


_BUILDERS: dict[str, Callable[..., Register]] = {name: globals()[name] for name in FUNCTIONS}
_MENTION = re.compile(rf"@({'|'.join(FUNCTIONS)})\.v(\d+)f(32|64)\b")


def name(function: str, dtype: str, lanes: int) -> str:
    """The name in IR of one of `FUNCTIONS` for a vector type, such as "@exp.v8f32"."""
    return f"@{function}.{FLOATS[dtype].vector(lanes).suffix}"


@functools.cache
def _definition(function: str, lanes: str, bits: str) -> str:
    type: Type = FLOATS[f"float{bits}"].vector(int(lanes))
    body = FunctionBuilder()
    arguments = [body.parameter(type) for _ in range(2 if function == "pow" else 1)]
    return body.define(f"@{function}.{type.suffix}", _BUILDERS[function](*arguments), inline=True)


def definitions(ir: str) -> str:
    """The IR that defines each of `FUNCTIONS` that `ir` calls by its `name`."""
    return "".join(_definition(*mention) for mention in sorted(set(_MENTION.findall(ir))))
