"""A step of `paddle.optimizer.LBFGS` on flat arrays, which the frame hook runs for Paddle's own.

Paddle's step makes hundreds of tiny ops for each iteration, and branches on most of their results,
so tracing it would gain nothing. This one keeps the same state and calls the closure at the same
points. The hook compiles the closure like any other callback.
"""

from sotjit.lbfgs.step import Step

__all__ = ["Step"]
