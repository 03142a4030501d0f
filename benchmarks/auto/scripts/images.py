"""Trains ResNet-18 on made-up pictures, with a DataLoader."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.io import DataLoader, Dataset
from paddle.vision import models, transforms

SHARE = float(sys.argv[1])  # The argument is a share of the full run.
paddle.seed(0)
np.random.seed(0)
PATTERNS = np.random.randint(96, 160, (10, 4, 4, 3)).repeat(8, 1).repeat(8, 2)


class Pictures(Dataset):
    def __init__(self, count: int) -> None:
        self.labels = np.random.randint(0, 10, count)
        noise = np.random.randint(-96, 96, (count, 32, 32, 3))
        self.images = (PATTERNS[self.labels] + noise).astype("uint8")
        self.prepare = transforms.Compose([transforms.Transpose(), transforms.Normalize(128, 64)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        return self.prepare(self.images[index]).astype("float32"), self.labels[index]


training = DataLoader(Pictures(int(990 * SHARE)), batch_size=32, shuffle=True)
held_out = DataLoader(Pictures(int(200 * SHARE)), batch_size=64)
model = models.resnet18(num_classes=10)
schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, 3)
optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters(), weight_decay=5e-4)
figures = []
for _ in range(3):
    model.train()
    losses = []
    for images, labels in training:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    schedule.step()
    model.eval()
    with paddle.no_grad():
        tested = [F.cross_entropy(model(images), labels).item() for images, labels in held_out]
    figures += [sum(losses) / len(losses), sum(tested) / len(tested)]
print(figures)
