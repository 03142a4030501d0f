"""Trains PP-LiteSeg on made-up pictures with `paddleseg.core.train`."""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import paddle
from paddleseg import transforms as T
from paddleseg.core import train
from paddleseg.datasets import Dataset
from paddleseg.models import PPLiteSeg
from paddleseg.models.backbones import STDC1
from paddleseg.models.losses import CrossEntropyLoss
from paddleseg.utils import utils

STEPS = max(int(90 * float(sys.argv[1])), 1)  # The argument is a share of the full run.
COLORS = np.array([(128, 128, 128), (64, 64, 192), (64, 192, 64), (192, 64, 64)])


def write_dataset(folder: Path, count: int) -> None:
    """Noisy pictures of colored discs, and their masks."""
    rng = np.random.default_rng(0)
    for number in range(count):
        mask = np.zeros((160, 160), "uint8")
        for kind in rng.integers(1, len(COLORS), 5).tolist():
            cv2.circle(mask, rng.integers(0, 160, 2).tolist(), int(rng.integers(15, 45)), kind, -1)
        picture = COLORS[mask] + rng.integers(-60, 60, (*mask.shape, 3))
        cv2.imwrite(str(folder / f"{number}.jpg"), picture.astype("uint8"))
        cv2.imwrite(str(folder / f"{number}.png"), mask)
    (folder / "train.txt").write_text("".join(f"{n}.jpg {n}.png\n" for n in range(count)))


class Loss(CrossEntropyLoss):
    """PaddleSeg multiplies floats by the integer labels, which Paddle 3 refuses."""

    def _post_process_loss(self, logit, label, weights, loss):
        return super()._post_process_loss(logit, label.astype("float32"), weights, loss)


@paddle.no_grad()
def losses_on(batches: list[dict]) -> list[float]:
    return [Loss()(model(batch["img"])[0], batch["label"]).item() for batch in batches]


paddle.flops = lambda *_, **__: 0  # `train` calls it last, and with NumPy 2.4 it raises.
utils.set_seed(0)
transforms = [
    T.ResizeStepScaling(0.5, 2.0, 0.25),
    T.RandomPaddingCrop((128, 128)),
    T.RandomHorizontalFlip(),
    T.RandomDistort(),
    T.Normalize(),
]
model = PPLiteSeg(len(COLORS), STDC1(), arm_out_chs=[32, 64, 128], seg_head_inter_chs=[32, 64, 64])
schedule = paddle.optimizer.lr.PolynomialDecay(0.005, STEPS, end_lr=0, power=0.9)
optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters(), weight_decay=5e-4)
losses = {"types": [Loss()] * 3, "coef": [1] * 3}
with tempfile.TemporaryDirectory() as folder:
    write_dataset(Path(folder), 64)
    data = Dataset("train", folder, transforms, len(COLORS), train_path=f"{folder}/train.txt")
    checks = [*paddle.io.DataLoader(paddle.io.Subset(data, range(8)), batch_size=4)]
    before = losses_on(checks)
    train(
        model,
        data,
        optimizer=optimizer,
        losses=losses,
        save_dir=folder,
        iters=STEPS,
        batch_size=4,
        log_iters=STEPS + 1,  # Never: the log reads `loss[0]`, and Paddle 3's losses are 0-d.
    )
print([*before, *losses_on(checks)])
