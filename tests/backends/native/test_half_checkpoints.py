"""With `weights=`, a model with half parameters runs as eager runs its float32 twin."""

import numpy as np
import paddle
import pytest
from paddle import nn
from support.native_comparison import floats

import sotjit
from sotjit.backends.native.runtime import frozen, packed_weights


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(3, 64, 3), nn.LayerNorm(64)
        self.table, self.linear = nn.Embedding(512, 64), nn.Linear(64, 64)

    def forward(self, image, ids):
        x = self.conv(image.astype(self.conv.weight.dtype)).mean([2, 3]) + self.table(ids)
        x = nn.functional.gelu(self.linear(self.norm(x)))
        sotjit.psdb.breakgraph()
        return paddle.matmul(x + x, self.table.weight, transpose_y=True)


def twins(make, dtype):
    """A model in half, and one with the same values in float32."""
    half, wide = make().eval(), make().eval()
    half.to(dtype=dtype)
    for narrow, parameter in zip(half.parameters(), wide.parameters()):
        narrow.set_value((paddle.randn(narrow.shape) / 4).astype(dtype))
        parameter.set_value(narrow.astype("float32"))
    return half, wide


@pytest.fixture(autouse=True)
def inference():
    sotjit.reset()
    with paddle.no_grad():
        yield


def assert_close(found, expected, tolerance=1e-5):
    assert found.dtype == paddle.float32
    assert (found - expected).norm() <= tolerance * expected.norm()


ARGUMENTS = paddle.to_tensor(floats(2, 3, 6, 6)), paddle.to_tensor([5, 300])


@pytest.mark.parametrize(("dtype", "weights"), [("bfloat16", "bf16"), ("float16", "fp16")])
def test_results_are_those_of_the_widened_model_and_no_matrix_is_kept_in_float32(dtype, weights):
    half, wide = twins(Reader, dtype)
    fast = sotjit.symbolic_translate(half, freeze=True, weights=weights)
    before = {*frozen._all}
    assert_close(fast(*ARGUMENTS), wide(*ARGUMENTS))
    assert (sotjit.stats().graphs, sotjit.stats().eager_ops) == (2, 0)
    assert {x.dtype for x in half.parameters()} == {getattr(paddle, dtype)}
    models = [model for x in {*frozen._all} - before for model in x.models.values()]
    kept = [pair[1] for x in models for pair in x.derived.leading if pair]
    assert models and all(x.size < 64 * 64 for x in kept if isinstance(x, paddle.Tensor))
    for model in (half, wide):
        model.linear.weight.set_value(-model.linear.weight)
    assert_close(fast(*ARGUMENTS), wide(*ARGUMENTS))


def test_a_half_model_can_be_rounded_further():
    half, wide = twins(Reader, "bfloat16")
    fast = sotjit.symbolic_translate(half, freeze=True, weights="int8")
    assert_close(fast(*ARGUMENTS), wide(*ARGUMENTS), 0.03)
    assert id(half.linear.weight) in packed_weights.sources()


def test_a_convolution_takes_a_half_image():
    half, wide = twins(lambda: nn.Conv2D(3, 8, 3), "bfloat16")
    image = ARGUMENTS[0].astype("bfloat16")
    fast = sotjit.symbolic_translate(half, freeze=True, weights="bf16", full_graph=True)
    assert_close(fast(image), wide(image.astype("float32")))


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"precision": "bf16"}])
def test_without_the_option_it_raises_as_eager_does(options):
    half, _ = twins(Reader, "bfloat16")
    for model in (half, sotjit.symbolic_translate(half, **options)):
        with pytest.raises(RuntimeError, match="conv2d"):
            model(*ARGUMENTS)


def test_a_write_reaches_the_half_parameter():
    half, _ = twins(lambda: nn.Linear(4, 4), "bfloat16")

    def clear(layer):
        layer.bias[1:] = 0

    sotjit.symbolic_translate(clear, freeze=True, weights="bf16")(half)
    assert np.count_nonzero(half.bias.astype("float32").numpy()) == 1


def test_a_size_that_fails_its_check_is_translated_again_at_once():
    half, wide = twins(lambda: nn.Linear(4, 4), "float16")
    picked = lambda model, x: model(x)[x > 0].sum() + model(x).sum()
    fast = sotjit.symbolic_translate(picked, freeze=True, weights="fp16")
    for row in [1, 1, 1, 1], [1, 2, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]:
        x = paddle.to_tensor([row, row], "float32")
        assert_close(fast(half, x), picked(wide, x))


def test_a_view_of_a_parameter_is_of_its_real_memory():
    half, _ = twins(lambda: nn.Linear(4, 4), "float16")
    views = lambda model: (model.weight.view("int16") * 1, model.weight.detach())
    bits, alias = sotjit.symbolic_translate(views, freeze=True, weights="fp16")(half)
    assert bits.tolist() == views(half)[0].tolist() and alias.data_ptr() == half.weight.data_ptr()
