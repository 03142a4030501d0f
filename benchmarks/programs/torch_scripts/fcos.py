"""Trains an FCOS detector: targets assigned on two levels, focal, GIoU and centre losses."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
CLASSES, SIZE, LEVELS = 10, 96, ((8, 0, 24), (16, 24, 1e4))


def block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class FCOS(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8, 2), block(8, 16, 2), block(16, 32, 2))
        self.deep = block(32, 64, 2)
        self.fine, self.coarse = nn.Conv2d(32, 32, 1), nn.Conv2d(64, 32, 1)
        self.tower = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(8, 32), nn.ReLU())
        self.classify, self.regress = nn.Conv2d(32, CLASSES, 3, 1, 1), nn.Conv2d(32, 5, 3, 1, 1)
        nn.init.constant_(self.classify.bias, -4.6)

    def forward(self, images):
        x, outputs = self.stem(images), []
        top = self.coarse(self.deep(x))
        pyramid = self.fine(x) + F.interpolate(top, scale_factor=2), top
        for features, (stride, _, _) in zip(pyramid, LEVELS):
            h = self.tower(features)
            sides, centre = self.regress(h).split([4, 1], 1)
            maps = self.classify(h), F.softplus(sides) * stride, centre
            outputs.append([m.flatten(2).mT for m in maps])
        return [torch.cat(levels, 1) for levels in zip(*outputs)]


@torch.no_grad()
def assign(boxes, labels):
    x, y, low, high = points.unsqueeze(1).unbind(-1)
    left, top, right, bottom = boxes.unsqueeze(1).unbind(-1)
    sides = torch.stack([x - left, y - top, right - x, bottom - y], -1)
    reach = sides.amax(-1)
    fits = (sides.amin(-1) > 0) & (reach >= low) & (reach < high)
    areas = torch.where(fits, (right - left) * (bottom - top), 1e8)
    best, positive = areas.argmin(-1), fits.any(-1)
    classes = torch.where(positive, labels.gather(1, best), CLASSES)
    return classes, sides.take_along_dim(best[..., None, None], 2).squeeze(2), positive


def focal_loss(logits, targets):
    p = logits.sigmoid()
    missed = p * (1 - targets) + (1 - p) * targets
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((0.75 - 0.5 * targets) * missed**2 * entropy).sum()


def giou_loss(a, b):
    def area(sides):
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    overlap, hull = area(torch.minimum(a, b)), area(torch.maximum(a, b))
    union = area(a) + area(b) - overlap
    return 1 - overlap / union + (hull - union) / hull


model = FCOS()
optimizer = torch.optim.SGD(model.parameters(), 0.005, 0.9, weight_decay=1e-4, fused=True)
points = torch.tensor(
    [
        (x, y, low, high)
        for stride, low, high in LEVELS
        for y in range(stride // 2, SIZE, stride)
        for x in range(stride // 2, SIZE, stride)
    ],
    dtype=torch.float32,
)


def batch(number):
    counts = rng.integers(1, 8, (4, 1))
    shape = 4, counts.max()
    centres, halves = rng.uniform(16, 80, (*shape, 2)), rng.uniform(6, 30, (*shape, 2))
    boxes = np.concatenate([centres - halves, centres + halves], -1).clip(0, SIZE)
    boxes[np.arange(shape[1]) >= counts] = 0
    images = rng.standard_normal((4, 3, SIZE, SIZE), "float32")
    arrays = images, boxes.astype("float32"), rng.integers(0, CLASSES, shape)
    return [torch.from_numpy(v) for v in arrays]


def step(images, boxes, labels):
    logits, sides, centre = model(images)
    classes, targets, positive = assign(boxes, labels)
    count = positive.sum().clamp(min=1)
    loss = focal_loss(logits, F.one_hot(classes, CLASSES + 1)[..., :CLASSES].float()) / count
    if positive.any():
        targets = targets[positive]
        near, far = targets[:, :2], targets[:, 2:]
        centreness = (torch.minimum(near, far) / torch.maximum(near, far)).prod(1).sqrt()
        loss = loss + (giou_loss(sides[positive], targets) * centreness).sum() / centreness.sum()
        loss = loss + F.binary_cross_entropy_with_logits(centre[positive].squeeze(1), centreness)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
