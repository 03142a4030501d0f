"""What model code commonly does with Paddle is captured with no break."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.case_values import ramp
from support.tracing import check
from support.versions import needs_paddle_3_3

LAYER = paddle.nn.Linear(4, 4)
IDIOMS = {
    "to": lambda x: (x.to("float64"), x.to(x.place) is x, x.cpu(), x.type_as(x)),
    "dtype classes": lambda x: (
        [isinstance(each, np.dtype) for each in (x, "float32", np.dtype("float32"))],
        isinstance(np.dtype("int32"), np.dtypes.Float32DType),
        [issubclass(each, np.dtype) for each in (np.dtypes.Float32DType, np.float32)],
    ),
    "sizes": lambda x: (x.size + 1, x.numel(), x.dim(), len(x), x.shape[1:] + [2]),
    "device": lambda x: (paddle.get_device(), x.new_zeros([2])),
    "as in torch": lambda x: (x.size(0), x.to(x.device), paddle.arange(3, device=x.device)),
    "constants": lambda x: (
        paddle.tensor([1.0]),
        paddle.assign(np.ones(2, "float32")),
        paddle.eye(2),
    ),
    "known values": lambda x: x * int(paddle.shape(x)[0] * 2) if paddle.ones([1]) > 0 else x,
    "numpy operands": lambda x: (np.float32(2) * x, x + np.ones(4, "float32"), x[[0, 2]]),
    "builtins": lambda x: (pow(x, 2), paddle.einsum("...j,kj", x, x)),
    "rows": lambda x: [row * 2 for row in x],
    "in place": lambda x: (x.clone().zero_(), x.add_(x * 2) is x, x[0].reshape_([2, 2])),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, :, None]] * 3),
    "random": lambda x: (F.dropout(x), paddle.multinomial(x.abs() + 1), paddle.randn_like(x)),
    "layers": lambda x: (paddle.nn.ReLU()(x), [p.shape for p in LAYER.parameters()]),
    "structures": lambda x: (
        paddle.utils.map_structure(paddle.exp, [x, {"a": x}]) + copy.deepcopy([[1]])
    ),
    "limits": lambda x: x.masked_fill(x > 0, paddle.finfo(x.dtype).min),
    "long tail": lambda x: (
        paddle.fft.fft(x),
        x.std(),
        paddle.linalg.det(x[:, :3]),
        paddle.kron(x, x),
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_one_graph(name):
    if name == "as in torch":
        needs_paddle_3_3("`device` or `size()`")
    check(lambda x: (x + 1, IDIOMS[name](x)), ramp(3, 4))
