"""The runner copies a strided input to contiguous memory itself."""

import numpy as np
import paddle
import pytest

import sotjit

VIEWS = {
    "transposed": lambda x: x.transpose([0, 1, 3, 2]),
    "heads": lambda x: x.transpose([0, 2, 1, 3]),
    "reversed": lambda x: x[::-1, :, ::-2],
    "stepped": lambda x: x[1, 2, 3, 1::3],
    "rows": lambda x: x[:, 1:2, :, 4:],
    "repeated": lambda x: x.as_strided([3, 40], [0, 1]),
}


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "float16", "complex128"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_input_is_read_in_order(view, dtype):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 999, (2, 3, 19, 37))
    x = VIEWS[view](paddle.to_tensor(data.astype(dtype)))
    sotjit.reset()
    joined = sotjit.symbolic_translate(lambda x: paddle.concat([x, x]))(x)
    np.testing.assert_array_equal(joined.numpy(), np.concatenate([x.numpy()] * 2))
    assert not x.is_contiguous() and sotjit.stats().eager_ops == 0
