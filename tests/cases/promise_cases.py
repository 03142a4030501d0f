"""Cases at the edges of the promise: threads, interrupts, gradients, Layers and memory.

Each needs a process of its own, as `python -m conformance -s promise` gives it.
"""

import gc
import resource
import signal
import tempfile

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.recompute import recompute
from support.case_values import in_threads


def normal(*shape, seed=0, grad=False):
    data = np.random.RandomState(seed).randn(*shape).astype("float32")
    return paddle.to_tensor(data, stop_gradient=not grad)


def mlp(outputs=1):
    paddle.seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))


def ctrl_c_after(cpu_seconds):
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)


def resident_mb():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() >> 20


def peak_growth_mb(job):
    before = resident_mb()
    job()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - before


# Threads


def case_threads_pop_each_item_once(jit):
    w, done = normal(400, 400), []
    work = [paddle.full([400, 400], float(k)) for k in range(63)]

    @jit
    def serve():
        x = work.pop()
        done.append(x[0, 0] + 0 * (x @ w @ w).sum())

    for _ in range(3):
        serve()
    in_threads(*[lambda: [serve() for _ in range(15)]] * 4)
    return len({int(x) for x in done})


# paddle.grad through a decorated forward pass


def case_create_graph_after_a_running_mean_is_updated(jit):
    class Centred(nn.Layer):
        def __init__(self):
            super().__init__()
            self.net = mlp()
            self.register_buffer("mean", paddle.zeros([3]))

        def forward(self, x):
            y = self.net(x - self.mean)
            self.mean.set_value(0.5 * self.mean + 0.5 * x.detach().mean(0))
            return y

    x = normal(4, 3, grad=True)
    return paddle.grad(jit(Centred())(x).sum(), x, create_graph=True)


def case_create_graph_after_a_write_to_an_unsaved_input(jit):
    x = normal(3, grad=True)
    h = x * 1
    y = jit(lambda h: (h + 1).tanh() * 2)(h)
    h.scale_(2.0)
    return paddle.grad(y.sum(), x, create_graph=True)


def case_grad_penalty_with_spectral_norm(jit):
    paddle.seed(0)
    net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Tanh(), nn.Linear(8, 1))
    x = normal(4, 3, grad=True)
    return paddle.grad(jit(net)(x).sum(), x, create_graph=True)


def case_grad_runs_no_hook_off_its_path(jit):
    net, encoder, x, seen = mlp(3), nn.Linear(3, 3), normal(4, 3, grad=True), []
    condition = encoder(normal(4, 3, seed=1))
    condition.register_hook(lambda _: seen.append("condition"))
    y = jit(lambda x, c: (net(x) * c).tanh())(x, condition)
    paddle.grad(y.sum(), x)
    return seen


def case_grad_leaves_a_recomputed_encoder_off_its_path_alone(jit):
    net, encoder, x = mlp(3), nn.Linear(3, 3), normal(4, 3, grad=True)
    condition = recompute(encoder, normal(4, 3, seed=1, grad=True))
    y = jit(lambda x, c: (net(x) * c).tanh())(x, condition)
    paddle.grad(y.sum(), x, retain_graph=True)
    return encoder.weight.grad


def case_grad_penalty_gives_a_bias_zeros(jit):
    """AdamW decays a parameter whose gradient is zeros, but not one whose gradient is None."""
    net, x, c = mlp(3), normal(4, 3, grad=True), normal(4, 3, seed=1, grad=True)
    net[2].bias.set_value(paddle.ones([3]))
    optimizer = paddle.optimizer.AdamW(0.1, parameters=net.parameters(), weight_decay=0.5)
    (slope,) = paddle.grad(jit(lambda x: net(x) * c)(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    optimizer.step()
    return net[2].bias.numpy()


# Gradient slots


def case_slot_hook_added_after_detach(jit):
    w, x = normal(3, grad=True), normal(3, seed=1)
    backward = jit(lambda x: (w * x).sum().backward())
    backward(x)
    w.detach_()
    w.stop_gradient = False
    w.register_hook(lambda g: g.clip(-0.1, 0.1))
    backward(x)
    return w.grad.numpy()


def case_slot_gradients_kept_from_earlier_steps(jit):
    net, kept = mlp(), []
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
    backward = jit(lambda x: net(x).square().sum().backward())
    for k in range(3):
        optimizer.clear_grad()
        backward(normal(2, 3, seed=k))
        kept.append(net[2].bias.grad)
        optimizer.step()
    return kept


def case_slot_cleared_gradient_as_input(jit):
    w = normal(3, grad=True)

    @jit
    def step(x, previous):
        w.clear_gradient()
        (w * x).sum().backward()
        return (w.grad * previous).sum().detach()

    (w * 2).sum().backward()
    return step(normal(3, seed=1), w.grad.detach())


def case_slot_filled_and_held_by_the_user(jit):
    net, x = mlp(), normal(2, 3)
    optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())

    @jit
    def step():
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(3):
        step()
    net[0].bias.grad = paddle.ones([8])
    held = net[0].bias.grad.detach()
    step()
    return held


# Interrupts and failures


def case_interrupt_reaches_the_handler(jit):
    w, x, log = normal(700, 700) / 27, normal(700, 700), []

    @jit
    def train(x):
        try:
            for _ in range(20):
                x = (x @ w).tanh()
        except KeyboardInterrupt:
            log.append("checkpoint saved")
        return x

    train(x), train(x)
    ctrl_c_after(0.02)
    try:
        train(x)
    except KeyboardInterrupt:
        log.append("escaped")
    return log


def case_interrupt_keeps_the_count_that_came_before_it(jit):
    paddle.seed(0)
    net, x, steps = nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]), normal(4096, 512), [0]
    optimizer = paddle.optimizer.Adam(1e-3, parameters=net.parameters())

    @jit
    def step():
        steps[0] += 1
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(3):
        step()
    ctrl_c_after(0.02)
    try:
        step()
    except KeyboardInterrupt:
        pass
    return steps


def case_failed_graph_logs_what_it_read_before_its_write(jit):
    table, cache, log = normal(5, 2), paddle.zeros([3, 2]), []

    @jit
    def step(cache, window, ids):
        log.append(window.sum())
        cache[0] = 9.0
        return F.embedding(ids, table)

    try:
        step(cache, cache[:2], paddle.to_tensor([99]))
    except ValueError:
        return log


def case_finalizer_runs_before_the_next_read(jit):
    flushed = []

    class Buffer:
        def __del__(self):
            flushed.append(1.0)

    holder = [Buffer()]

    @jit
    def finish(x):
        holder.clear()
        return x + len(flushed)

    return finish(normal(3))


# The class of a decorated Layer


def case_layer_follows_a_classmethod_setter(jit):
    class Head(nn.Layer):
        temperature = 1.0

        @classmethod
        def set_temperature(cls, value):
            cls.temperature = value

        def forward(self, x):
            return x / self.temperature

    head = jit(Head())
    head.set_temperature(0.5)
    return head.temperature, head(normal(3))


def case_layer_is_known_to_its_hooks(jit):
    net, seen = jit(mlp()), []
    names = {layer: name for name, layer in net.named_sublayers(include_self=True)}
    for layer in names:
        layer.register_forward_post_hook(lambda layer, *_: seen.append(names[layer]))
    net(normal(2, 3))
    return seen


class Base(nn.Layer):
    def forward(self, x):
        return x + 1


class Derived(Base):
    def forward(self, x):
        return super().forward(x) * 2


def case_layer_that_calls_super_is_saved(jit):
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(jit(Derived()), f"{folder}/model", [paddle.static.InputSpec([3])])
        return paddle.jit.load(f"{folder}/model")(normal(3)).numpy()


# Memory


def case_memory_growing_cache_is_held_once(jit):
    """The cache takes 512 MB, and grows layer by layer."""
    cache, key = [paddle.ones([8, 4096, 128]) for _ in range(32)], paddle.ones([8, 1, 128])

    @jit
    def decode():
        for layer in range(32):
            cache[layer] = paddle.concat([cache[layer], key], 1)

    return peak_growth_mb(decode) < 256


def case_memory_whole_step_at_batch_4096(jit):
    """Eager peaks at about 700 MB."""
    paddle.seed(0)
    net = nn.Sequential(
        *(nn.Conv2D(1, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4608, 10)),
    )
    optimizer = paddle.optimizer.Momentum(0.01, parameters=net.parameters())
    x, labels = paddle.randn([4096, 1, 28, 28]), paddle.randint(0, 10, [4096])

    @jit
    def step():
        F.cross_entropy(net(x), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return peak_growth_mb(lambda: (step(), step())) < 950


def case_memory_of_dropped_functions_is_freed(jit):
    ops = "sin cos tanh abs exp square neg erf sigmoid floor".split()
    for k in range(450):
        names = {}
        chain = "".join(f".{ops[int(digit)]}()" for digit in f"{k:04d}")
        exec(f"def f(x): return x{chain} + x", names)
        jit(names["f"])(paddle.ones([64]))
        if k == 50:
            before = resident_mb()
    return resident_mb() - before < 10


# Kernels that crash on made-up data


def case_ctc_step(jit):
    """Its backward kernel divides by the lengths, so it survives only real ones."""
    head = mlp(5)
    optimizer = paddle.optimizer.SGD(0.1, head.parameters())
    labels = paddle.to_tensor([[1, 2, 3], [2, 4, 0]], "int32")
    args = normal(12, 2, 3), labels, paddle.to_tensor([12, 12]), paddle.to_tensor([3, 2])

    @jit
    def step(x, labels, frames, lengths):
        loss = F.ctc_loss(head(x), labels, frames, lengths)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return [float(step(*args)) for _ in range(3)]
