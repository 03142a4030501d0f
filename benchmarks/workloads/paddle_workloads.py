"""The workloads in ordinary Paddle code.

Each takes a decorator and returns a step: a callable that does one unit of work and returns its
output, or the list of all gradients. The step of a Layer also has the `model`, and the number of
`passes` over its products: a backward pass counts as two.
"""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.vision import models


def inference(model, jit, x):
    model.eval()
    compiled = jit(model)

    def step():
        with paddle.no_grad():
            return compiled(x)

    step.model, step.passes = model, 1
    return step


def training(model, jit, x, loss_of):
    """Builds a forward and backward pass with no optimizer, so every run does the same work."""
    compiled = jit(lambda x: loss_of(model(x)))
    parameters = [p for p in model.parameters() if not p.stop_gradient]

    def step():
        model.clear_gradients(set_to_zero=False)
        compiled(x).backward()
        return [p.grad for p in parameters]

    step.model, step.passes = model, 3
    return step


def chain(a, b):
    for _ in range(6):
        a = a * b + 1
    return a


class Chain(nn.Layer):
    """A chain of twelve tiny ops. Paddle's SOT does not compile fewer than ten."""

    def __init__(self):
        super().__init__()
        self.factor = self.create_parameter([8])

    def forward(self, x):
        return chain(x, self.factor)


def minimal_infer(jit):
    return inference(Chain(), jit, paddle.rand([8]))


def tiny_chain(jit):
    compiled, a, b = jit(chain), paddle.rand([8]), paddle.rand([8])
    return lambda: compiled(a, b)


def gelu_norm(jit):
    def block(x, residual, bias, scale):
        return F.layer_norm(F.gelu(x + bias) + residual, [1024], scale, bias)

    compiled = jit(block)
    inputs = [paddle.randn(s) for s in ([2048, 1024], [2048, 1024], [1024], [1024])]
    return lambda: compiled(*inputs)


class LoopLstm(nn.Layer):
    def __init__(self, width=128):
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_state = nn.Linear(width, 4 * width)

    def forward(self, xs):
        h = c = paddle.zeros_like(xs[0])
        for t in range(xs.shape[0]):
            i, f, g, o = (self.from_input(xs[t]) + self.from_state(h)).chunk(4, axis=1)
            c = F.sigmoid(f) * c + F.sigmoid(i) * paddle.tanh(g)
            h = F.sigmoid(o) * paddle.tanh(c)
        return h


def lstm_loop(jit):
    return inference(LoopLstm(), jit, paddle.randn([32, 8, 128]))


class EarlyExit(nn.Layer):
    """A model that branches on a tensor's value four times. Its input takes no early exit."""

    def __init__(self, width=64):
        super().__init__()
        self.blocks = nn.LayerList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(4)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
            if F.softmax(x, axis=-1).max(axis=-1).min() > 0.99:
                break
        return x


def early_exit(jit):
    return inference(EarlyExit(), jit, paddle.randn([16, 64]))


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", normalize_before=True)
    return nn.TransformerEncoder(layer, 4)


def encoder_infer(jit):
    return inference(encoder(), jit, paddle.randn([4, 128, 256]))


def encoder_train(jit):
    return training(encoder(), jit, paddle.randn([4, 128, 256]), lambda y: (y * y).mean())


def rms_norm(x):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class DecoderBlock(nn.Layer):
    def __init__(self, width=256):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias_attr=False)
        self.out = nn.Linear(width, width, bias_attr=False)
        self.up = nn.Linear(width, 4 * width, bias_attr=False)
        self.down = nn.Linear(2 * width, width, bias_attr=False)

    def forward(self, x, cache):
        q, k, v = self.qkv(rms_norm(x)).reshape([1, 12, 1, 64]).chunk(3, axis=1)
        k, v = paddle.concat([cache[0], k], 2), paddle.concat([cache[1], v], 2)
        weights = F.softmax(paddle.matmul(q, k, transpose_y=True) / 8, axis=-1)
        x = x + self.out((weights @ v).reshape([1, 256]))
        gate, value = self.up(rms_norm(x)).chunk(2, axis=-1)
        return x + self.down(F.silu(gate) * value), (k, v)


def decoder():
    """Returns a function that decodes one token, an embedded token, and a prompt's KV caches."""
    blocks = [DecoderBlock() for _ in range(4)]
    token = paddle.randn([1, 256])
    prompt = [(paddle.randn([1, 4, 16, 64]), paddle.randn([1, 4, 16, 64])) for _ in blocks]

    def next_token(x, caches):
        grown = []
        for block, cache in zip(blocks, caches):
            x, cache = block(x, cache)
            grown.append(cache)
        return rms_norm(x), grown

    return next_token, token, prompt


def decode(jit):
    """Each step decodes the next 24 tokens of one text, so no KV cache length comes twice."""
    next_token, token, caches = decoder()
    compiled = jit(next_token)

    def step():
        nonlocal caches
        with paddle.no_grad():
            for _ in range(24):
                x, caches = compiled(token, caches)
        return x

    return step


def resnet18_infer(jit):
    return inference(models.resnet18(), jit, paddle.randn([2, 3, 224, 224]))


def mobilenet_infer(jit):
    return inference(models.mobilenet_v2(), jit, paddle.randn([1, 3, 224, 224]))


def resnet18_train(jit):
    labels = paddle.arange(8)
    x = paddle.randn([8, 3, 64, 64])
    return training(models.resnet18(), jit, x, lambda y: F.cross_entropy(y, labels))


class Tagger(nn.Layer):
    def __init__(self, words=1009, width=96, tags=17):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Linear(width, tags)

    def forward(self, tokens):
        state, states = None, []
        for x in self.embedding(tokens).unbind(1):
            _, state = self.cell(x, state)
            states.append(state)
        return self.head(paddle.stack(states, 1))


def gru_train(jit):
    tokens, tags = paddle.randint(0, 1009, [16, 20]), paddle.randint(0, 17, [16, 20])
    return training(Tagger(), jit, tokens, lambda y: F.cross_entropy(y, tags))


def column_stats(jit):
    def standardize(x):
        z = (x - x.mean(0)) / (x.std(0) + 1e-5)
        return (z * z * z).mean(0) + z.abs().max(0)

    compiled, x = jit(standardize), paddle.randn([4099, 509])
    return lambda: compiled(x)


def prime_mlp_train(jit):
    layers = []
    for inputs, outputs in ((251, 509), (509, 383), (383, 127)):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Silu()]
    model, labels = nn.Sequential(*layers, nn.Linear(127, 13)), paddle.randint(0, 13, [131])
    return training(model, jit, paddle.randn([131, 251]), lambda y: F.cross_entropy(y, labels))


def conv_block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.LeakyReLU()
    )


class UNet(nn.Layer):
    def __init__(self, width=24):
        super().__init__()
        self.down, self.bottom = conv_block(3, width), conv_block(width, 2 * width)
        self.grow = nn.Conv2DTranspose(2 * width, width, 2, stride=2)
        self.up, self.head = conv_block(2 * width, width), nn.Conv2D(width, 5, 1)

    def forward(self, x):
        skip = self.down(x)
        deep = self.grow(self.bottom(F.max_pool2d(skip, 2)))
        return self.head(self.up(paddle.concat([skip, deep], 1)))


def unet_train(jit):
    return training(UNet(), jit, paddle.randn([3, 3, 46, 58]), lambda y: (y * y).mean())


def item_loop(jit):
    """A loop whose `.item()` breaks the graph after every three tiny ops."""

    def iterate(x):
        total = 0.0
        for _ in range(20):
            x = x * 0.9 + 0.1
            total += x.sum().item()
        return x + total

    compiled, x = jit(iterate), paddle.rand([16])
    return lambda: compiled(x)
