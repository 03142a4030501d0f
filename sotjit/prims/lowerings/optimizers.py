"""Lowerings of the optimizers' kernels.

Each returns the new contents of its schema's `updates`, in that order. Scalars that all elements
share are computed first, so that the rest fuses into one loop.
"""

from __future__ import annotations

from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.registry import WithUpdates, lowers


def _scalar(x: Expr) -> Expr:
    return p.reshape(x, ())


def _moving_average(old: Expr, new: Expr, kept: Expr) -> Expr:
    return kept * old + (1 - kept) * new


def _norm(x: Expr) -> Expr:
    return p.sqrt(p.reduce(prims.SUM, x * x, range(x.rank)))


@lowers("write_over")
def write_over(x: Expr, value: Operand) -> WithUpdates:
    """Lower the overwriting of `x` by a tensor or a number.

    The `copy` stops the value's producer from writing straight into `x`, which would be too early.
    """
    new = p.copy(value) if isinstance(value, Expr) else p.const(value, x.dtype, x.shape)
    return WithUpdates([], [new])


@lowers("sgd")
def sgd(weight: Expr, rate: Expr, grad: Expr) -> WithUpdates:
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
) -> WithUpdates:
    """Lower SGD with momentum. Like Paddle's CPU kernel, it ignores the op's `rescale`."""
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
) -> WithUpdates:
    first, second = (p.const(beta, weight.dtype) for beta in (beta1, beta2))
    powers = power1 * first, power2 * second
    correction = p.sqrt(1 - _scalar(power2))
    step_size = p.copy(_scalar(rate) * (correction / (1 - _scalar(power1))))
    floor = p.copy(correction * epsilon)
    mean, square = _moving_average(mean, grad, first), second * square + (1 - second) * grad * grad
    peaks = [p.maximum(square, peak)] if peak else []
    weight -= step_size * (mean / (p.sqrt(peaks[0] if peaks else square) + floor))
    return WithUpdates([], [mean, square, *peaks, weight, *powers])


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
    return adam(weight, grad, rate, mean, square, peak, power1, power2, beta1, beta2, epsilon)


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
) -> WithUpdates:
    kept = p.single(rho, weight)
    square, mean = _moving_average(square, grad * grad, kept), _moving_average(mean, grad, kept)
    spread = p.sqrt((square - mean * mean if centred else square) + p.single(epsilon, weight))
    velocity = p.single(mu, weight) * velocity + _scalar(rate) * grad / spread
    return WithUpdates([], [square, velocity, weight - velocity, *[mean] * centred])


@lowers("adagrad")
def adagrad(weight: Expr, grad: Expr, square: Expr, rate: Expr, epsilon: Number) -> WithUpdates:
    square += grad * grad
    change = _scalar(rate) * grad / (p.sqrt(square) + p.single(epsilon, weight))
    return WithUpdates([], [square, weight - change])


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
