"""The reference workloads of paddle_workloads.py in PyTorch, with the same shapes."""

import torch
import torch.nn.functional as F
from torch import nn


def inference(model, jit, x):
    model.eval()
    compiled = jit(model)

    def step():
        with torch.no_grad():
            return compiled(x)

    return step


def training(model, jit, x, loss_of):
    compiled = jit(lambda x: loss_of(model(x)))
    parameters = list(model.parameters())

    def step():
        model.zero_grad()
        compiled(x).backward()
        return [p.grad for p in parameters]

    return step


def chain(a, b):
    for _ in range(6):
        a = a * b + 1
    return a


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return chain(x, self.factor)


def minimal_infer(jit):
    return inference(Chain(), jit, torch.rand(8))


def tiny_chain(jit):
    compiled, a, b = jit(chain), torch.rand(8), torch.rand(8)
    return lambda: compiled(a, b)


def gelu_norm(jit):
    def block(x, residual, bias, scale):
        return F.layer_norm(F.gelu(x + bias) + residual, [1024], scale, bias)

    compiled = jit(block)
    inputs = [torch.randn(s) for s in ([2048, 1024], [2048, 1024], [1024], [1024])]
    return lambda: compiled(*inputs)


class LoopLstm(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_state = nn.Linear(width, 4 * width)

    def forward(self, xs):
        h = c = torch.zeros_like(xs[0])
        for t in range(xs.shape[0]):
            i, f, g, o = (self.from_input(xs[t]) + self.from_state(h)).chunk(4, dim=1)
            c = F.sigmoid(f) * c + F.sigmoid(i) * torch.tanh(g)
            h = F.sigmoid(o) * torch.tanh(c)
        return h


def lstm_loop(jit):
    return inference(LoopLstm(), jit, torch.randn(32, 8, 128))


class EarlyExit(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(4)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
            if F.softmax(x, dim=-1).amax(dim=-1).min() > 0.99:
                break
        return x


def early_exit(jit):
    return inference(EarlyExit(), jit, torch.randn(16, 64))


def encoder():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def encoder_infer(jit):
    return inference(encoder(), jit, torch.randn(4, 128, 256))


def encoder_train(jit):
    return training(encoder(), jit, torch.randn(4, 128, 256), lambda y: (y * y).mean())


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class DecoderBlock(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, cache):
        q, k, v = self.qkv(rms_norm(x)).reshape(1, 12, 1, 64).chunk(3, dim=1)
        k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        weights = F.softmax(q @ k.transpose(2, 3) / 8, dim=-1)
        x = x + self.out((weights @ v).reshape(1, 256))
        gate, value = self.up(rms_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value), (k, v)


def decode(jit):
    blocks = [DecoderBlock() for _ in range(4)]
    token = torch.randn(1, 256)
    caches = [(torch.randn(1, 4, 16, 64), torch.randn(1, 4, 16, 64)) for _ in blocks]

    @jit
    def next_token(x, caches):
        grown = []
        for block, cache in zip(blocks, caches):
            x, cache = block(x, cache)
            grown.append(cache)
        return rms_norm(x), grown

    def step():
        nonlocal caches
        with torch.no_grad():
            for _ in range(24):
                x, caches = next_token(token, caches)
        return x

    return step


def conv_bn(cin, cout, kernel, stride=1, groups=1):
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(cout)]


class Residual(nn.Module):
    def __init__(self, body, shortcut=()):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet18():
    layers, cin = [*conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for cout in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = cout // cin
        body = [*conv_bn(cin, cout, 3, stride), nn.ReLU(), *conv_bn(cout, cout, 3)]
        layers += [Residual(body, conv_bn(cin, cout, 1, 2) if stride == 2 else ()), nn.ReLU()]
        cin = cout
    return classifier(layers, 512)


def mobilenet_v2():
    layers, cin = [*conv_bn(3, 32, 3, 2), nn.ReLU6()], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1),
              (6, 160, 3, 2), (6, 320, 1, 1)]  # fmt: skip
    for expand, cout, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = cin * expand
            body = [*conv_bn(cin, wide, 1), nn.ReLU6()] if expand > 1 else []
            body += [*conv_bn(wide, wide, 3, stride, wide), nn.ReLU6(), *conv_bn(wide, cout, 1)]
            layers += [Residual(body)] if stride == 1 and cin == cout else body
            cin = cout
    return classifier([*layers, *conv_bn(320, 1280, 1), nn.ReLU6()], 1280)


def resnet18_infer(jit):
    return inference(resnet18(), jit, torch.randn(2, 3, 224, 224))


def mobilenet_infer(jit):
    return inference(mobilenet_v2(), jit, torch.randn(1, 3, 224, 224))


def resnet18_train(jit):
    labels = torch.arange(8)
    return training(
        resnet18(), jit, torch.randn(8, 3, 64, 64), lambda y: F.cross_entropy(y, labels)
    )
