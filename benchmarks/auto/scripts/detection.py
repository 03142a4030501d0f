"""Trains a small PP-YOLOE+ on made-up COCO data with PaddleDetection's Trainer."""

import json
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import paddle
from ppdet.core.workspace import load_config
from ppdet.data import transform
from ppdet.engine import Trainer, set_random_seed
from ppdet.engine.callbacks import Callback

SHARE = float(sys.argv[1])  # The argument is a share of the full run.
COLORS = {"red": (40, 40, 220), "green": (40, 220, 40), "blue": (220, 40, 40)}


def write_dataset(folder: Path, count: int) -> None:
    """Noisy pictures, each with one to six colored boxes."""
    rng, images, boxes = np.random.default_rng(0), [], []
    for number in range(count):
        height, width = rng.integers(200, 320, 2).tolist()
        picture = rng.integers(80, 176, (height, width, 3), "uint8")
        for kind in rng.integers(0, len(COLORS), rng.integers(1, 7)).tolist():
            w, h = rng.integers(40, 140, 2).tolist()
            x, y = rng.integers(0, [width - w, height - h]).tolist()
            picture[y : y + h, x : x + w] = [*COLORS.values()][kind]
            box = {"bbox": [x, y, w, h], "area": w * h, "category_id": kind, "iscrowd": 0}
            boxes.append({"id": len(boxes), "image_id": number, **box})
        cv2.imwrite(str(folder / f"{number}.jpg"), picture)
        size = {"height": height, "width": width}
        images.append({"id": number, "file_name": f"{number}.jpg", **size})
    categories = [{"id": kind, "name": name} for kind, name in enumerate(COLORS)]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "train.json").write_text(json.dumps(coco))


class WidenClasses(transform.BaseOperator):
    """The assigners add int64 indices to ones of the classes' type, and Paddle 3 refuses int32."""

    def apply(self, sample: dict, context: object = None) -> dict:
        return sample | {"gt_class": sample["gt_class"].astype("int64")}


class EpochLosses(Callback):
    """Keeps the losses of each epoch."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.epochs = []

    def on_epoch_begin(self, status: dict) -> None:
        self.epochs.append([])

    def on_step_end(self, status: dict) -> None:
        self.epochs[-1].append(float(status["training_staus"].meters["loss"].value))


transform.WidenClasses = WidenClasses  # The reader looks up its transforms here.
paddle.set_device("cpu")
paddle.seed(0)
set_random_seed(0)
cfg = load_config(str(Path(__file__).with_suffix(".yml")))
steps = max(int(240 * SHARE), 1)
cfg.epoch = min(cfg.epoch, steps)
with tempfile.TemporaryDirectory() as folder:
    write_dataset(Path(folder), steps // cfg.epoch * cfg.TrainReader["batch_size"])
    cfg.TrainDataset["dataset_dir"] = cfg.save_dir = folder
    trainer = Trainer(cfg, mode="train")
    trainer.register_callbacks([losses := EpochLosses(trainer)])
    trainer.train()
# The loss has spikes. In eager, changing the weights' last bit moves an epoch's mean by 10%.
print([float(np.median(epoch)) for epoch in losses.epochs])
