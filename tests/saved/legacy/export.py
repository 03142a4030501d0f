"""Writes `exported/`: tiny models with random weights, as a real Paddle 2.6 saves them.

    pip install paddlepaddle==2.6.2 setuptools && python tests/saved/legacy/export.py

Each is shaped like a family of published models. It needs neither sotjit nor Paddle 3.
"""

import tempfile
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base.proto import framework_pb2
from paddle.static import InputSpec
from paddle.vision import ops

IMAGE = InputSpec([None, 3, None, None], name="image")


def block(inputs, outputs, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2D(inputs, outputs, 3, stride, 1, groups=groups, bias_attr=False)
    norm = nn.BatchNorm2D(outputs)
    norm._mean.set_value(paddle.randn([outputs]) / 4)
    norm._variance.set_value(paddle.rand([outputs]) + 0.5)
    return nn.Sequential(conv, norm, activation())


class Classifier(nn.Layer):
    specs = [IMAGE]

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 2, 1, nn.Hardswish), block(8, 8, 1, 8, nn.ReLU6))
        self.gate, self.drop, self.last = nn.Conv2D(8, 8, 1), nn.Dropout(0.2), nn.Linear(8, 5)

    def forward(self, image):
        x = self.stem(image)
        x = x * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(x, 1)))
        x = F.max_pool2d(F.swish(F.channel_shuffle(x, 2)), 3, 2, 1)
        x = F.normalize(x.mean([2, 3]))
        return paddle.topk(F.softmax(self.last(self.drop(x))), 2)


class Segmenter(nn.Layer):
    specs = [IMAGE]

    def __init__(self):
        super().__init__()
        self.down, self.up = block(3, 4, 2, activation=nn.PReLU), nn.Conv2DTranspose(4, 4, 2, 2)
        self.norms = nn.Sequential(nn.InstanceNorm2D(4), nn.GroupNorm(2, 4))
        self.last = nn.Conv2D(9, 3, 3, dilation=2, padding="same")

    def forward(self, image):
        x = self.down(image)
        sides = paddle.shape(image)[2:]
        wide = F.pad(self.norms(self.up(x)), [1, 1, 0, 2], "reflect")
        parts = [
            F.interpolate(wide, sides, mode="bilinear"),
            F.interpolate(F.interpolate(x, scale_factor=2), sides, mode="bicubic"),
            F.interpolate(F.pixel_shuffle(x, 2), sides, mode="bilinear", align_corners=True),
        ]
        scores = self.last(paddle.concat(parts, 1))
        return scores, paddle.argmax(scores, 1, dtype="int32")


class Recogniser(nn.Layer):
    specs = [IMAGE]

    def __init__(self):
        super().__init__()
        self.stem, self.last = block(3, 4, 2, activation=nn.GELU), nn.Linear(8, 7)
        self.rows = nn.LSTM(4, 4, direction="bidirect")

    def forward(self, image):
        x = self.stem(image).max(2, keepdim=True).squeeze(2).transpose([0, 2, 1])
        return F.softmax(self.last(self.rows(x)[0]), 2)


class Encoder(nn.Layer):
    specs = [InputSpec([None, None], "int64", "ids")]

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8, padding_idx=0), nn.Embedding(20, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu")

    def forward(self, ids):
        ones = paddle.ones_like(ids)
        places = (paddle.cumsum(ones, 1) - ones).detach()
        mask = ((ids == 0).astype("float32") * -1e4).unsqueeze([1, 2])
        length = paddle.shape(ids)[1]
        mask = mask + paddle.triu(paddle.full([length, length], -1e4), 1)
        x = self.layer(self.words(ids) + self.places(places), mask)
        return paddle.einsum("bik,bjk->bij", x, x), x[:, 0].tanh()


class Detector(nn.Layer):
    specs = [IMAGE]

    def __init__(self):
        super().__init__()
        self.stem, self.head = block(3, 4, 2, activation=nn.LeakyReLU), nn.Conv2D(4, 14, 1)

    def forward(self, image):
        x = self.stem(image)
        shape = paddle.shape(image)
        sizes = paddle.tile(shape[2:].unsqueeze(0), [shape[0], 1])
        boxes, scores = ops.yolo_box(self.head(x), sizes, [3, 4, 9, 7], 2, 0.01, 2)
        found, counts = ops.matrix_nms(boxes, scores.transpose([0, 2, 1]), 0.2, 0.1, 9, 4)[:2]
        pooled = ops.roi_align(x, found[:, 2:], counts, 2, 0.5)
        rows, columns = paddle.meshgrid(paddle.arange(shape[2]), paddle.arange(shape[3]))
        return found, counts, pooled, paddle.stack([columns, rows], -1).astype("float32") + 0.5


class Decoder(nn.Layer):
    specs = [InputSpec([None, 4], name="state"), InputSpec([1], "int64", "limit")]

    def __init__(self):
        super().__init__()
        self.cell, self.last = nn.GRUCell(5, 4), nn.Linear(4, 5)

    def forward(self, state, limit):
        count = paddle.shape(state)[0]
        token, table = paddle.zeros([count], "int32"), paddle.zeros([count, 6, 5])
        states = []
        for step in range(limit):
            state = self.cell(F.one_hot(token, 5), state)[0]
            scores = self.last(state)
            if scores.sum() > 0:
                scores = scores * 2
            table[:, step] = scores
            token = scores.argmax(1, dtype="int32")
            states.append(state)
        return table, paddle.stack(states), states[-1]


class Arithmetic(nn.Layer):
    specs = [InputSpec([None, 4], name="state")]

    def forward(self, x):
        whole = paddle.round(x * 3).astype("int64")
        left, right = paddle.split(x, [1, -1], 1)
        y = paddle.where(x > 0, x**2, x.abs().sqrt()).clip(0.1, 2) / 3
        y[:, ::2] = 1.5
        return (
            paddle.repeat_interleave(y, 2, 1),
            whole // 2 + whole % 3,
            left.expand_as(right) - right.flip(1).roll(1, 1),
            paddle.gather(x, paddle.to_tensor([3, 0]), 1)[::-1],
            paddle.masked_select(x, x > 0),
            paddle.take_along_axis(x, x.argsort(), 1).sum() + x.std() + x.logsumexp(),
        )


def without_notes(path):
    """Each op records the call stack that made it, with the paths of this machine."""
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for op in (op for each in program.blocks for op in each.ops):
        for attribute in op.attrs:
            if attribute.name == "op_callstack":
                del attribute.strings[:]
    return program.SerializeToString()


def main():
    target = Path(__file__).with_name("exported")
    for kind in (Classifier, Segmenter, Recogniser, Encoder, Detector, Decoder, Arithmetic):
        paddle.seed(0)
        (model := kind()).eval()
        name = kind.__name__.lower()
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(model, f"{folder}/m", kind.specs)
            (target / f"{name}.pdmodel").write_bytes(without_notes(Path(folder, "m.pdmodel")))
            if (weights := Path(folder, "m.pdiparams")).exists():
                (target / f"{name}.pdiparams").write_bytes(weights.read_bytes())


if __name__ == "__main__":
    main()
