"""An op for tests that need one to stay eager."""

from paddle import _C_ops


def eager_op(x):
    """A running product along axis 1. Its lowering declines it, as it runs backwards."""
    return _C_ops.cumprod(x, 1, False, True)
