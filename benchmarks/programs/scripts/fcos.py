"""Trains an FCOS detector: targets assigned on two levels, focal, GIoU and centre losses."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
rng = np.random.default_rng(0)
STEPS = 1350
CLASSES, SIZE, LEVELS = 10, 96, ((8, 0, 24), (16, 24, 1e4))


def block(inputs, outputs, stride):
    convolution = nn.Conv2D(inputs, outputs, 3, stride, 1, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.ReLU())


class FCOS(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 2), block(8, 16, 2), block(16, 32, 2))
        self.deep = block(32, 64, 2)
        self.fine, self.coarse = nn.Conv2D(32, 32, 1), nn.Conv2D(64, 32, 1)
        self.tower = nn.Sequential(nn.Conv2D(32, 32, 3, 1, 1), nn.GroupNorm(8, 32), nn.ReLU())
        self.classify = nn.Conv2D(32, CLASSES, 3, 1, 1, bias_attr=nn.initializer.Constant(-4.6))
        self.regress = nn.Conv2D(32, 5, 3, 1, 1)

    def forward(self, images):
        x, outputs = self.stem(images), []
        top = self.coarse(self.deep(x))
        pyramid = self.fine(x) + F.interpolate(top, scale_factor=2), top
        for features, (stride, _, _) in zip(pyramid, LEVELS):
            h = self.tower(features)
            sides, centre = self.regress(h).split([4, 1], 1)
            maps = self.classify(h), F.softplus(sides) * stride, centre
            outputs.append([m.flatten(2).transpose([0, 2, 1]) for m in maps])
        return [paddle.concat(levels, 1) for levels in zip(*outputs)]


@paddle.no_grad()
def assign(boxes, labels):
    x, y, low, high = points.unsqueeze(1).unbind(-1)
    left, top, right, bottom = boxes.unsqueeze(1).unbind(-1)
    sides = paddle.stack([x - left, y - top, right - x, bottom - y], -1)
    reach = sides.max(-1)
    fits = (sides.min(-1) > 0) & (reach >= low) & (reach < high)
    areas = ((right - left) * (bottom - top)).expand(fits.shape)
    areas = paddle.where(fits, areas, paddle.full_like(areas, 1e8))
    best, positive = areas.argmin(-1), fits.any(-1)
    classes = paddle.take_along_axis(labels, best, 1)
    classes = paddle.where(positive, classes, paddle.full_like(classes, CLASSES))
    targets = (sides * F.one_hot(best, boxes.shape[1]).unsqueeze(-1)).sum(2)
    return classes, targets, positive


def giou_loss(a, b):
    def area(sides):
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    overlap, hull = area(paddle.minimum(a, b)), area(paddle.maximum(a, b))
    union = area(a) + area(b) - overlap
    return 1 - overlap / union + (hull - union) / hull


model = FCOS()
optimizer = paddle.optimizer.Momentum(0.005, 0.9, model.parameters(), weight_decay=1e-4)
points = paddle.to_tensor(
    [
        (x, y, low, high)
        for stride, low, high in LEVELS
        for y in range(stride // 2, SIZE, stride)
        for x in range(stride // 2, SIZE, stride)
    ],
    "float32",
)


def batch(number):
    counts = rng.integers(1, 8, (4, 1))
    shape = 4, counts.max()
    centres, halves = rng.uniform(16, 80, (*shape, 2)), rng.uniform(6, 30, (*shape, 2))
    boxes = np.concatenate([centres - halves, centres + halves], -1).clip(0, SIZE)
    boxes[np.arange(shape[1]) >= counts] = 0
    images = rng.standard_normal((4, 3, SIZE, SIZE), "float32")
    arrays = images, boxes.astype("float32"), rng.integers(0, CLASSES, shape)
    return [paddle.to_tensor(v) for v in arrays]


def step(images, boxes, labels):
    logits, sides, centre = model(images)
    classes, targets, positive = assign(boxes, labels)
    count = max(int(positive.sum()), 1)
    loss = F.sigmoid_focal_loss(logits, F.one_hot(classes, CLASSES + 1)[..., :CLASSES]) / count
    if positive.any():
        targets = targets[positive]
        near, far = targets[:, :2], targets[:, 2:]
        centreness = (paddle.minimum(near, far) / paddle.maximum(near, far)).prod(1).sqrt()
        loss += (giou_loss(sides[positive], targets) * centreness).sum() / centreness.sum()
        loss += F.binary_cross_entropy_with_logits(centre[positive].squeeze(1), centreness)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


if __name__ == "__main__":
    print([float(step(*batch(n))) for n in range(int(sys.argv[1]) if sys.argv[1:] else STEPS)])
