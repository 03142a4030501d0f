"""Lowerings of the optimizers' kernels.

Each returns the new contents of its schema's `updates`, in that order. Scalars that all elements
share are computed first, so that the rest fuses into one loop.

With `rows`, the gradient is sparse. SGD, Adagrad and lazy Adam then touch only those rows. The
others update the whole table, as if the other rows had a zero gradient.
"""

from __future__ import annotations

from collections.abc import Callable

from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.registry import WithUpdates, lowers
from sotjit.prims.lowerings.sparse_rows import as_dense, as_searched, column, row_totals

_NADAM_BASE = 0.96


def _scalar(x: Expr) -> Expr:
    return p.reshape(x, ())


def _moving_average(old: Expr, new: Expr, kept: Expr) -> Expr:
    return kept * old + (1 - kept) * new


def _norm(x: Expr) -> Expr:
    return p.sqrt(p.reduce(prims.SUM, x * x, range(x.rank)))


def _only_rows(
    update: Callable[..., list[Expr]], rows: Expr | None, grad: Expr, *tables: Expr
) -> list[Expr]:
    """The new contents of the `tables` after `update(grad, *tables)`, on only the `rows` if given.

    A row that occurs several times is given the same new contents each time.
    """
    if rows is None:
        return update(grad, *tables)
    news = update(row_totals(rows, grad), *(p.gather(x, column(rows), 0) for x in tables))
    return [p.index_update(x, new, column(rows), 0) for x, new in zip(tables, news)]


@lowers("write_over")
def write_over(x: Expr, value: Operand) -> WithUpdates:
    """Lower the overwriting of `x` by a tensor or a number.

    The `copy` stops the value's producer from writing straight into `x`, which would be too early.
    """
    new = p.copy(value) if isinstance(value, Expr) else p.const(value, x.dtype, x.shape)
    return WithUpdates([], [new])


@lowers("sgd")
def sgd(weight: Expr, rate: Expr, grad: Expr, rows: Expr | None) -> WithUpdates:
    if rows:
        change = -_scalar(rate) * grad
        return WithUpdates([], [p.index_update(weight, change, column(rows), 0, "add")])
    return WithUpdates([], [weight - _scalar(rate) * grad])


@lowers("momentum")
def momentum(
    weight: Expr,
    grad: Expr,
    velocity: Expr,
    rate: Expr,
    mu: Number,
    nesterov: bool,
    penalty: str,
    decay: Number,
    rescale: Number,
    rows: Expr | None,
) -> WithUpdates:
    """Lower SGD with momentum. Like Paddle's CPU kernels, it rescales only a sparse gradient."""
    if rows:
        grad = as_searched(rows, grad, weight.shape[0]) * p.single(rescale, weight)
    kept = p.single(mu, weight)
    grad = weight * p.single(decay, weight) + grad if penalty else grad
    velocity = velocity * kept + grad
    direction = grad + velocity * kept if nesterov else velocity
    return WithUpdates([], [velocity, weight - _scalar(rate) * direction])


@lowers("adam")
def adam(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    mean: Expr,
    square: Expr,
    peak: Expr | None,
    power1: Expr,
    power2: Expr,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    lazy: bool,
    rows: Expr | None,
) -> WithUpdates:
    first, second = (p.const(beta, weight.dtype) for beta in (beta1, beta2))
    powers = power1 * first, power2 * second
    if rows:  # Eager's sparse kernel advances the powers before it reads them.
        power1, power2 = powers
    correction = p.sqrt(1 - _scalar(power2))
    step_size = p.copy(_scalar(rate) * (correction / (1 - _scalar(power1))))
    floor = p.copy(correction * epsilon)
    if rows and not lazy:  # Eager does not correct the epsilon of the other rows.
        grad, is_given = as_dense(rows, grad, weight.shape[0])
        floor, rows = p.where(is_given, floor, epsilon), None

    def update(grad: Expr, mean: Expr, square: Expr, *others: Expr) -> list[Expr]:
        mean = _moving_average(mean, grad, first)
        square = second * square + (1 - second) * grad * grad
        peaks = [p.maximum(square, others[0])] if peak else []
        change = step_size * (mean / (p.sqrt(peaks[0] if peaks else square) + floor))
        return [mean, square, *peaks, others[-1] - change]

    tables = filter(None, (mean, square, peak, weight))
    return WithUpdates([], [*_only_rows(update, rows, grad, *tables), *powers])


@lowers("adamw")
def adamw(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    mean: Expr,
    square: Expr,
    peak: Expr | None,
    power1: Expr,
    power2: Expr,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    decay: Number,
    decays: bool,
) -> WithUpdates:
    if decays:
        weight -= _scalar(rate) * p.single(decay, weight) * weight
    return adam(
        weight, grad, rate, mean, square, peak, power1, power2, beta1, beta2, epsilon, False, None
    )


@lowers("rmsprop")
def rmsprop(
    weight: Expr,
    square: Expr,
    grad: Expr,
    velocity: Expr,
    rate: Expr,
    mean: Expr,
    epsilon: Number,
    rho: Number,
    mu: Number,
    centred: bool,
    rows: Expr | None,
) -> WithUpdates:
    grad = as_searched(rows, grad, weight.shape[0]) if rows else grad
    kept = p.single(rho, weight)
    square, mean = _moving_average(square, grad * grad, kept), _moving_average(mean, grad, kept)
    spread = p.sqrt((square - mean * mean if centred else square) + p.single(epsilon, weight))
    velocity = p.single(mu, weight) * velocity + _scalar(rate) * grad / spread
    return WithUpdates([], [square, velocity, weight - velocity, *[mean] * centred])


@lowers("adagrad")
def adagrad(
    weight: Expr, grad: Expr, square: Expr, rate: Expr, epsilon: Number, rows: Expr | None
) -> WithUpdates:
    def update(grad: Expr, square: Expr, weight: Expr) -> list[Expr]:
        square += grad * grad
        change = _scalar(rate) * grad / (p.sqrt(square) + p.single(epsilon, weight))
        return [square, weight - change]

    return WithUpdates([], _only_rows(update, rows, grad, square, weight))


@lowers("adamax")
def adamax(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    mean: Expr,
    peak: Expr,
    power1: Expr,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
) -> WithUpdates:
    step_size = p.copy(_scalar(rate) / (1 - _scalar(power1)))
    mean = _moving_average(mean, grad, p.single(beta1, weight))
    peak = p.maximum(p.absolute(grad), p.single(beta2, weight) * peak + p.single(epsilon, weight))
    return WithUpdates([], [mean, peak, weight - step_size * (mean / peak)])


@lowers("lamb")
def lamb(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    mean: Expr,
    square: Expr,
    power1: Expr,
    power2: Expr,
    decay: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    always_adapt: bool,
) -> WithUpdates:
    first, second, decays = (p.single(number, weight) for number in (beta1, beta2, decay))
    mean, square = _moving_average(mean, grad, first), second * square + (1 - second) * grad * grad
    spread = p.sqrt(square / (1 - _scalar(power2))) + p.single(epsilon, weight)
    direction = mean / (1 - _scalar(power1)) / spread + decays * weight
    size, length = _norm(weight), _norm(direction)
    adapts = (size > 0) & (length > 0)
    trust = p.where(adapts if always_adapt else adapts & (decays > 0), size / length, 1)
    weight -= _scalar(rate) * trust * direction
    return WithUpdates([], [mean, square, weight, power1 * first, power2 * second])


@lowers("adadelta")
def adadelta(
    weight: Expr, grad: Expr, square: Expr, moves: Expr, rate: Expr, rho: Number, epsilon: Number
) -> WithUpdates:
    kept, floor = p.single(rho, weight), p.single(epsilon, weight)
    square = _moving_average(square, grad * grad, kept)
    move = p.sqrt(moves + floor) / p.sqrt(square + floor) * grad
    moves = _moving_average(moves, move * move, kept)
    return WithUpdates([], [square, moves, weight - _scalar(rate) * move])


@lowers("nadam")
def nadam(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    decay_power: Expr,
    power2: Expr,
    product1: Expr,
    mean: Expr,
    square: Expr,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    decay: Number,
) -> WithUpdates:
    """Lower NAdam. Paddle keeps its powers for each element, and not as scalars."""
    first, second, exponent = (p.single(number, weight) for number in (beta1, beta2, decay))
    decay_power, power2 = decay_power * _NADAM_BASE, power2 * second
    half = 0.5 * p.pointwise(prims.POW, decay_power, exponent)
    now = first * (1 - half)
    after = first * (1 - half * p.pointwise(prims.POW, _NADAM_BASE, exponent))
    product1 *= now
    mean, square = _moving_average(mean, grad, first), second * square + (1 - second) * grad * grad
    direction = after * mean / (1 - product1 * after) + (1 - now) * grad / (1 - product1)
    spread = p.sqrt(square / (1 - power2)) + p.single(epsilon, weight)
    weight -= _scalar(rate) * direction / spread
    return WithUpdates([], [decay_power, power2, product1, mean, square, weight])


@lowers("radam")
def radam(
    weight: Expr,
    grad: Expr,
    rate: Expr,
    power1: Expr,
    power2: Expr,
    rho: Expr,
    mean: Expr,
    square: Expr,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
) -> WithUpdates:
    """Lower RAdam. Paddle keeps `rho` for each element, but rectifies all by the first one's."""
    first, second = (p.single(number, weight) for number in (beta1, beta2))
    power1, power2 = power1 * first, power2 * second
    rho = (rho * (second - power2) + power2) / (1 - power2)
    limit = 2 / (1 - second) - 1
    length = limit - 2 * _scalar(p.take(rho, Box.along(rho.rank), (1,) * rho.rank))
    rectifier = p.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    mean, square = _moving_average(mean, grad, first), second * square + (1 - second) * grad * grad
    change = _scalar(rate) * (mean / (1 - power1))
    adaptation = p.sqrt(1 - power2) / (p.sqrt(square) + p.single(epsilon, weight))
    weight -= p.where(length > 5, change * rectifier * adaptation, change)
    return WithUpdates([], [power1, power2, rho, mean, square, weight])
