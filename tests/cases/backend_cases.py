"""Cases that test a compiler's values and memory, and may crash it. Each needs its own process."""

import sys
import threading
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from support.case_values import NAN, attempt, ramp, vec
from support.peaks import peak_of

import sotjit


def normal(*shape, grad=False):
    data = np.random.RandomState(0).randn(*shape).astype("float32")
    return paddle.to_tensor(data, stop_gradient=not grad)


def peak_stays_below(megabytes, job):
    peak = peak_of(job)
    assert peak < megabytes, f"the peak is {peak:.0f} MB"


def case_autograd_parameter_data_replaced(jit):
    w, x = paddle.create_parameter([3], "float32"), vec(grad=True)
    w.set_value(vec())
    y = jit(lambda x: x * w)(x)
    w.data = vec(7, 8, 9)
    y.sum().backward()
    return x.grad


def case_autograd_input_data_shrunk(jit):
    x, w = paddle.ones([8192, 4096]), paddle.ones([4096, 1])
    w.stop_gradient = False
    y = jit(lambda x: x @ w)(x)
    x.data = paddle.ones([1])  # Frees the batch.
    y.sum().backward()
    return w.grad


def case_autograd_pylayer_returns_none(jit):
    class First(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, g):
            return g, None

    x, w = vec(grad=True), vec(grad=True)
    First.apply(x * 2, jit(lambda w: w.tanh())(w)).sum().backward()
    return x.grad, w.grad


def case_autograd_bias_written_before_backward(jit):
    paddle.seed(0)
    layer = paddle.nn.Linear(3, 3)
    y = jit(layer)(ramp(2, 3))
    layer.bias.detach().scale_(2.0)  # No gradient needs the bias.
    y.sum().backward()
    return layer.weight.grad


def case_autograd_parameter_hook_order(jit):
    model, log = paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.Linear(3, 3)), []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: log.append(name))
    jit(model)(ramp(2, 3)).sum().backward()
    return log


def case_thread_weight_swapped(jit):
    w, x, stop = paddle.ones([3000, 3000]), paddle.ones([64, 3000]), []
    fn = jit(lambda x: x @ w)
    fn(x)

    def serve():
        while not stop:
            fn(x)

    thread = threading.Thread(target=serve)
    thread.start()
    for step in range(25):
        w.data = paddle.full([3000, 3000], float(step))
        time.sleep(0.01)
    stop.append(True)
    thread.join()
    return "survived"


def case_thread_tracing_rewinds_random_stream(jit):
    draws, stop = [], []

    def draw():
        while not stop:
            draws.append(tuple(paddle.rand([4]).tolist()))

    sys.setswitchinterval(1e-5)
    thread = threading.Thread(target=draw)
    thread.start()
    jit(lambda: [paddle.rand([20000]) for _ in range(100)])()
    stop.append(True)
    thread.join()
    return len(draws) == len(set(draws))


def case_op_avg_pool_same_not_exclusive(jit):
    return jit(lambda x: F.avg_pool2d(x, 2, 2, "SAME", exclusive=False))(paddle.ones([1, 1, 3, 3]))


def case_op_avg_pool_window_beyond_image(jit):
    return jit(lambda x: F.avg_pool2d(x, 4, exclusive=False))(paddle.ones([1, 1, 3, 3]))


def case_op_batch_norm_statistics_updated_twice(jit):
    layer = paddle.nn.BatchNorm1D(3, use_global_stats=False)
    layer.eval()
    jit(layer)(ramp(4, 3))
    return layer._mean, layer._variance


def case_op_selu_gradient_nan(jit):
    x = vec(1, 89, 500, grad=True)
    jit(lambda x: F.selu(x))(x).sum().backward()
    return x.grad


def case_op_winograd_partial_convolution_mask(jit):
    """The mask update of a partial convolution, which is 0 in the hole."""
    mask, ones = paddle.ones([1, 16, 32, 32]), paddle.ones([16, 16, 3, 3])
    mask[:, :, 6:23, 6:23] = 0

    @jit
    def fn(mask):
        count = F.conv2d(mask, ones, padding=1)
        return 144 / (count + 1e-8) * count.clip(0, 1)

    return float(fn(mask)[:, :, 7:22, 7:22].abs().max())


def case_op_float_equality(jit):
    """Paddle's `==` on floats has a tolerance of 1e-15."""
    fn = jit(lambda x, y: (F.softmax(x) != 0, paddle.where(y == 0, y, 1 / y)))
    return fn(vec(0, -1e9, 1), vec(1e-16, 1e-9, 0))


def case_op_attention_scaled_before_the_product(jit):
    q = normal(4, 8) * 1e19
    return jit(lambda q, k: F.softmax((q * 0.125) @ k.T) @ k)(q, q.flip(0)).isnan().sum()


def case_op_winograd_gradient_on_a_padded_batch(jit):
    paddle.seed(0)
    first, second = paddle.nn.Conv2D(3, 32, 3, padding=1), paddle.nn.Conv2D(32, 32, 3, padding=1)
    x = normal(2, 3, 32, 32)
    x[..., 20:] = 0
    jit(lambda x: F.relu(second(F.relu(first(x)))))(x).mean().backward()
    return second.bias.grad


def case_flag_check_nan_inf_false_alarm(jit):
    fn, x = jit(lambda x: x * 2), paddle.ones([1000])
    fn(x)
    garbage = [paddle.full([1000], NAN) for _ in range(100)]
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    del garbage  # The output gets one of these blocks, and `empty` is checked like any op.
    return fn(x)


def case_flag_check_nan_inf_missed(jit):
    fn, good, bad = jit(lambda x: x.log()), paddle.ones([65536]), -paddle.ones([65536])
    fn(good)
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    return isinstance(attempt(RuntimeError, fn, bad, message=False), list)


def case_guard_numpy_print_options(jit):
    fn = jit(lambda x: (x * 2, str(np.array([1 / 3]))))
    first = fn(vec())
    np.set_printoptions(precision=2)
    return first, fn(vec())


def case_memory_kept_metric_holds_activations(jit):
    model = paddle.nn.Sequential(
        paddle.nn.Linear(256, 256), paddle.nn.GELU(), paddle.nn.Linear(256, 4)
    )

    @jit
    def step(x):
        error = model(x) - 1
        return error.square().mean(), error.abs().mean()

    def train(steps):
        total = 0
        for _ in range(steps):
            loss, metric = step(paddle.ones([1024, 256]))
            loss.backward()
            total += metric

    train(2)
    return peak_stays_below(100, lambda: train(150))


def case_memory_embedding_in_a_loop(jit):
    table, ids = paddle.ones([30000, 256]), paddle.zeros([30, 8], "int64")
    table.stop_gradient = False

    @jit
    def fn(ids):
        h = 0
        for t in range(30):
            h = (h + F.embedding(ids[t], table)).tanh()
        return h.sum()

    return peak_stays_below(400, lambda: fn(ids).backward())


def case_memory_chunks_all_alive(jit):
    x = paddle.ones([16384, 4])
    fn = jit(lambda x: [(x[i : i + 256] @ x.T).topk(1)[0] for i in range(0, 16384, 256)])
    return peak_stays_below(400, lambda: fn(x))


def case_memory_many_image_sizes(jit):
    conv = lambda inputs, outputs: paddle.nn.Conv2D(inputs, outputs, 3, padding=1)
    fn = jit(paddle.nn.Sequential(conv(3, 16), paddle.nn.ReLU(), conv(16, 16), conv(16, 3)))

    @paddle.no_grad()
    def run(steps):
        for k in steps:
            fn(paddle.ones([1, 3, 400 - k, 400 - 2 * k]))

    run(range(3))
    return peak_stays_below(200, lambda: run(range(3, 60)))  # Eager itself takes up to 140.


def case_recompile_on_a_schedule_or_a_size(jit):
    @jit
    def fn(x, rate):
        positions = paddle.linspace(0, 1, x.shape[1])
        return F.leaky_relu(F.dropout(x + positions, rate), rate).topk(min(100, x.shape[1]))[0]

    paddle.seed(0)
    results = [fn(normal(3, n), n / 100) for n in range(2, 22)]
    return results, sotjit.stats().translations <= 3


def case_autograd_a_long_chain_of_calls_is_freed(jit):
    """Eager can free about 50,000 nodes by recursion, and a call is three."""
    step, h = jit(lambda h: h.sin()), vec(grad=True)
    for _ in range(50_000):
        h = step(h)
    del h
    return "survived"
