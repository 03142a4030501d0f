"""Makes a `SelectedRows`, Paddle's sparse gradient of a table, from row numbers and values."""

from __future__ import annotations

import paddle

from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import stored_gradient

VALUES_METHOD = "_get_tensor_from_selected_rows"  # It gives the rows as a dense tensor.


def selected_rows(table: paddle.Tensor, *parts: paddle.Tensor) -> paddle.Tensor:
    """The sparse gradient of `table`. `parts` has each lookup's row numbers and then values.

    Only the backward pass of a sparse `embedding` makes one, so that is run on a scratch leaf.
    """
    leaf = table.detach()
    leaf.stop_gradient = False
    with paddle.enable_grad():
        lookups = [c_ops.embedding(rows, leaf, -1, True) for rows in parts[::2]]
        paddle.autograd.backward(lookups, [values.detach() for values in parts[1::2]])
    return stored_gradient(leaf)
