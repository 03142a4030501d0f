"""The kernels equal Paddle's, for any layout, vector width and thread count, and any sizes."""

import dataclasses
import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support.kernel_harness import HOST, MACHINES, Machine

from sotjit.backends.native.kernels import tasks
from sotjit.backends.native.kernels.attention import attention, attention_grad
from sotjit.backends.native.kernels.channelwise import pool, pool_grad
from sotjit.backends.native.kernels.conv import conv, conv_input_grad, conv_weight_grad
from sotjit.backends.native.kernels.epilogue import Epilogue
from sotjit.backends.native.kernels.matmul import matmul
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.llvm.irbuilder import FLOATS, FunctionBuilder
from sotjit.prims.attributes import Attention, Conv, Pool, WindowShape

RANDOM = np.random.RandomState()


@pytest.fixture(autouse=True)
def same_numbers_in_any_order_of_tests():
    RANDOM.seed(0)


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(tasks, "_CYCLES_PER_THREAD", 1)
    return MACHINES[request.param]


@pytest.fixture
def dtype(machine):
    return machine.dtype


@pytest.fixture
def run(machine):
    return machine.run


def reorder(array, order):
    """The same values, with the axes in another order in memory."""
    order = {
        "dense": list(range(array.ndim)),
        "transposed": [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2],
        "channels_last": [0, *range(2, array.ndim), 1],
        "heads_inside": [0, 2, 1, 3],
        "reversed": list(range(array.ndim))[::-1],
    }[order]
    return array.transpose(order).copy().transpose(np.argsort(order))


def random(shape, dtype, order="dense"):
    return reorder(RANDOM.standard_normal(shape).astype(dtype), order)


def blank(like, dtype, order="dense"):
    return reorder(np.full(like.shape, np.nan, dtype), order)


def tensors(*arrays, dtype="float64"):
    return [paddle.to_tensor(array.copy().astype(dtype), stop_gradient=False) for array in arrays]


def assert_close(got, want):
    want = np.asarray(want)
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, 0, scale * (1e-5 if got.itemsize == 4 else 1e-13))


def affine_epilogue(machine):
    """result * column + full - scalar"""
    f = FunctionBuilder()
    wide = FLOATS[machine.dtype].vector(machine.vectors.lanes)
    result, column, full, scalar = (f.parameter(wide) for _ in range(4))
    ir = f.define("@epilogue", result * column + full - scalar, inline=True)
    return Epilogue(ir, ("column", "full", "scalar"))


SIZES = [
    *[(rows, 19, 43) for rows in range(1, 14)],
    *[(1, 1, 1), (1, 9000, 1), (131, 67, 1), (1, 300, 4200), (3, 257, 131), (8, 131, 521)],
    *[(50, 1, 7), (101, 1031, 307), (37, 101, 3), (53, 64, 64)],
    *[(1, 768, 523), (8, 386, 300)],
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matmul_in_every_layout(sizes, dtype, run):
    m, k, n = sizes
    for orders in np.ndindex(2, 2, 2):
        a_order, b_order, out_order = (("dense", "transposed")[i] for i in orders)
        a, b = random((m, k), dtype, a_order), random((k, n), dtype, b_order)
        want = a.astype("float64") @ b
        run(matmul, a, b, out := blank(want, dtype, out_order))
        assert_close(out, want)


@pytest.mark.parametrize("batches", [((3, 2), ()), ((), (5,)), ((3, 1), (4,)), ((2, 3), (2, 3))])
@pytest.mark.parametrize("order", ["dense", "reversed"])
def test_matmul_broadcasts_batches(batches, order, dtype, run):
    a, b = random((*batches[0], 7, 11), dtype, order), random((*batches[1], 11, 18), dtype, order)
    run(matmul, a, b, out := blank(a @ b, dtype, order))
    assert_close(out, a.astype("float64") @ b)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (4, 4, 4), (3, 8, 2), (8, 2, 1), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("order", ["dense", "transposed", "reversed"])
def test_matmul_of_a_batch_of_tiny_matrices(sizes, order, machine, dtype, run):
    m, k, n = sizes
    a, b = random((3, 1, m, k), dtype, order), random((3, 5, k, n), dtype, order)
    run(matmul, a, b, out := blank(want := a.astype("float64") @ b, dtype, order))
    assert_close(out, want)
    extras = [random(shape, dtype) for shape in ((n,), want.shape, (1,))]
    run(matmul, a, b, out := blank(want, dtype), epilogue=affine_epilogue(machine), extras=extras)
    assert_close(out, want * extras[0] + extras[1] - extras[2])


def test_matmul_reads_sliced_and_repeated_operands(dtype, run):
    a, b = random((40, 90), dtype)[::2, ::3], np.broadcast_to(random((1, 50), dtype), (30, 50))
    for left, right in ((a, b), (b.T, a.T), (a[:1], a.T)):
        run(matmul, left, right, out := blank(left @ right, dtype))
        assert_close(out, left.astype("float64") @ right)


@pytest.mark.parametrize(
    "sizes", [(1, 40, 37), (9, 70, 600), (31, 600, 300), (5, 80, 1), (3, 512, 411)], ids=str
)
def test_matmul_with_an_epilogue(sizes, machine, dtype, run):
    m, k, n = sizes
    a, b = random((2, m, k), dtype), random((k, n), dtype)
    extras = [random(shape, dtype) for shape in ((n,), (2, m, n), (1,))]
    options = {"epilogue": affine_epilogue(machine), "extras": extras}
    run(matmul, a, b, out := blank(extras[1], dtype), **options)
    assert_close(out, a.astype("float64") @ b * extras[0] + extras[1] - extras[2])


def test_a_new_size_compiles_nothing():
    def multiply(size):
        a = random((size, size), "float32")
        Machine().run(matmul, a, a, blank(a, "float32"))

    multiply(100)
    before = objects.compile_count()
    for size in range(101, 120):
        multiply(size)
    assert objects.compile_count() == before


@pytest.mark.parametrize(
    "queries, keys, mask_shape",
    [(1, 37, None), (29, 29, (29, 29)), (20, 9, (2, 1, 1, 9)), (7, 16, (7, 1)), (205, 411, None)],
)
@pytest.mark.parametrize("order", ["heads_inside", "transposed"])
def test_attention_and_its_gradients(queries, keys, mask_shape, order, dtype, run):
    shapes = (2, 3, queries, 24), (2, 3, keys, 24), (2, 3, keys, 17)
    inputs = [random(shape, dtype, order) for shape in shapes]
    masks = [random(mask_shape, dtype)] if mask_shape else []
    q, k, v = tensors(*inputs)
    want = F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.3 + sum(tensors(*masks))) @ v
    run(attention, *inputs, out := blank(want, dtype, order), *masks, attrs=Attention(0.3))
    assert_close(out, want.numpy())
    dout, grads = random(out.shape, dtype, order), [blank(x, dtype, order) for x in inputs]
    run(attention_grad, *inputs, dout, *grads, *masks, attrs=Attention(0.3))
    for got, grad in zip(grads, paddle.grad(want, [q, k, v], tensors(dout))):
        assert_close(got, grad.numpy())


@pytest.mark.parametrize("keys", [5, 16, 19])
def test_attention_with_a_row_masked_out_is_as_eager(keys, dtype, run):
    inputs = [random((1, size, 8), dtype) for size in (3, keys, keys)]
    mask = np.zeros((3, keys), dtype)
    mask[0], mask[1, 2:] = -np.inf, -np.inf
    q, k, v, bias = tensors(*inputs, mask, dtype=dtype)
    want = F.softmax(paddle.matmul(q, k, transpose_y=True) + bias) @ v
    run(attention, *inputs, out := blank(want, dtype), mask, attrs=Attention(1.0))
    assert_close(out, want.numpy())


CONVOLUTIONS = {
    "stem": ((2, 3, 23, 19), (20, 3, 7, 7), 2, 3, 1, 1),
    "pointwise": ((2, 37, 5, 7), (29, 37, 1, 1), 1, 0, 1, 1),
    "strided pointwise": ((2, 16, 6, 7), (24, 16, 1, 1), 2, 0, 1, 1),
    "one pixel": ((1, 5, 3, 3), (7, 5, 3, 3), 1, 0, 1, 1),
    "dilated": ((1, 67, 11, 12), (9, 67, 3, 2), 1, 2, 2, 1),
    "grouped": ((2, 12, 9, 9), (15, 4, 3, 3), 2, 1, 1, 3),
    "multiplier": ((2, 4, 9, 9), (8, 1, 3, 3), 1, 1, 1, 4),
    "depthwise": ((3, 75, 13, 11), (75, 1, 3, 3), 1, 1, 1, 75),
    "strided depthwise": ((1, 70, 14, 9), (70, 1, 5, 3), 2, 2, 2, 70),
    "wide depthwise": ((2, 19, 4, 37), (19, 1, 5, 5), 1, 2, 1, 19),
    "depthwise line": ((2, 16, 45), (16, 1, 4), 3, 5, 1, 16),
    "long depthwise": ((1, 17, 3, 40), (17, 1, 2, 19), 1, 1, 1, 17),
    "few depthwise": ((2, 3, 8, 9), (3, 1, 5, 5), 1, 2, 1, 3),
    "uneven strides": ((2, 5, 2, 13), (4, 5, 2, 7), 3, 4, 1, 1),
    "strided": ((2, 64, 7, 8), (72, 64, 3, 3), 2, 1, 1, 1),
    "line": ((2, 6, 31), (10, 6, 5), 3, 2, 1, 1),
    "long filter": ((1, 1, 150), (2, 1, 71), 1, 0, 1, 1),
    "volume": ((2, 4, 5, 6, 7), (6, 4, 3, 2, 3), 1, 1, 1, 1),
    "narrow volume": ((2, 8, 3, 4, 16), (8, 8, 3, 3, 3), 1, 1, 1, 1),
    "narrow, in groups": ((2, 8, 5, 29), (14, 4, 3, 5), 1, 2, 1, 2),
    "narrow and strided": ((2, 16, 9, 43), (3, 16, 3, 4), 2, 1, 1, 1),
    "narrow and dilated": ((1, 6, 7, 21), (21, 6, 2, 3), 1, 2, 2, 1),
    "narrow depthwise": ((2, 12, 3, 4, 19), (12, 1, 3, 3, 3), 1, 1, 1, 12),
    "narrow, long line": ((3, 2, 2000), (12, 2, 26), 1, 3, 1, 1),
    "large image": ((2, 32, 29, 34), (48, 32, 3, 3), 1, 1, 1, 1),
    "unpadded": ((3, 48, 14, 13), (32, 48, 3, 3), 1, 0, 1, 1),
    "between panels": ((2, 9, 3, 5), (104, 9, 1, 1), 1, 0, 1, 1),
    "many channels": ((2, 144, 7, 7), (112, 144, 3, 3), 1, 1, 1, 1),
    "tiny image": ((9, 80, 2, 2), (96, 80, 3, 3), 1, 1, 1, 1),
}


def check_convolution(run, x, w, case, order):
    stride, padding, dilation, groups = case[2:]
    dtype, rank = x.dtype.name, x.ndim - 2
    window = WindowShape((stride,) * rank, (padding,) * rank, (dilation,) * rank)
    inputs = tensors(x, w)
    want = getattr(F, f"conv{rank}d")(*inputs, None, stride, padding, dilation, groups)
    run(conv, x, w, out := blank(want, dtype, order), attrs=Conv(window, groups))
    assert_close(out, want.numpy())
    dout = random(out.shape, dtype, order)
    run(conv_input_grad, dout, w, dx := blank(x, dtype, order), attrs=Conv(window, groups))
    run(conv_weight_grad, x, dout, dw := blank(w, dtype), attrs=Conv(window, groups))
    for got, grad in zip((dx, dw), paddle.grad(want, inputs, tensors(dout))):
        assert_close(got, grad.numpy())
    return window, want.numpy()


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("order", ["channels_last", "dense"])
def test_convolution_and_its_gradients(name, order, machine, dtype, run):
    case = CONVOLUTIONS[name]
    x, w = random(case[0], dtype, order), random(case[1], dtype)
    window, want = check_convolution(run, x, w, case, order)
    column, full = random(w.shape[:1], dtype), random(want.shape, dtype, "channels_last")
    run(
        conv,
        *(x, w, out := blank(want, dtype, "channels_last")),
        attrs=Conv(window, case[-1]),
        epilogue=affine_epilogue(machine),
        extras=[column, full, np.ones(1, dtype)],
        frozen=order == "dense",
    )
    assert_close(out, want * column.reshape(-1, *[1] * (x.ndim - 2)) + full - 1)


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if "narrow" in name])
def test_narrow_convolutions_with_the_registers_of_avx2(name):
    machine = Machine(target=dataclasses.replace(HOST, vector_bytes=32, vector_registers=16))
    x, w = (random(shape, "float32") for shape in CONVOLUTIONS[name][:2])
    check_convolution(
        machine.run, reorder(x, "channels_last"), w, CONVOLUTIONS[name], "channels_last"
    )


@pytest.mark.parametrize("channels, groups", [(16, 16), (6, 2), (40, 1)])
def test_convolution_of_images_no_larger_than_its_window(channels, groups, dtype, run):
    for height, side, stride, padding in itertools.product(range(1, 6), (3, 5), (1, 2), (1, 2)):
        if height + 2 * padding >= side:
            shapes = (1, channels, height, 7), (channels, channels // groups, side, side)
            x, w = random(shapes[0], dtype, "channels_last"), random(shapes[1], dtype)
            check_convolution(run, x, w, (*shapes, stride, padding, 1, groups), "channels_last")


@pytest.mark.parametrize("name", ["stem", "depthwise", "large image", "many channels"])
@pytest.mark.parametrize("poisoned", [0, 1])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_convolution_spreads_nan_and_infinity_as_eager(name, poisoned, value):
    case = CONVOLUTIONS[name]
    inputs = random(case[0], "float32", "channels_last"), random(case[1], "float32")
    inputs[poisoned][1, 0, 0, 0] = value
    check_convolution(Machine().run, *inputs, case, "channels_last")


@pytest.mark.parametrize("kind", ["max", "avg", "sum"])
@pytest.mark.parametrize("geometry", [(3, 2, 1, False), (2, 2, 0, True), (3, 1, 1, False)], ids=str)
@pytest.mark.parametrize("order", ["channels_last", "dense"])
def test_pooling_and_its_gradient(kind, geometry, order, dtype, run):
    size, stride, padding, ceil_mode = geometry
    x = reorder(random((2, 43, 9, 7), dtype).round(), order)  # Rounding makes ties.
    x[0, :3, 3, 3] = np.nan, np.inf, -np.inf
    (image,) = tensors(x, dtype=dtype)
    options = {} if kind == "max" else {"exclusive": kind == "avg"}
    pooling = F.max_pool2d if kind == "max" else F.avg_pool2d
    want = pooling(image, size, stride, padding, ceil_mode=ceil_mode and kind != "sum", **options)
    want = want * size**2 if kind == "sum" else want
    window = WindowShape((stride, stride), (padding, padding), (1, 1))
    run(pool, x, out := blank(want, dtype, order), attrs=Pool(kind, (size, size), window))
    assert_close(out, want.numpy())
    dout = random(out.shape, dtype, order)
    run(pool_grad, x, dout, dx := blank(x, dtype, order), attrs=Pool(kind, (size, size), window))
    (grad,) = paddle.grad(want, image, tensors(dout, dtype=dtype))
    assert_close(dx.astype("float32"), grad.numpy())  # Paddle's divisor is always a float32.
