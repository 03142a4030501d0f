"""What the stored pickles are made of. They refer to these by name, so the names must stay."""

from pathlib import Path

import paddle
from paddle import nn

from sotjit import shard_guard, symbolic_translate
from sotjit.backends import eager

COMMITS = "c5e7dc5", "16660c5"  # Those that wrote them.
FOLDERS = {commit: Path(__file__).with_name(f"pickles-{commit}") for commit in COMMITS}
# Pickles that name the placement markers, whose module has moved since.
PLACEMENT_FOLDERS = {commit: folder / "placement" for commit, folder in FOLDERS.items()}
STRATEGY = (1, 1), (1, 2)
GRAPHS = []  # Those that `noting_backend` got.


def noting_backend(graph):
    GRAPHS.append(graph)
    return eager.compile_graph(graph).run


OPTIONS = {
    "layer_with_options": dict(full_graph=True, dynamic=True, freeze=True),
    "layer_in_half": dict(backend="native", precision="fp16"),
    "function_with_options": dict(backend="pir", full_graph=True, dynamic=False),
    "function_with_a_backend": dict(backend=noting_backend),
}


def gate(x, gain=2.0):
    return (x * gain).tanh() * x


@symbolic_translate
def decorated_gate(x):
    return gate(x, 3.0)


class Gate:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x):
        return gate(x, self.gain)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 3), nn.BatchNorm1D(3), nn.Linear(3, 2)
        self.norm(paddle.randn([8, 3]))  # So that its statistics are not the initial ones.
        self.eval()

    def encode(self, x):
        return self.norm(self.first(x)).tanh()

    def forward(self, x):
        return self.last(self.encode(x))


class DecoratedNet(Net):
    @symbolic_translate
    def forward(self, x):
        return self.last(self.encode(x)) * 2


class StaticNet(Net):
    @paddle.jit.to_static
    def forward(self, x):
        return self.last(self.encode(x)) * 3


class GuardedNet(Net):
    def __init__(self):
        super().__init__()
        self.guard = shard_guard(index=1, stage=2)

    def forward(self, x):
        hidden = self.encode(x)
        with self.guard:
            return self.last(hidden)


def output_and_gradient(function, rows=5):
    x = paddle.linspace(-1, 2, rows * 4).reshape([rows, 4]).detach()
    x.stop_gradient = False
    y = function(x)
    y.square().sum().backward()
    return y.tolist(), x.grad.tolist()
