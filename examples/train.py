"""A whole training job: a schedule, a short last batch, evaluation and a checkpoint."""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import sotjit


class Blobs(paddle.io.Dataset):
    """Small noisy images, whose class shifts their brightness."""

    def __len__(self) -> int:
        return 44

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        noise = np.random.default_rng(index).normal(size=(1, 8, 8))
        return (noise + index % 3).astype("float32"), np.array([index % 3])


def classifier() -> nn.Layer:
    paddle.seed(0)
    return nn.Sequential(
        nn.Conv2D(1, 4, 3, bias_attr=False),
        nn.BatchNorm2D(4),
        nn.GELU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(144, 3),
    )


def train(jit: Callable) -> Iterator[float]:
    """Yields the loss of each step of training and of evaluation."""
    model = classifier()
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.02, T_max=24)
    optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())
    batches = paddle.io.DataLoader(Blobs(), batch_size=8)
    loss_of = jit(lambda images, labels: F.cross_entropy(model(images), labels))
    with tempfile.TemporaryDirectory() as folder:
        for epoch in range(4):
            model.train()
            for images, labels in batches:
                loss = loss_of(images, labels)
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                schedule.step()
                yield loss.item()
            if epoch == 1:
                paddle.save(model.state_dict(), f"{folder}/model.pdparams")
            if epoch == 3:
                model.set_state_dict(paddle.load(f"{folder}/model.pdparams"))
            model.eval()
            for images, labels in batches:
                with paddle.no_grad():
                    loss = loss_of(images, labels)
                yield loss.item()


def fit(jit: Callable) -> list[float]:
    """The same with `paddle.Model`. Returns the loss of each step."""
    losses = []

    class Note(paddle.callbacks.Callback):
        def on_train_batch_end(self, step: int, logs: dict) -> None:
            losses.append(float(logs["loss"][0]))

    model = paddle.Model(jit(classifier()))
    model.prepare(paddle.optimizer.SGD(0.02, parameters=model.parameters()), nn.CrossEntropyLoss())
    model.fit(
        Blobs(), Blobs(), batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=[Note()]
    )
    return losses


if __name__ == "__main__":
    losses = list(train(sotjit.symbolic_translate))
    print(f"loop: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    losses = fit(sotjit.symbolic_translate)
    print(f"fit: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(sotjit.stats())
